"""Name the fault of a quantizer to several tensors, or of a converter to another format, from what it wrote."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Terms
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import CODE, SCALE, ZERO
from contract_fixtures.formats.tensors.orders import Order, Placement, parse_order
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.quantizer_inputs import code_ladder

from ...running.trial.approximation import Approximates
from ...running.trial.case import Diagnosis
from ..own_result import with_own_result
from ..tensors import dialects
from ..tensors.group_fit import WRITER, GroupFit, wrong_operand
from .code_choice import NEAREST, choice_in_runs

_ROUNDING = 2.0**-10
_FAULT_OF_ORDER = {CODE: "code-order", ZERO: "zero-order", SCALE: "scale-order"}


def examine_writer(failed: Approximates, ordinary: Callable[[], Approximates]) -> Diagnosis:
    """The fault that ordinary values show comes first."""
    sample = ordinary()
    if not sample.is_near:
        return with_own_result(_fault(sample), (failed.decoded, failed.values), (sample.decoded, sample.values))
    found = _fault(failed)
    shape = failed.answer.shape
    edges = failed.grids.format.edges if failed.grids and not failed.reserved else lambda _shape: []
    if new := [edge for edge in edges(shape) if edge not in edges(sample.answer.shape)]:
        message = f"is wrong at {list(shape)}, where {' and '.join(new)}, and right at {list(sample.answer.shape)}"
        return Diagnosis("ragged-edge", f"{message}: it {found.message}")
    return found


def _fault(failed: Approximates) -> Diagnosis:
    if failed.holds or (failed.reserved and failed.is_near):
        return Diagnosis("reserved-code", f"writes a {failed.reserved}, on which readers disagree")
    found = _in_tensors(failed, failed.grids) if failed.grids else _not_finite(failed)
    return found or _wrong_choice(failed) or Diagnosis("unknown", f"writes other values: {failed.summary()}")


def _fits(failed: Approximates, decoded: Array) -> bool:
    errors = [np.nan_to_num(np.abs(each - failed.values), nan=np.inf).mean() for each in (decoded, failed.decoded)]
    return not tolerance.outside(decoded, failed.values, failed.allowed).any() and errors[0] < errors[1] / 2


def _in_tensors(failed: Approximates, grids: Grids) -> Diagnosis | None:
    answer = failed.answer
    assert isinstance(failed.format, TensorFormat)
    others = dialects.dialects(
        failed.format, answer.contract.layout(answer.layout), answer.arrays, answer.shape, answer.contract
    )
    if dialect := dialects.find_dialect(
        (each for each in others if each.is_near), lambda each: _fits(failed, each.decode())
    ):
        return dialects.as_diagnosis(dialect, "writes")
    for fault, words, other in _other_orders(grids):
        if _fits(failed, other.decode()):
            return Diagnosis(fault, f"writes {words}")
    if failed.reserved and any(where[failed.wrong].any() for where in grids.reserved().values()):
        message = f"writes a {failed.reserved}, on which readers disagree"
        if ZERO in grids.reserved():
            least = grids.format.operands[ZERO].ladder[0]
            return Diagnosis("zero-point", f"{message}; {grids.format.title} holds no zero point below {least:g}")
        return Diagnosis("reserved-code", message)
    if found := _not_finite(failed) or _unfit_scale(failed):
        return found
    fit = GroupFit(grids, np.arange(answer.shape[1]), failed.values.astype(np.float64), failed.allowed, _ROUNDING)

    def is_misplaced(name: str, wrong: Array) -> bool:
        """The groups need the values that are stored, though not each its own."""
        needed, stored = fit.scales, fit.stored
        if name != SCALE:
            needed, stored = fit.of_groups(name) - fit.offsets / fit.stored, fit.of_groups(name)
        slack = 0.4 if name == ZERO else 0.05 * np.abs(np.sort(stored[wrong]))
        return name in _FAULT_OF_ORDER and bool(
            (np.abs(np.sort(needed[wrong]) - np.sort(stored[wrong])) <= slack).all()
        )

    return wrong_operand(fit, WRITER, is_misplaced)


def _other_orders(grids: Grids) -> Iterator[tuple[str, str, Grids]]:
    """Some operands packed in a plainer order than the format's."""
    placements = grids.format.storage(grids.shape).placements
    for way in range(3):
        changed, words = {}, {}
        for name in (each for each in _FAULT_OF_ORDER if each in placements):
            own = placements[name]
            other = replace(own, order=_plainer(own)[way])
            if other.order != own.order and other.fits:
                changed[name] = other.read(grids.arrays[own.tensor.name])
                words[name] = f"`{own.tensor.name}` in the order `{other.order}`, not `{own.order}`"
        for names in (*([each] for each in changed), [each for each in (CODE, ZERO) if each in changed], list(changed)):
            if names:
                some = grids.with_patterns({name: changed[name] for name in names})
                yield _FAULT_OF_ORDER[names[0]], ", and ".join(words[name] for name in names), some


def _plainer(placement: Placement) -> list[Order]:
    """Row by row; column by column; and its own order with the two nibbles of a byte exchanged."""
    order = placement.order
    bar = " | " if order.line_digits else " "
    plain = [parse_order(bar.join(axes), order.transposed, {}) for axes in ("rc", "cr")]
    *higher, last = order.digits
    if placement.bits != 4:
        return [*plain, order]
    if last.modulus == 2:
        return [*plain, replace(order, digits=(*higher, replace(last, is_reversed=not last.is_reversed)))]
    upper = replace(last, divisor=2 * last.divisor, modulus=last.modulus and last.modulus // 2)
    return [*plain, replace(order, digits=(*higher, upper, replace(last, modulus=2, is_reversed=True)))]


def _not_finite(failed: Approximates) -> Diagnosis | None:
    spoilt = ~np.isfinite(failed.decoded)
    if not spoilt.any():
        return None
    if not failed.values[spoilt].any():
        what = "a group of zeros, and for no other" if failed.values.any() else "a weight that is all zeros"
        return Diagnosis("nan-from-zeros", f"writes NaN or infinity for {what}")
    return Diagnosis("not-finite", f"writes {spoilt.sum()} of {spoilt.size} values that decode to NaN or infinity")


def _terms(failed: Approximates) -> tuple[Terms, Array] | None:
    """Of the answer, with its ladder of codes. None where it had no codes to choose, as in an exact conversion."""
    format, answer = failed.format, failed.answer
    if failed.is_all_exact or format.is_float:
        return None
    if failed.grids:
        return failed.grids.terms(), failed.grids.format.operands[CODE].ladder
    assert isinstance(format, BlockFormat) and format.codes is not None
    return format.terms(answer.to_layout(format.canonical_layout).arrays, answer.shape), code_ladder(format.codes)


def _rungs_off(failed: Approximates, terms: Terms, ladder: Array) -> Array:
    """How far each code is from the best under the scale that was stored, in places of the ladder."""
    rungs = np.arange(len(ladder))
    ideal = np.interp((failed.values - terms.offsets) / terms.multipliers, ladder, rungs)
    return np.asarray(np.where(terms.multipliers != 0, np.interp(terms.values, ladder, rungs) - ideal, 0))


def _unfit_scale(failed: Approximates) -> Diagnosis | None:
    known = _terms(failed)
    if known is None or not (np.abs(_rungs_off(failed, *known)) <= NEAREST).all():
        return None
    message = "takes the nearest codes, under a scale or zero point that does not fit its group"
    return Diagnosis("quantizer-scale", f"{message}: {failed.summary()}")


def _wrong_choice(failed: Approximates) -> Diagnosis | None:
    if (known := _terms(failed)) is None:
        return None
    terms, ladder = known
    off = _rungs_off(failed, terms, ladder)
    missed = np.abs(off) > NEAREST
    if np.abs(off).max() < 1.1 and missed.mean() > 0.1:
        signs, sides = np.sign(off[missed]), np.sign(terms.values[missed] - ladder.mean())
        ways = {"down": -signs, "up": signs, "toward zero": -signs * sides}
        how = next((f"rounds {way}" for way, agrees in ways.items() if agrees.mean() > 0.9), "misses the nearest code")
        return Diagnosis("quantizer-rounding", f"{how}: {failed.summary()}")
    wrong = np.any(failed.wrong.reshape(-1, terms.run), axis=1)
    runs = wrong if wrong.any() else np.any(failed.values.reshape(-1, terms.run) != 0, axis=1)
    return choice_in_runs(terms, ladder, failed.values, failed.decoded, runs) if terms.run >= 16 else None


def misread_source(source: PackedWeight, failed: Approximates) -> Diagnosis | None:
    """What a converter wrote is right for another dialect of what it was given."""
    contract = source.contract
    format = contract.format(source.format)
    if not isinstance(format, TensorFormat):
        return None
    others = dialects.dialects(format, contract.layout(source.layout), source.arrays, source.shape, contract)

    def fits(grids: Grids) -> bool:
        values = grids.decode()
        return bool(np.isfinite(values).all()) and replace(failed, values=values).is_near

    dialect = dialects.find_dialect((each for each in others if each.is_near), fits)
    return dialects.as_diagnosis(dialect, "reads") if dialect else None

"""Faults in how a writer stores several tensors: their dialect, their order, and the numbers of each group."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import CODE, SCALE, ZERO
from contract_fixtures.formats.tensors.orders import Order, Placement, parse_order

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure, written
from ..observe.observation import Written, once_for_each
from ..tensors import dialects
from ..tensors.group_fit import WRITER, GroupFit

_ROUNDING = 2.0**-10  # of a stored scale
_ZERO_SLACK = 0.4  # of a step
_SCALE_SLACK = 0.05  # of its size
_FAULT_OF_ORDER = {CODE: "code-order", ZERO: "zero-order", SCALE: "scale-order"}


def written_tensors(failure: Failure) -> list[Written]:
    return [each for each in written(failure) if each.answer.grids]


def _grids(seen: Written) -> Grids:
    assert seen.answer.grids
    return seen.answer.grids


def _near_dialects(weight: PackedWeight) -> Iterator[dialects.Dialect]:
    contract = weight.contract
    format = contract.format(weight.format)
    if isinstance(format, TensorFormat):
        others = dialects.dialects(format, contract.layout(weight.layout), weight.arrays, weight.shape, contract)
        yield from (dialect for dialect in others if dialect.is_near)


def misread_source(seen: Written) -> Diagnosis | None:
    """What a converter rounded is another dialect of what it was given."""
    others = (
        _near_dialects(seen.weight.to_layout(seen.bench.layout_read))
        if seen.bench.spec.to and seen.bench.rounds
        else iter(())
    )
    dialect = dialects.find_dialect(others, lambda grids: seen.is_matrix(grids.decode(), seen.allowed))
    return dialects.as_diagnosis(dialect, "reads") if dialect else None


def other_dialect(seen: Written) -> Diagnosis | None:
    dialect = dialects.find_dialect(
        _near_dialects(seen.answer.written), lambda each: seen.is_repaired_by(each.decode())
    )
    return dialects.as_diagnosis(dialect, "writes") if dialect else None


def other_order(seen: Written) -> Diagnosis | None:
    for fault, words, other in _other_orders(_grids(seen)):
        if seen.is_repaired_by(other.decode()):
            return Diagnosis(fault, f"writes {words}")
    return None


def wrong_where_reserved(seen: Written) -> Diagnosis | None:
    grids = _grids(seen)
    words = next((words for words, where in seen.answer.reserved.items() if where[seen.wrong].any()), None)
    if words is None:
        return None
    message = f"writes a {words}, on which readers disagree"
    if ZERO not in grids.reserved():
        return Diagnosis("reserved-code", message)
    least = grids.format.operands[ZERO].ladder[0]
    return Diagnosis("zero-point", f"{message}; {grids.format.title} holds no zero point below {least:g}")


def written_groups(failure: Failure) -> list[GroupFit]:
    """Those whose codes are right. A weight of zeros shows nothing of that, since a scale of zero fits any codes."""
    fits = [_fit(seen) for seen in written_tensors(failure) if seen.expected.any()]
    return [fit for fit in fits if fit.has_right_codes]


@once_for_each
def _fit(seen: Written) -> GroupFit:
    def is_misplaced(name: str, wrong: Array) -> bool:
        """Whether the groups need the values that are stored, though not each its own."""
        stored = fit.stored if name == SCALE else fit.of_groups(name)
        needed = fit.scales if name == SCALE else stored - fit.offsets / fit.stored
        slack = _ZERO_SLACK if name == ZERO else _SCALE_SLACK * np.abs(np.sort(stored[wrong]))
        differences = np.abs(np.sort(needed[wrong]) - np.sort(stored[wrong]))
        return name in _FAULT_OF_ORDER and bool((differences <= slack).all())

    fit = GroupFit(_grids(seen), seen.columns, seen.expected, seen.allowed, _ROUNDING, WRITER, is_misplaced)
    return fit


def _other_orders(grids: Grids) -> Iterator[tuple[str, str, Grids]]:
    """Some operands packed in a plainer order than the format's."""
    placements = grids.format.storage(grids.shape).placements
    for way in range(3):
        changed = {}
        words = {}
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

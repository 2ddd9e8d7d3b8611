"""Name a quantizer's fault, and find the input that it needs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contract_fixtures.arrays import Array
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.quantizer_inputs import QuantizerProbe, quantizer_input

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.expectations import DecodesTo, DecodesToOnAverage
from ...subjects.base import SubjectError, Violation
from ..matrix.places import source_of
from ..observe.location import listing
from ..own_result import with_own_result
from .code_choice import wrong_choice
from .repairs import repaired_fault

Quantize = Callable[[Array], DecodesTo]

_SAMPLE_GRID = (24, 5)  # enough blocks that no repair fits by chance
_SMALLER_GRIDS = ((1, 1), (1, 2), (2, 1), (2, 2), (4, 3), (1, 5), (7, 1), _SAMPLE_GRID)
_LIFT = 2.0**8  # takes a subnormal scale of the `small` input into the normal range
_MOST_MATCHED = 32
_LONGEST_SEARCHED = 1 << 18  # values

_INPUTS_OF_KIND = {
    "mirrored": "a block has its extreme in both signs",
    "one-sided": "a block's values have one sign",
    "zeros": "a block is all zeros",
    "small": "a block's scale is subnormal",
    "carries": "a scale is just below a power of two",
    "peaks": "a block's peak has certain sizes",
    "constant": "a block's values are all alike",
    "tiny": "a block is too small for any scale",
    "faint": "all weights are small",
    "large": "the weight is large",
}


def examine_quantizer(bench: Bench, probe: QuantizerProbe, failed: DecodesTo, quantize: Quantize) -> Diagnosis:
    sample = quantize(quantizer_input(failed.format, "steps", _probe(bench, "steps", _SAMPLE_GRID).shape))
    diagnosis = bench.learnt.of_ordinary_values or _fault(bench, failed, sample, quantize)
    # Until ordinary values themselves have been examined, another case may still find a name.
    if not sample.is_near and (diagnosis.fault != "unknown" or probe.kind == "steps"):
        bench.learnt.of_ordinary_values = diagnosis
    if not sample.is_near and sample.is_whole and failed.is_whole:
        diagnosis = with_own_result(diagnosis, (failed.decoded, failed.values), (sample.decoded, sample.values))
    needs = [_INPUTS_OF_KIND[probe.kind]] if sample.holds and probe.kind in _INPUTS_OF_KIND else []
    conditions = {"needs": needs, **_smallest(bench, failed.format, probe, quantize)}
    note = f" (when {needs[0]}; ordinary inputs pass)" if needs else ""
    return Diagnosis(diagnosis.fault, diagnosis.message + note, {**diagnosis.details, "conditions": conditions})


def _probe(bench: Bench, kind: str, grid: tuple[int, int]) -> QuantizerProbe:
    return QuantizerProbe(kind, bench.limits.shape(bench.format, (grid[0], grid[1] * bench.target.format.unit)))


def _smallest(bench: Bench, format: BlockFormat, failed: QuantizerProbe, quantize: Quantize) -> dict[str, str | None]:
    def passes(probe: QuantizerProbe) -> bool:
        return quantize(quantizer_input(format, probe.kind, probe.shape)).holds

    smallest, passing = failed, None
    try:
        # An average over a few values says nothing.
        for grid in _SMALLER_GRIDS if failed.kind != "natural" else ():
            probe = _probe(bench, failed.kind, grid)
            if np.prod(probe.shape) >= np.prod(failed.shape):
                break
            if not passes(probe):
                smallest = probe
                break
            passing = probe
        if smallest.kind != "steps" and passes(replace(smallest, kind="steps")):
            passing = replace(smallest, kind="steps")
    except (SubjectError, Violation):  # it need not answer for inputs that no case has
        pass
    return {"smallest_failing": smallest.name, "nearest_passing": passing.name if passing else None}


def _fault(bench: Bench, failed: DecodesTo, sample: DecodesTo, quantize: Quantize) -> Diagnosis:
    format = failed.format
    if failed.is_near and format.codes and _is_near_but_for_reserved(sample):
        code = format.codes.packing.read(failed.blocks)[failed.reserved][0]
        meaning = format.codes.meanings[code]
        return Diagnosis("reserved-code", f"writes {format.name}'s reserved code {code}, which stands for {meaning:g}")
    if not sample.is_near:
        # A repair is judged element by element.
        if found := repaired_fault(
            bench.contract, sample if isinstance(failed, DecodesToOnAverage) else failed, sample
        ):
            return found
        failed = sample  # the fault that ordinary values show comes first
    if not failed.is_whole:
        return Diagnosis("unknown", f"quantizes wrong: {failed.summary()}")
    return (
        _not_finite(failed, quantize)
        or _lost_small_values(failed, quantize)
        or _left_out(failed)
        or _misplaced(failed)
        or wrong_choice(failed)
        or Diagnosis("unknown", f"quantizes wrong{_where(failed)}")
    )


def _is_near_but_for_reserved(sample: DecodesTo) -> bool:
    if sample.is_near or not sample.is_whole:
        return sample.is_near
    return bool(sample.reserved.any() and sample.reserved.reshape(sample.wrong.shape)[sample.wrong].all())


def _not_finite(failed: DecodesTo, quantize: Quantize) -> Diagnosis | None:
    values = failed.values.reshape(-1, failed.format.elements)
    spoilt = ~np.isfinite(failed.decoded).reshape(values.shape).all(axis=1)
    if not spoilt.any():
        return None

    def is_finite(others: Array) -> bool:
        return bool(np.isfinite(quantize(others.astype(np.float32).reshape(failed.values.shape)).decoded).all())

    # A sub-block of zeros is enough, and so is one whose values are all alike, since its range is zero.
    runs = values.reshape(-1, min(16, values.shape[1]))
    is_flat = np.ptp(runs, axis=1) < tolerance.FP16_STEP
    ramp = np.linspace(-1, 1, runs.shape[1])
    if not failed.format.is_float and is_flat.any() and is_finite(np.where(is_flat[:, None], ramp, runs)):
        is_zero = (np.abs(values[spoilt]).min(axis=1) < tolerance.FP16_STEP).all()
        what = "zeros or tiny values" if is_zero else "one value, whose range is zero"
        return Diagnosis("nan-from-zeros", f"writes NaN or infinity for a block of {what}, and not for other values")
    if is_finite(values / _LIFT):
        peak = np.abs(values[spoilt]).max(axis=1).min()
        return Diagnosis("overflow", f"writes NaN or infinity for a peak of {peak:.5g}, and not for smaller values")
    return Diagnosis("not-finite", f"writes {spoilt.sum()} of {len(values)} blocks that decode to NaN or infinity")


def _lost_small_values(failed: DecodesTo, quantize: Quantize) -> Diagnosis | None:
    """All the values that are wrong are small enough for a subnormal scale, within a factor of two."""
    format = failed.format
    peak = (format.codes.peak if format.codes else 1) * (format.sub_scales.peak if format.sub_scales else 1)
    sizes = np.abs(failed.values[failed.wrong])
    kind = format.scale.type
    if not kind.has_subnormals or not sizes.any() or sizes.max() > 2.0 ** (kind.exponents[0] + 1) * peak:
        return None
    for lift in (_LIFT, _LIFT**2):  # the least blocks of the `faint` input need the second
        if quantize(failed.values * lift).is_near:
            message = f"loses small values, and gets them right when {lift:.0f} times as large"
            return Diagnosis("subnormal-scale", message)
    return None


def _where(failed: DecodesTo) -> str:
    elements = np.asarray(np.any(failed.wrong.reshape(-1, failed.format.elements), axis=0))
    return "" if elements.all() or not elements.any() else f", and only at element{listing(elements)} of a block"


def _wrong_blocks(failed: DecodesTo) -> Array:
    return np.asarray(np.any(failed.wrong.reshape(len(failed.values), -1, failed.format.elements), axis=2))


def _left_out(failed: DecodesTo) -> Diagnosis | None:
    """Whole rows, or the same blocks of each row, are zero bytes, and all the others are right."""
    wrong = _wrong_blocks(failed)
    blank = ~np.any(failed.data.reshape(*wrong.shape, -1), axis=2)
    rows, blocks = wrong.sum(axis=1) > 0, wrong.sum(axis=0) > 0
    if not wrong.any():
        return None
    if blank.all():
        return Diagnosis("unwritten-rows", "returns nothing but zero bytes")
    if blank[rows].all() and not rows.all():
        return Diagnosis("unwritten-rows", f"leaves row{listing(rows)} of {len(rows)} as zero bytes")
    if blank[:, blocks].all() and not blocks.all():
        return Diagnosis("dropped-blocks", f"leaves block{listing(blocks)} of each row of {len(blocks)} as zero bytes")
    return None


def _misplaced(failed: DecodesTo) -> Diagnosis | None:
    """Each wrong row, or else each wrong block, is the right encoding of another one."""
    in_, unit = failed.values.shape[1], failed.format.unit
    if failed.values.size > _LONGEST_SEARCHED or in_ % unit:
        return None
    for fault, width, step in (("misplaced-rows", in_, in_), ("misplaced-blocks", unit, 1)):
        found, wrong = (each.reshape(-1, width) for each in (failed.decoded, failed.wrong))
        values = sliding_window_view(failed.values.reshape(-1), width)[::step]
        # A block that is read from elsewhere gets the scale of the largest that it overlaps.
        allowed = sliding_window_view(failed.allowed.reshape(-1), width)[::step].max(axis=1, keepdims=True)
        places = np.flatnonzero(np.any(wrong, axis=1) & (np.ptp(found, axis=1) > 0))[:_MOST_MATCHED]
        sources = [source_of(found[at], values, np.broadcast_to(allowed, values.shape), at) for at in places]
        moves = [(at * width, each * step) for at, each in zip(places, sources, strict=True) if each is not None]
        moves = [(to, start) for to, start in moves if to != start]
        if moves and len(moves) >= 0.9 * len(places):
            own, other = (f"W[{at // in_}, {at % in_}]" for at in moves[0])
            return Diagnosis(fault, f"quantizes the values that begin at {other} in place of those at {own}")
    return None

"""Faults of a writer that show in its values and terms, whatever the format."""

import math

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.steps import code_meanings

from ...running.trial.case import Diagnosis
from ..observe.observation import Written
from .blocks import low_codes

_LIFT = 2.0**8  # takes a subnormal scale of the `small` input into the normal range
_RUN = 16  # the fewest elements that share a scale


def wrong_sums(seen: Written) -> Diagnosis | None:
    if not seen.answer.is_near or not seen.answer.wrong_sum:
        return None
    return Diagnosis("block-sums", f"writes {seen.answer.wrong_sum}")


def reserved_code(seen: Written) -> Diagnosis | None:
    if not seen.answer.is_near or not seen.answer.reserved:
        return None
    return Diagnosis(
        "reserved-code", f"writes a reserved {next(iter(seen.answer.reserved))}, on which readers disagree"
    )


def only_where_reserved(seen: Written) -> Diagnosis | None:
    words = next((words for words, where in seen.answer.reserved.items() if where[seen.wrong].all()), None)
    return Diagnosis("reserved-code", f"writes a reserved {words}, and is wrong only there") if words else None


def _runs(seen: Written, values: Array) -> Array:
    return values.reshape(-1, seen.terms.run)


def other_signs(seen: Written) -> Diagnosis | None:
    """Each run of values is right with the other sign of its scale, its offset or both."""
    terms = seen.terms
    if seen.format.is_float or terms.run < _RUN:
        return None
    scaled = terms.multipliers * terms.values
    if seen.is_repaired_by(scaled - terms.offsets):
        return Diagnosis("wrong-offset", "writes every min or bias with the wrong sign")
    signed = np.stack([_runs(seen, first * scaled + second * terms.offsets) for first in (1, -1) for second in (1, -1)])
    best = np.abs(signed - _runs(seen, seen.expected)).sum(axis=2).argmin(axis=0)
    if seen.is_repaired_by(signed[best, np.arange(len(best))]):
        return Diagnosis("scale-sign", "writes a scale, sub-scale or min with the wrong sign")
    return None


def code_places(seen: Written) -> Diagnosis | None:
    """Within each block, the codes are right in another order: whole ones, or their low plane alone."""
    terms = seen.terms
    width = seen.block_width
    if terms.codes is None or seen.weight.shape[1] % width:
        return None
    meanings = np.nan_to_num(code_meanings(seen.format), nan=np.inf)
    low = low_codes(seen.format) or len(meanings)
    codes = terms.codes.reshape(-1, width).astype(np.intp)
    ideal = ((seen.expected - terms.offsets) / terms.multipliers).reshape(-1, width)
    order = np.argsort(meanings)
    wanted = order[np.searchsorted((meanings[order][:-1] + meanings[order][1:]) / 2, ideal)] % low
    # For each element, the place whose low bits most often equal those of the code that the element should have.
    agreements = sum((wanted == code).T.astype(np.float32) @ (codes % low == code) for code in range(low))
    places = np.argmax(agreements, axis=1)
    moved = np.flatnonzero(places != np.arange(width))
    if not moved.size or len(set(places)) < width:
        return None
    for repaired in (codes[:, places], codes - codes % low + codes[:, places] % low):
        if seen.is_repaired_by(terms.multipliers * meanings[repaired].reshape(seen.found.shape) + terms.offsets):
            message = f"stores the code of element {moved[0]} in the place of element {places[moved[0]]}, and so on"
            return Diagnosis("code-order", message)
    return None


def not_finite(seen: Written) -> Diagnosis | None:
    spoilt = ~np.isfinite(seen.found)
    values = seen.expected
    if not spoilt.any():
        return None

    def is_finite_for(others: Array) -> bool:
        again = seen.with_values(others)
        return again is not None and bool(np.isfinite(again.found).all())

    if not values[spoilt].any():
        what = f"a {seen.block_noun} of zeros, and for no other" if values.any() else "a weight that is all zeros"
        return Diagnosis("nan-from-zeros", f"writes NaN or infinity for {what}")
    # A sub-block of zeros is enough, and so is one whose values are all alike, since its range is zero.
    runs = values.reshape(-1, math.gcd(_RUN, values.shape[1]))
    is_flat = np.ptp(runs, axis=1, keepdims=True) < tolerance.FP16_STEP
    ramp = np.linspace(-1, 1, runs.shape[1])
    if (
        not seen.format.is_float
        and runs.shape[1] > 1
        and is_flat.any()
        and is_finite_for(np.where(is_flat, ramp, runs))
    ):
        is_zero = np.abs(values[spoilt]).min() < tolerance.FP16_STEP
        what = "zeros or tiny values" if is_zero else "one value, whose range is zero"
        message = f"writes NaN or infinity for a {seen.block_noun} of {what}, and not for other values"
        return Diagnosis("nan-from-zeros", message)
    if is_finite_for(values / _LIFT):
        peak = np.abs(values[spoilt]).max()
        return Diagnosis("overflow", f"writes NaN or infinity for a peak of {peak:.5g}, and not for smaller values")
    return Diagnosis("not-finite", f"writes {spoilt.sum()} of {spoilt.size} values that decode to NaN or infinity")


def lost_small_values(seen: Written) -> Diagnosis | None:
    """All the values that are wrong are small enough for a subnormal scale, within a factor of two."""
    format = seen.format
    kind = format.scale_type
    if isinstance(format, TensorFormat):
        peak = format.peak
    else:
        peak = (format.codes.peak if format.codes else 1) * (format.sub_scales.peak if format.sub_scales else 1)
    sizes = np.abs(seen.expected[seen.wrong])
    if not kind.has_subnormals or not sizes.any() or sizes.max() > 2.0 ** (kind.exponents[0] + 1) * peak:
        return None
    for lift in (_LIFT, _LIFT**2):  # the least blocks of the `faint` input need the second
        if (again := seen.with_values(seen.expected * lift)) and again.answer.is_near:
            return Diagnosis(
                "subnormal-scale", f"loses small values, and gets them right when {lift:.0f} times as large"
            )
    return None

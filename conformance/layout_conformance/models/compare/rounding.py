"""The properties that honest rounding has exactly: a neighbouring float, the nearest code, and the order of values."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from contract_fixtures.arrays import Array, dtype_named

from . import limits
from .noise import float_bits
from .stored import DTYPES, Levels

_EXPONENT_BITS = 0x7F800000


def far_floats(wanted: Array, found: Array, type_name: str, doubt: float, floor: float = 0.0) -> Array:
    """Returns where a float is neither neighbour of the value meant. BF16 is often cut short, so either will do."""
    mantissa, least_exponent = float_bits(type_name)
    if found.dtype == np.float64 == wanted.dtype:
        return np.asarray(np.abs(found - wanted) > np.abs(wanted) * doubt)
    binades = (wanted.astype(np.float32, copy=False).view(np.int32) & _EXPONENT_BITS).view(np.float32)
    gaps = np.maximum(binades, np.float32(2.0**least_exponent)) * np.float32(2.0**-mantissa) + np.float32(floor)
    return np.asarray((np.abs(found - wanted) >= gaps + np.abs(wanted) * np.float32(doubt)) & (found != wanted))


def is_rounded_to(type_name: str, wanted: Array, found: Array, doubt: float) -> bool:
    """Whether these floats are what rounding to a narrower type gives."""
    is_narrow = np.array_equal(found.astype(dtype_named(DTYPES[type_name])).astype(found.dtype), found)
    return is_narrow and not far_floats(wanted, found, type_name, doubt).any()


@dataclass(frozen=True)
class Slack:
    """How far a value may have been from the one meant, when its code was chosen."""

    of_value: float
    of_scale: float  # of the terms that are made of a scale or an offset
    floor: float


@lru_cache(maxsize=64)
def _half_gaps(meanings: bytes, ladder: bytes) -> tuple[Array, Array, float]:
    """Returns how far each code is from the middle below and above, and the least of those. The ends have none."""
    numbers = np.frombuffer(meanings)
    rungs = np.frombuffer(ladder)
    below = np.append(-np.inf, rungs)[np.searchsorted(rungs, numbers, "left")]
    above = np.append(rungs, np.inf)[np.searchsorted(rungs, numbers, "right")]
    return (numbers - below) / 2, (above - numbers) / 2, float(np.diff(rungs).min()) / 2


def not_nearest(wanted: Array, errors: Array, levels: Levels, slack: Slack, may_clip: bool) -> tuple[Array, int]:
    """Returns the flat positions of the values for which another code is clearly nearer under the stored scale.

    It also returns how many more values are past the middle away from zero than towards it, however slightly.
    """
    below, above, least = _half_gaps(levels.meanings.astype(float).tobytes(), levels.ladder.tobytes())
    scales = levels.scales.reshape(-1)
    run = errors.size // scales.size
    # Under a scale of zero all codes are alike, and whether that scale fits is another question.
    reach = np.where(scales == 0, np.inf, np.abs(scales) * np.float32(least))
    at = np.flatnonzero(np.abs(errors).reshape(-1, run) > reach[:, None])
    codes = levels.codes.reshape(-1)[at]
    scales = scales[at // run]
    error = errors.reshape(-1)[at]
    is_above = (error < 0) != (scales < 0)  # the value meant lies towards the higher codes
    half_gaps = np.where(is_above, above[codes], below[codes]) * np.abs(scales)
    is_past = np.abs(error) > half_gaps * (1 + limits.TIE)
    if may_clip:
        groups = levels.values.reshape(-1, run)
        ends = np.where(error < 0, groups.max(axis=1)[at // run], groups.min(axis=1)[at // run])
        is_past &= levels.values.reshape(-1)[at] != ends
    at, error, half_gaps = (each[is_past] for each in (at, error, half_gaps))
    values = wanted.reshape(-1)[at]
    terms = np.abs(values)
    if levels.offsets is not None:
        terms += 2 * np.abs(levels.offsets.reshape(-1)[at // run])
    allowed = half_gaps * (1 + limits.NEARER) + slack.of_value * np.abs(values) + slack.of_scale * terms + slack.floor
    is_sure = np.abs(error) > half_gaps + slack.floor
    return at[np.abs(error) > allowed], int((np.sign(error) * np.sign(values))[is_sure].sum())


def out_of_order(wanted: Array, found: Array, doubt: float) -> Array:
    """Returns for each of these groups whether a larger value of the source has a smaller stored one."""
    ranked = np.take_along_axis(wanted, np.lexsort((wanted, found), axis=1), axis=1)
    slack = np.abs(ranked) * np.float32(doubt)
    return np.asarray((np.maximum.accumulate(ranked - slack, axis=1) > ranked + slack).any(axis=1))

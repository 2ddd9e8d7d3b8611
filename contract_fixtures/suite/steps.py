"""How near to some values a format can come, whatever they are: the step between its codes at each of them.

It follows from the values alone, so no choice of scale can widen it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Array, Shape
from ..formats.blocks.format import BlockFormat
from ..formats.blocks.parts import Integers
from ..formats.floats import FloatType
from ..formats.tensors.grids import Grids
from ..formats.tensors.operands import BIAS, CODE, OUTER, OUTER_OFFSET, SCALE, ZERO
from ..spec.contract import AnyFormat
from .revisions import in_revision
from .tolerance import FP16_STEP, PEAK_SHARE_ALLOWED, STEPS_ALLOWED

_FEW_BITS_BELOW = 500  # times the least scale. Above that, its rounding moves no value by over an eighth of a step.
_CODED_SCALE_STEP = 1 / 64  # of the largest scale: just over the widest gap in bitsandbytes' table for scales


@dataclass(frozen=True, eq=False)
class Grouping:
    """What a format offers the elements of one weight."""

    groups: Array  # `[out, in]`: which scale each element has
    ladder: Array  # the values of the codes, less any zero that is always the same
    scale_type: FloatType
    has_offset: bool  # a zero point, a bias or a min of each group's own
    is_lowest_zero_reserved: bool = False
    outer: tuple[str, ...] = ()

    @cached_property
    def _count(self) -> int:
        return int(self.groups.max()) + 1

    def greatest(self, values: Array) -> Array:
        """Of each element's group, and at least zero."""
        greatest = np.zeros(self._count, values.dtype)
        np.maximum.at(greatest, self.groups.reshape(-1), values.reshape(-1))
        return np.asarray(greatest[self.groups], np.float64)


def grouping(format: AnyFormat, shape: Shape, group_index: Array | None = None, *, finest: bool = False) -> Grouping:
    """The groups that have a float scale each or, with `finest`, a sub-scale."""
    if isinstance(format, BlockFormat):
        assert format.codes is not None
        width = format.elements // (sub_block_count(format) if finest else format.scale.count)
        groups = np.arange(shape[0] * shape[1]).reshape(shape) // width
        return Grouping(groups, code_ladder(format.codes), format.scale_type, format.min is not None)
    arrays = dict(format.storage(shape).known)
    if format.group_index and group_index is not None:
        arrays[format.group_index] = group_index
    operands, zero = format.operands, format.operands.get(ZERO)
    has_own_zero = zero is not None and zero.always is None
    return Grouping(
        Grids(format, shape, arrays, {}).entries(SCALE),
        operands[CODE].ladder - ((zero.always or 0) if zero else 0),
        format.scale_type,
        has_own_zero or BIAS in operands,
        zero is not None and has_own_zero and zero.ladder[0] > operands[CODE].ladder[0],
        tuple(name for name in OUTER if name in operands),
    )


@dataclass(frozen=True, eq=False)
class PlainRounding:
    """The plainest quantizer: a scale that serves either sign, or the span from the least value and zero."""

    grouping: Grouping
    values: Array
    has_headroom: bool = False  # whether a scale that is a power of two must be above the least that fits

    @cached_property
    def _peaks(self) -> Array:
        return self.grouping.greatest(np.abs(self.values))

    @cached_property
    def _start(self) -> Array | float:
        """The value of the ladder's first rung, where a group can choose it."""
        return -self.grouping.greatest(-self.values) if self.grouping.has_offset else 0.0

    @cached_property
    def _ladder(self) -> Array:
        ladder = self.grouping.ladder
        return np.asarray(ladder - ladder[0]) if self.grouping.has_offset else ladder

    @cached_property
    def _reach(self) -> float:
        ladder = self._ladder
        if self.grouping.has_offset:
            return float(ladder[-1] - self.grouping.is_lowest_zero_reserved)
        return float(min(-ladder[0], ladder[-1]) if ladder[0] < 0 < ladder[-1] else np.abs(ladder).max())

    @cached_property
    def _scales(self) -> Array:
        grouping, kind = self.grouping, self.grouping.scale_type
        spans = grouping.greatest(self.values) - self._start if grouping.has_offset else self._peaks
        scales = spans / self._reach
        smallest = 2.0 ** kind.exponents[0]
        if grouping.outer and kind.bytes == 1:
            smallest *= max(scales.max(), 2.0**-64) / 2.0 ** kind.exponents[-1]
        # A group of zeros is held to the finest step of the others.
        scales = np.maximum(np.where(scales > 0, scales, scales[scales > 0].min(initial=scales.max())), smallest)
        if kind.mantissa_bits:
            return np.asarray(scales)
        return np.asarray(np.exp2(np.floor(np.log2(scales)) + 1 if self.has_headroom else np.ceil(np.log2(scales))))

    def _rungs(self, ideal: Array) -> Array:
        return np.searchsorted((self._ladder[:-1] + self._ladder[1:]) / 2, ideal)

    @cached_property
    def steps(self) -> Array:
        """In an uneven table it is the wider gap beside the nearest entry, for either sign of the scale."""
        gaps = np.pad(np.diff(self._ladder), 1, mode="edge")
        beside, ideal = np.maximum(gaps[:-1], gaps[1:]), (self.values - self._start) / self._scales
        if np.ptp(gaps) == 0:
            return np.asarray(gaps[0] * self._scales)
        steps = np.maximum(beside[self._rungs(ideal)], beside[self._rungs(-ideal)]) * self._scales
        if OUTER_OFFSET in self.grouping.outer:  # each scale is itself a code
            steps += np.abs(ideal) * _CODED_SCALE_STEP * self._scales.max()
        return np.asarray(np.maximum(steps, self._clipped))

    @cached_property
    def _clipped(self) -> Array | float:
        """What a value may lose under a scale that is a power of two, and rounded down as the MX standard has it."""
        if self.grouping.scale_type.mantissa_bits or self.grouping.has_offset:
            return 0.0
        lower = np.exp2(np.frexp(self._peaks)[1] - np.frexp(self._reach)[1])
        return np.asarray(np.maximum(np.abs(self.values) - self._reach * lower, 0))

    @property
    def rounding_errors(self) -> Array:
        nearest = self._ladder[self._rungs((self.values - self._start) / self._scales)] * self._scales + self._start
        return np.asarray(np.abs(nearest - self.values))

    @property
    def errors(self) -> Array:
        return np.asarray(np.maximum(self.rounding_errors, self._clipped))


def row_rms(errors: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(errors, dtype=np.float64), axis=1)))


def plain_row_errors(format: AnyFormat, values: Array) -> Array:
    """The RMS error of each row of natural values in a block format, under the plainest scale for each sub-block."""
    return row_rms(
        PlainRounding(grouping(format, values.shape, finest=True), values, has_headroom=True).rounding_errors
    )


def sub_block_count(format: BlockFormat) -> int:
    subs = format.sub_scales
    return subs.packing.count // (2 if subs.with_mins else 1) if subs else format.scale.count


def code_ladder(codes: Integers) -> Array:
    """The values that any quantizer may use, from the least."""
    return np.unique(codes.meanings[np.setdiff1d(codes.allowed, codes.optional)]).astype(np.float64)


def usable_codes(format: AnyFormat) -> Array:
    """The same for a format of either kind whose elements have codes. No zero point is taken from them."""
    if isinstance(format, BlockFormat):
        assert format.codes is not None
        return code_ladder(format.codes)
    return format.operands[CODE].ladder


def spanning_bounds(format: BlockFormat, values: Array, revision: int) -> Array:
    """The error allowed in each element, where the values of each block span its codes."""
    if format.codes is None:  # either neighbour: bf16 is often cut short, not rounded
        kind = format.scale.type
        exponents = np.maximum(np.frexp(values)[1] - 1, 1 - kind.bias)
        unit: Array = np.ldexp(1 - 2.0**-20, exponents - kind.mantissa_bits) * (values != 0)
        return unit
    ladder = code_ladder(format.codes)
    runs = values.reshape(-1, format.elements // format.scale.count).astype(np.float64)
    peaks = np.abs(runs).max(axis=1, keepdims=True)
    # A block of zeros is held to the smallest of the others' bounds.
    peaks = np.where(peaks > 0, peaks, peaks[peaks > 0].min(initial=peaks.max()))
    if format.min:
        spans = np.maximum(runs.max(axis=1, keepdims=True), 0) - np.minimum(runs.min(axis=1, keepdims=True), 0)
        multipliers = np.maximum(spans, peaks) / np.ptp(ladder)
    else:
        multipliers = peaks / np.abs(ladder).max()
    # In an uneven table the step is the wider gap beside the nearest entry, for either sign of the scale.
    gaps = np.pad(np.diff(ladder), 1, mode="edge")
    beside, middles = np.maximum(gaps[:-1], gaps[1:]), (ladder[:-1] + ladder[1:]) / 2
    with np.errstate(invalid="ignore"):  # all of a tiny weight may have been rounded to zero
        steps = np.maximum(*(beside[np.searchsorted(middles, sign * runs / multipliers)] for sign in (1, -1)))
    steps_allowed, share_allowed = in_revision(STEPS_ALLOWED, revision), in_revision(PEAK_SHARE_ALLOWED, revision)
    bounds: Array = np.minimum(steps_allowed * steps * multipliers, share_allowed * peaks)
    # No scale is small enough for a tiny block, so it may be as far off as the smallest scale's largest value.
    smallest = FP16_STEP * format.codes.peak * (format.sub_scales.peak if format.sub_scales else 1)
    if format.scale.type.name == "f16":  # in which a faint block's scale is subnormal, and keeps few bits
        scales = multipliers / (format.sub_scales.peak if format.sub_scales else 1)
        bounds = bounds + np.where(scales < _FEW_BITS_BELOW * FP16_STEP, smallest, 0)
    return np.where(peaks < FP16_STEP, smallest, bounds).reshape(values.shape)


def code_meanings(format: AnyFormat) -> Array:
    """The value of each code, in a format whose elements have codes."""
    if isinstance(format, BlockFormat):
        assert format.codes is not None
        return format.codes.meanings.astype(np.float64)
    return format.operands[CODE].meanings.astype(np.float64)

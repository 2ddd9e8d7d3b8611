"""Inputs for a quantizer, and how far the decoding of its output may be from them.

Quantizers choose scales in different ways, so no bytes can be expected. But an input that spans the format's range
in every sub-block leaves each of them within about one step.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Shape, round_up, spread
from ..formats.blocks.content import make_blocks
from ..formats.blocks.format import BlockFormat
from ..formats.blocks.parts import Integers
from ..stream import Stream
from .plan import PAST_INT16
from .revisions import in_revision
from .scope import Scope, case_name
from .tolerance import PEAK_SHARE_ALLOWED, STEPS_ALLOWED

PURPOSES = {
    "levels": "a few well-separated levels come back at the right elements",
    "steps": "values over the whole range of codes come back within about one step",
    "mirrored": "a value as large as the block's extreme but of the other sign is clamped, not wrapped",
    "one-sided": "blocks whose values all have one sign come back within about one step",
    "zeros": "blocks of zeros stay zero, and do not disturb their neighbours",
    "small": "values so small that their scale is a subnormal fp16 are not lost",
}

_FEW_LEVELS = 5
_SUB_BLOCK_SIZES = np.array([1, 0.875, 0.75, 0.5, 0.375, 0.25])


@dataclass(frozen=True)
class QuantizerProbe:
    kind: str  # a key of PURPOSES
    shape: Shape
    since: int = 1

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape)


def quantizer_plan(format: BlockFormat, scope: Scope) -> list[QuantizerProbe]:
    unit, limits = format.unit, scope.limits
    shapes = [(1, unit), (33, 5 * unit)]
    if scope.level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (96, 7 * unit), (515, 2 * unit), (3, round_up(11008, unit))]
    if scope.level == "thorough":
        shapes += [(2 * unit, 3 * unit), (PAST_INT16, unit)]
    wanted = [QuantizerProbe(kind, limits.telling_shape(format)) for kind in _input_kinds(format)]
    wanted += [QuantizerProbe("steps", limits.shape(format, shape)) for shape in shapes]
    return scope.select(wanted)


def _input_kinds(format: BlockFormat) -> list[str]:
    ladder = _ladder(format.codes) if format.codes else np.zeros(1)
    applies = {
        "levels": format.codes is not None,
        "mirrored": format.min is None and len(ladder) > _FEW_LEVELS and ladder[0] < -ladder[-1] < 0,
        "one-sided": format.min is not None,
        "small": format.scale.type.name == "f16",
    }
    return [kind for kind in PURPOSES if applies.get(kind, True)]


def quantizer_input(format: BlockFormat, kind: str, shape: Shape) -> Array:
    """Float32 `[out, in]`. Every block has its own scale, and every sub-block its own size."""
    stream, count = Stream(f"{format.name}/{kind}/{shape[0]}x{shape[1]}"), shape[0] * shape[1] // format.elements
    scales = format.scale.read(make_blocks(format, "wide", count, stream / "scales")).astype(np.float64)
    if kind == "small":
        scales = np.frexp(scales)[0] * 2.0**-14
    if format.codes is None:  # between two of the format's values
        values = scales * (1 + (stream / "between").below(1 << 12, count)[:, None] * 2.0**-20)
    else:
        multipliers = _multipliers(format, scales, stream / "sub-blocks")
        levels = _levels(format, format.codes, kind, multipliers.size, format.elements // multipliers.shape[1], stream)
        values = multipliers.reshape(-1, 1) * levels
    if kind == "zeros":
        values.reshape(-1, math.gcd(format.unit, shape[1]))[1::4] = 0
    result: Array = values.astype(np.float32).reshape(shape)
    return result


def _multipliers(format: BlockFormat, scales: Array, stream: Stream) -> Array:
    """`[blocks, sub-blocks]`. One sub-block of each block takes the largest sub-scale."""
    subs = format.sub_scales
    if subs is None:
        return scales
    count = subs.packing.count // (2 if subs.with_mins else 1)
    sizes = stream.choice(_SUB_BLOCK_SIZES, len(scales) * count).reshape(-1, count)
    sizes[np.arange(len(sizes)), (stream / "largest").below(count, len(sizes))] = 1
    signs = 1 - 2.0 * (stream / "signs").below(2, sizes.size).reshape(sizes.shape)
    multipliers: Array = spread(scales, count) * subs.peak * sizes * signs
    return multipliers


def _levels(format: BlockFormat, codes: Integers, kind: str, runs: int, width: int, stream: Stream) -> Array:
    """`[runs, width]` in units of the multiplier. Both ends of the range occur in every run."""
    ladder = _ladder(codes)
    top, count = len(ladder) - 1, runs * width
    if kind == "levels" or top < _FEW_LEVELS:
        rungs = np.unique(np.linspace(0, top, _FEW_LEVELS).round())
        places = (stream / "rungs").choice(rungs, count)
    else:  # between the rungs too, or a code that is off by one would stay within a step
        places = (stream / "rungs").below(16 * top + 1, count) / 16
    places, ends = places.reshape(runs, width), (stream / "ends").below(width, runs)
    places[np.arange(runs), ends] = 0
    places[np.arange(runs), (ends + 1 + (stream / "apart").below(width - 1, runs)) % width] = top
    levels: Array = np.interp(places, np.arange(top + 1), ladder)
    if kind == "mirrored":
        levels[places == top] = -ladder[0]
    elif kind == "one-sided":  # a min that has sub-mins cannot lift some sub-blocks and lower others
        levels += 0 if format.sub_scales else np.ptp(ladder) / 4
    elif format.min:
        levels -= ladder[0] + np.ptp(ladder) * (2 + (stream / "zero").below(5, runs)[:, None]) / 8
    return levels


def _ladder(codes: Integers) -> Array:
    return np.unique(codes.meanings[np.setdiff1d(codes.allowed, codes.optional)]).astype(np.float64)


def quantizer_bounds(format: BlockFormat, values: Array, revision: int) -> Array:
    """The error allowed in each element. It follows from the input alone, so no choice of scale can widen it."""
    if format.codes is None:  # either neighbour: bf16 is often cut short, not rounded
        kind = format.scale.type
        exponents = np.maximum(np.frexp(values)[1] - 1, 1 - kind.bias)
        unit: Array = np.ldexp(1 - 2.0**-20, exponents - kind.mantissa_bits) * (values != 0)
        return unit
    ladder, runs = _ladder(format.codes), values.reshape(-1, format.elements // format.scale.count).astype(np.float64)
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
    steps = np.maximum(*(beside[np.searchsorted(middles, sign * runs / multipliers)] for sign in (1, -1)))
    steps_allowed, share_allowed = in_revision(STEPS_ALLOWED, revision), in_revision(PEAK_SHARE_ALLOWED, revision)
    bounds: Array = np.minimum(steps_allowed * steps * multipliers, share_allowed * peaks)
    return bounds.reshape(values.shape)

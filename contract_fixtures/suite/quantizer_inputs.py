"""Inputs for a quantizer, and how far the decoding of its output may be from them.

Quantizers choose scales in different ways, so no bytes can be expected. But an input that spans the format's range
in every sub-block leaves each of them within about one step.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Bytes, Shape, round_up, spread
from ..formats.blocks.content import make_blocks
from ..formats.blocks.format import BlockFormat
from ..formats.blocks.parts import Integers, Scale
from ..formats.protocol import Format
from ..stream import Stream
from .large import large_shape, own_shapes
from .plan import PAST_INT16, PAST_UINT16, THIN_ELEMENTS
from .revisions import in_revision
from .rows import PERIOD
from .scope import Scope, case_name
from .tolerance import FP16_STEP, PEAK_SHARE_ALLOWED, RMS_ALLOWED, STEPS_ALLOWED

PURPOSES = {
    "levels": "a few well-separated levels come back at the right elements",
    "steps": "values over the whole range of codes come back within about one step",
    "mirrored": "a value as large as the block's extreme but of the other sign is clamped, not wrapped",
    "one-sided": "blocks whose values all have one sign come back within about one step",
    "zeros": "blocks of zeros stay zero, and do not disturb their neighbours",
    "small": "values so small that their scale is subnormal are not lost",
    "peaks": "blocks whose peaks sweep whole binades, and their edges, get a scale that fits",
    "carries": "a scale just below a power of two is rounded up into the next exponent",
    "constant": "a block of one value comes back within about one step",
    "tiny": "values too small for any scale come back finite and near zero",
    "natural": "on natural values the error is no larger than that of plain rounding to the nearest code",
    "blank": "a weight of nothing but zeros stays zero",
    "edge": "a partial group, tile or word is quantized right",
    "faint": "a whole tensor of weights as small as a real model's smallest is not lost",
    "large": "a weight as large as a real model's comes back within about one step",
}
_SINCE = dict.fromkeys(("peaks", "carries", "constant", "tiny", "natural"), 2) | {"faint": 3}
FAINT_PEAK = 2.0**-7  # the largest weight of such a tensor
RESERVED_CODES_FAIL_SINCE = 2

_FEW_LEVELS = 5
# A binade in even steps, and either side of the places where a scale's exponent or a table's last entry changes.
PEAK_MANTISSAS = np.array(
    [
        *(1 + step / 32 for step in range(32)),
        5.9 / 4,
        *(edge + side for edge in (1, 1.5, 1.75, 2) for side in (-(2.0**-12), 2.0**-12)),
    ]
)
# From below the smallest fp16 to where a square, and then a cube, underflows float32.
_TINY_PEAKS = np.array([1e-8, 1e-12, 1e-16, 1e-20, 1e-22, 1e-25, 1e-30])
_FEW_BITS_BELOW = 500  # times the least scale. Above that, its rounding moves no value by over an eighth of a step.
_SUB_BLOCK_SIZES = np.array([1, 0.875, 0.75, 0.5, 0.375, 0.25])


@dataclass(frozen=True)
class QuantizerProbe:
    kind: str  # a key of PURPOSES
    shape: Shape
    since: int = 1

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape)


def large_quantizer_probes(format: Format, scope: Scope) -> list[QuantizerProbe]:
    own = [QuantizerProbe("large", shape) for shape in own_shapes(format, scope)]
    return own if scope.level == "quick" else [*own, QuantizerProbe("large", large_shape(format, scope), since=3)]


def quantizer_plan(format: BlockFormat, scope: Scope) -> list[QuantizerProbe]:
    unit, limits = format.unit, scope.limits
    shapes = [(1, unit), (33, 5 * unit)]
    if scope.level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (96, 7 * unit), (515, 2 * unit), (3, round_up(11008, unit))]
    if scope.level == "thorough":
        shapes += [(2 * unit, 3 * unit), (PAST_INT16, unit)]
    # The later kinds take more blocks, to sweep a range or to average over.
    larger = limits.shape(format, (24, round_up(2048, unit)))
    since = _SINCE if format.scale.type.name == "f16" else {**_SINCE, "small": 2}
    wanted = [
        QuantizerProbe(kind, larger, since[kind])
        if kind in since
        else QuantizerProbe(kind, limits.telling_shape(format))
        for kind in _input_kinds(format)
    ]
    wanted += [QuantizerProbe("steps", limits.shape(format, shape)) for shape in shapes]
    thin = [] if scope.level == "quick" else [(2, round_up(PAST_UINT16, unit))]
    if scope.level == "thorough" or (thin and PAST_UINT16 * unit <= THIN_ELEMENTS):
        thin.append((PAST_UINT16, unit))
    wanted += [QuantizerProbe("steps", limits.shape(format, shape), since=2) for shape in thin]
    wanted += large_quantizer_probes(format, scope)
    return scope.select(wanted)


def _input_kinds(format: BlockFormat) -> list[str]:
    ladder = code_ladder(format.codes) if format.codes else np.zeros(1)
    applies = {
        "levels": format.codes is not None,
        "mirrored": format.min is None and len(ladder) > _FEW_LEVELS and ladder[0] < -ladder[-1] < 0,
        "one-sided": format.min is not None,
        "small": format.scale.type.has_subnormals,
        **dict.fromkeys(("peaks", "constant", "tiny"), format.codes is not None),
        "carries": format.scale.type.name in ("f16", "bf16") and format.sub_scales is None,
        "natural": len(ladder) > 2,
        "faint": format.scale.type.bytes > 1 or not format.scale.type.mantissa_bits,  # or no scale is that small
        "large": False,  # which has shapes of its own
        **dict.fromkeys(("blank", "edge"), False),  # which are for formats of several tensors
    }
    return [kind for kind in PURPOSES if applies.get(kind, True)]


def quantizer_input(format: BlockFormat, kind: str, shape: Shape) -> Array:
    """Float32 `[out, in]`. Every block has its own scale, and every sub-block its own size."""
    if shape[0] >= PAST_UINT16 or (kind == "large" and shape[0] > PERIOD):
        return quantizer_input(format, kind, (PERIOD, shape[1]))[np.arange(shape[0]) % PERIOD]
    stream, count = Stream(f"{format.name}/{kind}/{shape[0]}x{shape[1]}"), shape[0] * shape[1] // format.elements
    if kind == "natural":
        return _natural(shape, stream)
    scales = format.scale.read(make_blocks(format, "wide", count, stream / "scales")).astype(np.float64)
    if kind == "small":
        scales = np.frexp(scales)[0] * _least_normal(format.scale)
    if kind == "carries":
        scales = np.ldexp(np.sign(scales) * (1 - 2.0**-14), np.frexp(scales)[1])
    if format.codes is None and kind == "carries":
        values = scales
    elif format.codes is None:  # between two of the format's values
        values = scales * (1 + (stream / "between").below(1 << 12, count)[:, None] * 2.0**-20)
    else:
        multipliers = _multipliers(format, scales, stream / "sub-blocks")
        levels = _levels(format, format.codes, kind, multipliers.size, format.elements // multipliers.shape[1], stream)
        values = multipliers.reshape(-1, 1) * levels
    if kind == "zeros":
        values.reshape(-1, math.gcd(format.unit, shape[1]))[1::4] = 0
    if kind in ("peaks", "constant", "tiny"):
        values = _resized(format, kind, values.reshape(count * format.scale.count, -1), stream)
    if kind == "faint":
        values = np.ldexp(values, -np.frexp(np.abs(values).max())[1]) * FAINT_PEAK
    result: Array = values.astype(np.float32).reshape(shape)
    return result


def _least_normal(scale: Scale) -> float:
    """Inputs for an fp16 scale are as the first revision has them, which left out its factor."""
    return 2.0 ** scale.type.exponents[0] * (1 if scale.type.name == "f16" else scale.factor)


def _natural(shape: Shape, stream: Stream) -> Array:
    """Bell-shaped, with a size of its own for each 32."""
    count = shape[0] * shape[1]
    sizes = (stream / "sizes").choice(_SUB_BLOCK_SIZES[:4].astype(np.float32), count // 32 + 1)
    values: Array = stream.bell(count) * np.repeat(sizes, 32)[:count]
    return values.reshape(shape)


def _resized(format: BlockFormat, kind: str, runs: Array, stream: Stream) -> Array:
    """Each run, which has one scale, with the peak that this kind gives it."""
    places = np.arange(len(runs))
    peaks = np.ldexp(
        PEAK_MANTISSAS[places % len(PEAK_MANTISSAS)], (stream / "binades").below(11, len(runs)).astype(int) - 2
    )
    units = runs / np.abs(runs).max(axis=1, keepdims=True)
    flat = np.broadcast_to(np.where(places // len(PEAK_MANTISSAS) % 2, -1.0, 1.0)[:, None], runs.shape)
    resized: Array = (units if kind == "peaks" else flat) * peaks[:, None]
    if kind != "tiny":
        return resized
    tiny: Array = np.where(places[:, None] % 2, flat, units) * _TINY_PEAKS[places % len(_TINY_PEAKS)][:, None]
    if format.sub_scales:  # in a third of the blocks, only the second half is tiny
        tiny[::3, : runs.shape[1] // 2] = units[::3, : runs.shape[1] // 2]
    return tiny


def _multipliers(format: BlockFormat, scales: Array, stream: Stream) -> Array:
    """`[blocks, sub-blocks]`. One sub-block of each block takes the largest sub-scale."""
    subs = format.sub_scales
    if subs is None:
        return scales
    count = sub_block_count(format)
    sizes = stream.choice(_SUB_BLOCK_SIZES, len(scales) * count).reshape(-1, count)
    sizes[np.arange(len(sizes)), (stream / "largest").below(count, len(sizes))] = 1
    signs = 1 - 2.0 * (stream / "signs").below(2, sizes.size).reshape(sizes.shape)
    multipliers: Array = spread(scales, count) * subs.peak * sizes * signs
    return multipliers


def _levels(format: BlockFormat, codes: Integers, kind: str, runs: int, width: int, stream: Stream) -> Array:
    """`[runs, width]` in units of the multiplier. Both ends of the range occur in every run."""
    ladder = code_ladder(codes)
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


def sub_block_count(format: BlockFormat) -> int:
    subs = format.sub_scales
    return subs.packing.count // (2 if subs.with_mins else 1) if subs else format.scale.count


def code_ladder(codes: Integers) -> Array:
    """The values that any quantizer may use, from the least."""
    return np.unique(codes.meanings[np.setdiff1d(codes.allowed, codes.optional)]).astype(np.float64)


def quantizer_bounds(format: BlockFormat, values: Array, revision: int) -> Array:
    """The error allowed in each element. It follows from the input alone, so no choice of scale can widen it."""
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


def rms_bounds(format: BlockFormat, values: Array, revision: int) -> Array:
    """Each row's RMS error allowed, from that of the nearest codes under the plainest scale for each sub-block."""
    assert format.codes is not None
    ladder = code_ladder(format.codes)
    runs = values.reshape(-1, format.elements // sub_block_count(format)).astype(np.float64)
    if format.min:
        lowest = np.minimum(runs.min(axis=1, keepdims=True), 0)
        runs, ladder, reach = runs - lowest, ladder - ladder[0], np.ptp(ladder)
    else:  # the scale that serves either sign
        reach = min(-ladder[0], ladder[-1]) if ladder[0] < 0 < ladder[-1] else np.abs(ladder).max()
    scales = np.abs(runs).max(axis=1, keepdims=True) / reach
    if not format.scale.type.mantissa_bits:
        scales = np.ldexp(1.0, np.frexp(scales)[1])
    nearest = ladder[np.searchsorted((ladder[:-1] + ladder[1:]) / 2, runs / scales)]
    errors = (nearest * scales - runs).reshape(values.shape)
    allowed: Array = in_revision(RMS_ALLOWED, revision) * np.sqrt(np.mean(errors**2, axis=1))
    return allowed


def reserved_codes(format: BlockFormat, blocks: Bytes, revision: int) -> Array:
    """The reserved codes that a quantizer wrote, `[blocks, elements]`. Under a scale of zero no code matters."""
    if format.codes is None or not format.codes.reserved or revision < RESERVED_CODES_FAIL_SINCE:
        return np.zeros((0, format.elements), bool)
    matters = spread(format.scale.read(blocks) != 0, format.elements)
    found: Array = np.isin(format.codes.packing.read(blocks), format.codes.reserved) & matters
    return found

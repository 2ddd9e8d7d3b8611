"""Inputs for a quantizer to a format of blocks.

Quantizers choose scales in different ways, so no bytes can be expected. But an input that spans the format's range
in every sub-block leaves each of them within about one step.
"""

import math

import numpy as np

from ...arrays import Array, Shape, spread
from ...formats.blocks.content import make_blocks
from ...formats.blocks.format import BlockFormat
from ...formats.blocks.parts import Integers, Scale
from ...stream import Stream
from ..plan import PAST_UINT16
from ..rows import PERIOD
from ..steps import code_ladder, sub_block_count

FAINT_PEAK = 2.0**-7  # the largest weight of such a tensor

FEW_LEVELS = 5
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
_SUB_BLOCK_SIZES = np.array([1, 0.875, 0.75, 0.5, 0.375, 0.25])


def block_values(format: BlockFormat, kind: str, shape: Shape) -> Array:
    """Float32 `[out, in]`. Every block has its own scale, and every sub-block its own size."""
    if shape[0] >= PAST_UINT16 or (kind == "large" and shape[0] > PERIOD):
        return block_values(format, kind, (PERIOD, shape[1]))[np.arange(shape[0]) % PERIOD]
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
    if kind == "levels" or top < FEW_LEVELS:
        rungs = np.unique(np.linspace(0, top, FEW_LEVELS).round())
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

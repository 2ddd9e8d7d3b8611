"""Fill a weight's operands so that no two conventions agree on it.

The bytes made here never change: a case id keeps its inputs for ever.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Shape
from ...stream import Stream
from ..contents import check_content, scale_patterns
from .grids import Grids
from .operands import BIAS, CODE, OUTER_DIVISOR, OUTER_OFFSET, OUTER_SCALE, SCALE, SCALE_TYPES, ZERO, Operand

if TYPE_CHECKING:  # which imports this module
    from .format import TensorFormat

_HEAVY_RUN = 32
# The bits of a float32 scale that vary beside wide codes. With more, a row's sum would not be exact in float64.
_MANTISSA_BESIDE_WIDE_CODES = 13


def make_grids(format: TensorFormat, content: str, shape: Shape, stream: Stream) -> Grids:
    """Codes that need no change are left in their tensor, as random bytes."""
    check_content(content, format.name, format.scale_type)
    storage, operands = format.storage(shape), format.operands
    arrays, placement = dict(storage.known), storage.placements[CODE]
    if format.group_index:
        arrays[format.group_index] = arrays[format.group_index][(stream / "groups").shuffled(shape[1])]
    noise = (stream / CODE).words(placement.tensor.bytes)
    arrays[placement.tensor.name] = noise.view(placement.tensor.numpy_dtype).reshape(placement.tensor.shape)
    grids = Grids(format, shape, arrays, {})
    if content == "heavy":
        grids.patterns[CODE] = _heavy_codes(operands[CODE], math.prod(shape), stream).reshape(placement.grid)
    elif placement.has_padding or len(operands[CODE].allowed) < 1 << operands[CODE].bits:
        grids.patterns[CODE] = _without_reserved(operands[CODE], grids[CODE])
    if ZERO in storage.placements:
        grids.patterns[ZERO] = _every_pattern(operands[ZERO], format.grid_shape(ZERO, shape), stream / ZERO)
    _fill_scales(grids, content, stream)
    if BIAS in operands:
        grids.patterns[BIAS] = _biases(grids, content, stream / BIAS)
    return grids


def _without_reserved(code: Operand, codes: Array) -> Array:
    codes = codes.copy()
    for pattern in np.setdiff1d(np.arange(1 << code.bits), code.allowed):
        codes[codes == pattern] = code.allowed[(pattern // 3) % len(code.allowed)]
    return codes


def _heavy_codes(code: Operand, count: int, stream: Stream) -> Array:
    """The first quarter are the highest code and the second the lowest, so that whole rows add up."""
    runs = math.ceil(count / _HEAVY_RUN)
    is_lowest = (stream / "ends").below(2, runs)
    is_lowest[: runs // 4], is_lowest[runs // 4 : runs // 2] = 0, 1
    return np.repeat(code.patterns(code.ladder[[-1, 0]])[is_lowest], _HEAVY_RUN)[:count]


def _every_pattern(operand: Operand, grid: Shape, stream: Stream) -> Array:
    """At random, but the lowest, the highest and as many others as fit are sure to occur."""
    allowed, count = operand.allowed, math.prod(grid)
    patterns = stream.choice(allowed, count)
    sure = np.concatenate([allowed[[0, -1]], allowed[1:-1][(stream / "others").shuffled(max(0, len(allowed) - 2))]])
    sure = sure[: max(1, count // 2)]
    patterns[(stream / "places").distinct(count, len(sure))] = sure
    return patterns.reshape(grid)


def _floats(grids: Grids, name: str, content: str, peak: float, stream: Stream) -> Array:
    """Numbers that `peak` is to be multiplied by."""
    format, operand = grids.format, grids.format.operands[name]
    kind, grid = operand.float_type, format.grid_shape(name, grids.shape)
    heaviest = 4 - math.frexp(peak)[1]  # the exponent that takes the peak to between 8 and 16
    if content == "heavy":
        return np.full(grid, kind.power_of_two(max(heaviest, kind.exponents[0])), operand.pattern_dtype)
    patterns = scale_patterns(kind, content, peak, math.prod(grid), stream, narrowest=min(-8, heaviest - 7))
    if format.has_wide_codes and kind.mantissa_bits > _MANTISSA_BESIDE_WIDE_CODES:
        patterns = patterns & -(1 << kind.mantissa_bits - _MANTISSA_BESIDE_WIDE_CODES)
    return patterns.astype(operand.pattern_dtype).reshape(grid)


def _fill_scales(grids: Grids, content: str, stream: Stream) -> None:
    format, operands, peak = grids.format, grids.format.operands, grids.format.peak
    outer = next((name for name in (OUTER_SCALE, OUTER_DIVISOR) if name in operands), None)
    if outer is None:
        grids.patterns[SCALE] = _floats(grids, SCALE, content, peak, stream / SCALE)
        return
    # As in real weights, the scales are large, and the outer operand brings them down.
    is_exact, lift = content in ("narrow", "heavy"), 1.0
    if operands[SCALE].kind in SCALE_TYPES:
        lift = 2.0**4 if is_exact else 2.0**8
        grids.patterns[SCALE] = _floats(grids, SCALE, content, peak / lift, stream / SCALE)
    else:
        grids.patterns[SCALE] = _every_pattern(operands[SCALE], format.grid_shape(SCALE, grids.shape), stream / SCALE)
        lift = float(np.abs(operands[SCALE].ladder).max()) * peak
    grid = format.grid_shape(outer, grids.shape)
    sizes = np.full(grid, 1 / lift)
    if not is_exact or math.prod(grid) > 1:  # from a half to nearly 1, and never a power of two
        sizes *= (1 + (1 + (stream / outer).below((1 << 16) - 1, sizes.size).reshape(grid)) * 2.0**-16) / 2
    grids.patterns[outer] = operands[outer].patterns(sizes if outer == OUTER_SCALE else 1 / sizes)
    if OUTER_OFFSET in operands:  # which keeps every scale above zero
        grid = format.grid_shape(OUTER_OFFSET, grids.shape)
        offsets = (1.25 + (stream / OUTER_OFFSET).below(1 << 12, math.prod(grid)) * 2.0**-13) / peak
        grids.patterns[OUTER_OFFSET] = operands[OUTER_OFFSET].patterns(offsets.reshape(grid))


def _biases(grids: Grids, content: str, stream: Stream) -> Array:
    if content not in ("narrow", "heavy"):
        return _floats(grids, BIAS, content, 1.0, stream)
    # A whole number of steps, so that a weight still has no more bits than a code.
    steps = stream.choice(grids.format.operands[CODE].ladder, grids.scales.size).reshape(grids.scales.shape)
    return grids.format.operands[BIAS].patterns(-steps * grids.scales)

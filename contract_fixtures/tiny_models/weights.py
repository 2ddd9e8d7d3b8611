"""Random weights of a given size, packed in any format or as floats.

They are a fixture's codes under new scales, so no quantizer is needed, and the values are known exactly.
"""

import math
from functools import lru_cache

import numpy as np

from ..arrays import DATA, Array, Arrays, Shape, dtype_named
from ..formats.blocks.format import BlockFormat
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import BIAS, CODE, OUTER_DIVISOR, OUTER_OFFSET, OUTER_SCALE, SCALE, SCALE_TYPES, ZERO
from ..spec.contract import AnyFormat
from ..stream import Stream

_UNDER_AN_OUTER_SCALE = 256.0  # as in real weights, the scales then fill the top of their range
_ZERO_OFF_CENTRE = 1 / 16  # of the codes. With more, the means of rows would drown their other values.
_SAMPLE_ROWS = 64  # enough to measure a format's size to 2%


def floats(shape: tuple[int, ...], size: float, stream: Stream) -> Array:
    """Returns float32 numbers with that root mean square, which fp16 and bf16 both hold exactly."""
    return in_any_float(stream.bell(math.prod(shape)).reshape(shape) * np.float32(size))


def in_any_float(values: Array) -> Array:
    return values.astype(dtype_named("bfloat16")).astype(np.float32)


def spread(count: int, stream: Stream, *, signed: bool) -> Array:
    """Returns factors whose sizes go from 0.5 to 1.5. One alone is 1, so that fused tensors can share it."""
    if count == 1:
        return np.ones(1)
    words = stream.words(count).astype(np.int64)
    sizes: Array = 0.5 + (words >> 1) / 128
    return np.where(words & 1, -sizes, sizes) if signed else sizes


def two_levels(shares: Array, run: int, size: float, stream: Stream, *, signed: bool) -> Array:
    """Returns a matrix in which each run holds only 0 and one power of two, which any quantizer keeps almost exactly.

    `shares` gives each element's chance of not being 0. A row has one sign.
    """
    out, in_ = shares.shape
    is_set = (stream / "set").words(shares.size).reshape(out, in_) < shares * 256
    doublings = (stream / "runs").below(2, shares.size // run).reshape(out, -1) if signed else np.ones((out, 1), int)
    levels = np.ldexp(np.sign(spread(out, stream / "signs", signed=signed))[:, None], doublings)
    level = 2.0 ** round(math.log2(size / math.sqrt(shares.mean() * np.square(levels).mean())))
    return np.where(is_set, np.repeat((levels * level).astype(np.float32), in_ // levels.shape[1], axis=1), 0)


def packed(format: AnyFormat, shape: Shape, size: float, stream: Stream) -> Arrays:
    """Returns the canonical arrays of a weight with about that root mean square."""
    return _with_scale(format, shape, size / _size_at_scale_one(format), stream)


@lru_cache(maxsize=64)
def _size_at_scale_one(format: AnyFormat) -> float:
    shape = (math.lcm(_SAMPLE_ROWS, format.standard_rows), 8 * format.unit)
    arrays = _with_scale(format, shape, 1.0, Stream(f"{format.name}/tiny/sample"))
    terms = format.terms(arrays, shape)
    values = terms.multipliers * terms.values + terms.offsets
    return float(f"{math.sqrt(np.square(values).mean()):.2g}")  # few digits, so that every platform gets the same


def _with_scale(format: AnyFormat, shape: Shape, scale: float, stream: Stream) -> Arrays:
    if isinstance(format, TensorFormat):
        return _tensors(format, shape, scale, stream)
    if format.is_float:
        return {DATA: format.scale.type.encode(stream.bell(math.prod(shape)) * np.float32(scale)).view(np.uint8)}
    return _blocks(format, shape, scale, stream)


def _blocks(format: BlockFormat, shape: Shape, scale: float, stream: Stream) -> Arrays:
    blocks = format.generate("wide", shape, stream)[DATA].reshape(-1, format.bytes)
    factors = spread(len(blocks) * format.scale.count, stream / SCALE, signed=format.scale.type.signed)
    scales = scale * factors.reshape(len(blocks), -1)
    format.scale.write(blocks, format.scale.type.encode(scales))
    if format.min and format.codes:  # which centres the values
        middle = float(format.codes.meanings.mean())
        format.min.write(blocks, format.min.type.encode(-format.min_sign * middle * scales))
    return {DATA: blocks}


def _tensors(format: TensorFormat, shape: Shape, scale: float, stream: Stream) -> Arrays:
    operands = format.operands
    grids = format.unpack(format.generate("wide", shape, stream), shape)
    grid = format.grid_shape(SCALE, shape)
    factors = spread(math.prod(grid), stream / SCALE, signed=operands[SCALE].may_be_negative).reshape(grid)
    middle = float(operands[CODE].ladder.mean())
    off_centre = len(operands[CODE].ladder) * _ZERO_OFF_CENTRE
    numbers = {
        SCALE: scale * factors,
        ZERO: middle + off_centre * spread(math.prod(grid), stream / ZERO, signed=True).reshape(grid),
        BIAS: -middle * scale * factors,
        OUTER_SCALE: np.array(scale),
        OUTER_DIVISOR: np.array(1 / scale),
        OUTER_OFFSET: np.array(2 * scale),  # which keeps every scale above zero
    }
    if OUTER_SCALE in operands or OUTER_DIVISOR in operands:
        numbers[SCALE] = factors * _UNDER_AN_OUTER_SCALE if operands[SCALE].kind in SCALE_TYPES else factors - 1
    arrays = dict(grids.arrays)
    for name, placement in format.storage(shape).placements.items():
        if name != CODE:
            patterns = operands[name].patterns(np.broadcast_to(numbers[name], placement.grid))
            arrays[placement.tensor.name] = placement.write(patterns, 0)
    return arrays

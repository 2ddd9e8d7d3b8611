"""Honest pieces that the field faults are built from."""

import gguf
import numpy as np

FP4_VALUES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
IQ4_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def block_sizes(format):
    """The elements and the bytes of one block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def blocks_of(weight):
    return weight.data.reshape(-1, block_sizes(weight.format)[1])


def dequantized(data, format, shape):
    rows = data.reshape(-1, shape[-1] // block_sizes(format)[0] * block_sizes(format)[1])
    return np.array(gguf.dequantize(rows, gguf.GGMLQuantizationType[format]), np.float32).reshape(shape)


def decoded(weight):
    return dequantized(weight.data, weight.format, weight.shape)


def half(blocks, start):
    """Each block's fp16 at byte `start`, as a float32 column."""
    return blocks[:, start : start + 2].copy().view("<f2").astype(np.float32)


def half_bytes(column):
    return column.astype("<f2").view(np.uint8)


def plane(field, width, run):
    """The contract's `plane` of each block's `field`."""
    shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(-1, 1)
    values = field.reshape(len(field), -1, 1, run) >> shifts & (1 << width) - 1
    return values.reshape(len(field), -1).astype(np.int16)


def packed_plane(values, width, run):
    """The inverse of `plane`. Bits beyond `width` are dropped."""
    shifts = np.arange(0, 8, width).reshape(-1, 1)
    parts = (values.astype(np.int32) & (1 << width) - 1).reshape(len(values), -1, 8 // width, run) << shifts
    return parts.sum(axis=2).reshape(len(values), -1).astype(np.uint8)


def six_bit_pairs(field):
    """The eight sub-scales and the eight sub-mins of Q4_K and Q5_K."""
    scales, mins, rest = field[:, :4], field[:, 4:8], field[:, 8:]
    return np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]), np.hstack([mins & 63, rest >> 4 | mins >> 6 << 4])


def spread(columns, run):
    return np.repeat(columns, run, axis=1)


def reciprocal(scale):
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)


def signed_peak(blocks):
    return np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)


def int8_blocks(x, run, rounding=np.rint):
    """Codes `[batch, blocks, run]` and scales `[batch, blocks, 1]` of symmetric int8 activations."""
    runs = x.reshape(len(x), -1, run)
    scales = np.abs(runs).max(axis=2, keepdims=True) / 127
    return rounding(runs * reciprocal(scales)), scales


def product(x, matrix):
    """`x · matrixᵀ` in float32. `x` may still be split into blocks."""
    return (x.reshape(len(x), -1).astype(np.float64) @ matrix.T.astype(np.float64)).astype(np.float32)


def grid_of(weight):
    return weight.data.reshape(weight.shape[0], -1, block_sizes(weight.format)[1])


def nearest_entries(table, values):
    return np.abs(values[..., None] - table).argmin(axis=-1)

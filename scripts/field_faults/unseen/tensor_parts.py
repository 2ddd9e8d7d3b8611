"""Honest pieces for the faults in formats of several tensors. Grids are `[out, in]` or `[out, groups]`."""

import numpy as np

CHECKPOINT = 'layout = "CHECKPOINT"'
AWQ_ROWS = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def floats(tensor):
    return tensor.astype(np.float32)


def nibbles(tensor):
    """The nibbles of each line of `tensor`, lowest first."""
    octets = np.ascontiguousarray(tensor).view(np.uint8).reshape(len(tensor), -1)
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(tensor), -1)


def nibble_words(values, dtype=np.int32):
    """The inverse of `nibbles`. Each line is filled out to a whole word."""
    values = np.pad(values.astype(np.uint8) & 15, [(0, 0), (0, -values.shape[1] % (2 * np.dtype(dtype).itemsize))])
    return np.ascontiguousarray(values[:, 0::2] | values[:, 1::2] << 4).view(dtype)


def by_column(grid, group, columns):
    return np.repeat(floats(grid), group, axis=1)[:, :columns]


def awq_grid(words):
    return nibbles(words).reshape(len(words), -1, 8)[..., np.argsort(AWQ_ROWS)].reshape(len(words), -1).T


def awq_words(grid):
    lines = grid.T
    return nibble_words(lines.reshape(len(lines), -1, 8)[..., AWQ_ROWS].reshape(len(lines), -1))


def gptq_values(tensors, groups, zero_offset=0):
    """A 4-bit weight, with the group of each column given."""
    scales = floats(tensors["scales"])
    codes = floats(nibbles(tensors["qweight"].T)[:, : len(groups)])
    zeros = floats(nibbles(tensors["qzeros"])[:, : scales.shape[1]]) + zero_offset
    return (codes - zeros[groups].T) * scales[groups].T


def mlx_values(codes, scales, biases):
    group = codes.shape[1] // scales.shape[1]
    return floats(codes) * by_column(scales, group, None) + by_column(biases, group, None)


def scaled_codes(tensors):
    """FP8 or int8, with one scale or one for each row."""
    return floats(tensors["weight"]) * floats(tensors["weight_scale"]).reshape(-1, 1)

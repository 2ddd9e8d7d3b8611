"""The engine at 0.40.0. `linear` is documented to take a Q8_0 weight as a file holds it."""

import numpy as np

BLOCK = np.dtype([("d", "<f2"), ("qs", "i1", 32)])


def transpose(blocks):
    return blocks.reshape(blocks.shape[::-1])  # the fault: a new label, and no block moves


def linear(weight, x):
    columns = transpose(np.frombuffer(weight.data, BLOCK).reshape(weight.shape[0], -1))
    values = columns["d"].astype(np.float32)[..., None] * columns["qs"]
    return x @ values.swapaxes(0, 1).reshape(weight.shape).T

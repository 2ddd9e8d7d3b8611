"""The engine at 0.40.1, a patch release. `linear` now moves the blocks itself."""

import numpy as np

BLOCK = np.dtype([("d", "<f2"), ("qs", "i1", 32)])


def transpose(blocks):
    return blocks.T.copy()  # the fix, which changes what `linear` reads


def linear(weight, x):
    columns = transpose(np.frombuffer(weight.data, BLOCK).reshape(weight.shape[0], -1))
    values = columns["d"].astype(np.float32)[..., None] * columns["qs"]
    return x @ values.swapaxes(0, 1).reshape(weight.shape).T

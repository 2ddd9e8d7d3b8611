"""An engine that keeps each field of a weight in a plane of its own, as GPU back ends do."""

import numpy as np

# Each plane's bytes within a block, in the order that the planes are stored. The scale is last.
PLANES = {"Q8_0": [(2, 34), (0, 2)], "Q3_P": [(2, 10), (10, 14), (0, 2)]}


def upload(weight):
    blocks = weight.data.reshape(_block_count(weight), -1)
    return b"".join(blocks[:, start:stop].tobytes() for start, stop in PLANES[weight.format])


def matmul(weight, x):
    count = _block_count(weight)
    ends = np.cumsum([count * (stop - start) for start, stop in PLANES[weight.format]])
    *codes, scales = (plane.reshape(count, -1) for plane in np.split(weight.data, ends[:-1]))
    values = codes[0].view(np.int8) if weight.format == "Q8_0" else _three_bit_values(*codes)
    return x @ (scales.view("<f2").astype(np.float32) * values).reshape(weight.shape).T


def _block_count(weight):
    return weight.shape[0] * weight.shape[1] // 32


def _three_bit_values(low, high):
    low_bits = np.hstack([low >> shift & 3 for shift in (0, 2, 4, 6)])
    return (low_bits | np.unpackbits(high, axis=1, bitorder="little") << 2).view(np.int8) - 4

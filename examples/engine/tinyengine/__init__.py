"""A tiny engine whose kernel walks a weight one column of blocks at a time."""

from pathlib import Path

import numpy as np

CONTRACT = Path(__file__).with_name("contract.json")
BLOCK_ELEMENTS = 32
BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34}


def prepack(data, format, shape):
    """A file's ROW_MAJOR bytes to the INPUT_BLOCK_MAJOR ones that `matmul` reads."""
    return _blocks(data, format, shape).reshape(shape[0], -1, BLOCK_BYTES[format]).swapaxes(0, 1).tobytes()


def matmul(data, format, shape, x):
    """x · Wᵀ."""
    columns = _blocks(data, format, shape).reshape(-1, shape[0], BLOCK_BYTES[format])
    y = np.zeros((len(x), shape[0]), np.float32)
    for b, column in enumerate(columns):
        y += x[:, b * BLOCK_ELEMENTS : (b + 1) * BLOCK_ELEMENTS] @ _decode(column, format).T
    return y


def _blocks(data, format, shape):
    (out, in_), flat = shape, np.frombuffer(data, np.uint8)
    if in_ % BLOCK_ELEMENTS or flat.size != out * in_ // BLOCK_ELEMENTS * BLOCK_BYTES[format]:
        raise ValueError(f"{flat.size} bytes are not a {format} weight of shape {shape}")
    return flat.reshape(-1, BLOCK_BYTES[format])


def _decode(blocks, format):
    scales, codes = blocks[:, :2].copy().view("<f2").astype(np.float32), blocks[:, 2:]
    if format == "Q4_0":
        return scales * (np.hstack([codes & 15, codes >> 4]).view(np.int8) - 8)
    return scales * codes.view(np.int8)

"""A small honest engine. Each faulty subject is this engine with one step done wrong."""

from collections.abc import Callable

import gguf
import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..subjects.base import Weight

ROW_MAJOR, INPUT_BLOCK_MAJOR = "ROW_MAJOR", "INPUT_BLOCK_MAJOR"

FLOATS = ("F32", "F16", "BF16")
GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
QUANTIZED = (
    *("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("TQ1_0", "TQ2_0", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", *GRIDS),
)
FORMATS = (*FLOATS, *QUANTIZED)

# Formats that `gguf` cannot decode: an fp16 scale, then 16 bytes of codes, lowest bits first. By name, the bits of a
# code and the value of each.
_BY_HAND = {"Q1_0": (1, (-1, 1)), "Q2_0": (2, (-1, 0, 1, 2))}
_PIECE_ELEMENTS = 1 << 16

# Blocks `[n, bytes]` of a format, to values `[n, elements]`.
Decode = Callable[[str, Bytes], Array]
# A weight, to the matrix `[out, in]` that a subject takes it for.
Read = Callable[[Weight], Array]


def sizes(format: str) -> tuple[int, int]:
    """The elements and the bytes of a block."""
    if format in _BY_HAND:
        return 128 // _BY_HAND[format][0], 18
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def grid(weight: Weight) -> tuple[int, int]:
    return weight.shape[0], weight.shape[1] // sizes(weight.format)[0]


def decode(format: str, blocks: Bytes) -> Array:
    blocks, elements = np.ascontiguousarray(blocks), sizes(format)[0]
    if format in _BY_HAND:
        width, meanings = _BY_HAND[format]
        codes = blocks[:, 2:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
        values: Array = (
            blocks[:, :2].copy().view(np.float16) * np.array(meanings, np.float32)[codes.reshape(-1, elements)]
        )
        return values
    step, kind = _PIECE_ELEMENTS // elements, gguf.GGMLQuantizationType[format]
    pieces = [gguf.dequantize(blocks[at : at + step].reshape(1, -1), kind) for at in range(0, len(blocks), step)]
    return np.concatenate(pieces, axis=1).reshape(-1, elements)


def transposed(data: Bytes, rows: int, columns: int) -> Bytes:
    """Flat bytes that hold a grid of blocks row by row, to the same blocks column by column."""
    blocks = np.ascontiguousarray(data).reshape(-1).view(f"V{data.size // (rows * columns)}")
    return blocks.reshape(rows, columns).T.copy().reshape(-1).view(np.uint8)


def canonical(weight: Weight) -> Bytes:
    return weight.data if weight.layout == ROW_MAJOR else transposed(weight.data, *grid(weight)[::-1])


def matrix(weight: Weight, data: Bytes, decode: Decode = decode) -> Array:
    """The values of `data`, taken as the weight's blocks in canonical order."""
    return decode(weight.format, data.reshape(-1, sizes(weight.format)[1])).reshape(weight.shape)


def read(weight: Weight) -> Array:
    return matrix(weight, canonical(weight))


def through(narrow: type[np.generic], values: Array) -> Array:
    return values.astype(narrow).astype(np.float32)


def multiply(values: Array, x: Array) -> Array:
    y: Array = x @ values.T
    return y


def matmul(weight: Weight, x: Array) -> Array:
    return multiply(read(weight), x)


def convert(weight: Weight) -> Bytes:
    """To INPUT_BLOCK_MAJOR."""
    return transposed(canonical(weight), *grid(weight))


def guard(weight: Weight) -> Weight:
    elements, size = sizes(weight.format)
    if weight.shape[1] % elements or weight.data.size != weight.shape[0] * (weight.shape[1] // elements) * size:
        raise ValueError(f"{weight.data.size} bytes are not a {weight.format} weight of shape {weight.shape}")
    return weight


def padded(data: Bytes, size: int) -> Bytes:
    """What a reader that trusts `size` finds, if zeros follow the buffer."""
    return np.concatenate([data[:size], np.zeros(max(0, size - data.size), np.uint8)])

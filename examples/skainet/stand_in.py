"""What SKaiNET's entry points are documented to do, in NumPy. It stands in for the engine, and is none of its code."""

import gguf
import numpy as np


def _bytes_per_block(weight):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight.format]][1]


def to_kernel_order(weight):
    """Block `b` of row `o` moves to index `b * out + o`."""
    blocks = weight.data.reshape(weight.shape[0], -1, _bytes_per_block(weight))
    return blocks.swapaxes(0, 1).tobytes()


def matmul(weight, x):
    out = weight.shape[0]
    blocks = weight.data.reshape(-1, out, _bytes_per_block(weight))
    rows = blocks.swapaxes(0, 1).reshape(out, -1)
    return x @ gguf.dequantize(rows, gguf.GGMLQuantizationType[weight.format]).T


def decode_bitnet(weight):
    index = np.arange(weight.shape[0] * weight.shape[1])
    codes = (weight.tensors["codes"][index // 4] >> (2 * (index % 4))) & 3
    return (codes - 1).astype(np.float32).reshape(weight.shape) * weight.tensors["scale"]


def matmul_bitnet(weight, x):
    return x @ decode_bitnet(weight).T

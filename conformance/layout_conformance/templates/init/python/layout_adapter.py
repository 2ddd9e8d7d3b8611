"""Stand-ins for your converter and kernel. Replace their bodies with calls to your own code.

`weight` has a `format` and a `layout` (strings), a `shape` (out, in) and `data` (a flat uint8 array).
"""

from typing import Any

import gguf
import numpy as np


def pack(weight: Any) -> Any:
    """ROW_MAJOR to INPUT_BLOCK_MAJOR: block (o, b) moves to index b * out + o."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight.format]]
    return weight.data.reshape(weight.shape[0], -1, block_bytes).swapaxes(0, 1).tobytes()


def matmul(weight: Any, x: Any) -> Any:
    """[batch, out] from x [batch, in] and a weight in INPUT_BLOCK_MAJOR."""
    kind, out = gguf.GGMLQuantizationType[weight.format], weight.shape[0]
    rows = weight.data.reshape(-1, out, gguf.GGML_QUANT_SIZES[kind][1]).swapaxes(0, 1).reshape(out, -1)
    return x @ gguf.dequantize(np.ascontiguousarray(rows), kind).T

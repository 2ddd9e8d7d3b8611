"""GemLite's packer and its Triton kernels for fp16 activations as a subject. On a GPU, import from `gemlite`."""

import torch
from without_gpu import DType, GemLiteLinear


def unpacked(words, bits):
    """The codes in each row of int32 words, from the lowest bits up."""
    codes = words[..., None] >> torch.arange(0, 32, bits) & (2**bits - 1)
    return codes.flatten(1)


def pack(weight):
    tensors = weight.torch()
    rows, columns = weight.shape
    bits = weight.params["bits"]
    codes = unpacked(tensors["qweight"].T, bits).to(torch.uint8).contiguous()
    scales = tensors["scales"].T
    layer = GemLiteLinear(bits, weight.params["group"], columns, rows, DType.FP16, DType.FP16)
    if weight.format.endswith("_SYM"):
        return layer.pack(codes, scales, 2 ** (bits - 1))
    layer.pack(codes, scales, unpacked(tensors["qzeros"], bits)[:, :rows].T.half())
    # It reads past its own copy of the zero points too. With zeros there, every run gives the same result.
    layer.zeros.data = torch.nn.functional.pad(layer.zeros, (0, 0, 0, 8))[: len(layer.zeros)]
    return layer


def matmul(layer, x):
    return layer(torch.tensor(x).half())

"""diffusers' GGUF decoder and linear layer as subjects."""

import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter, dequantize_gguf_tensor


def parameter(weight):
    rows = weight.torch()["data"].reshape(weight.shape[0], -1)
    return GGUFParameter(rows, quant_type=gguf.GGMLQuantizationType[weight.format])


def decode(weight):
    return dequantize_gguf_tensor(parameter(weight))


def linear(weight, x, dtype):
    dtype = getattr(torch, dtype)
    layer = GGUFLinear(weight.shape[1], weight.shape[0], compute_dtype=dtype, device="meta")
    layer.weight = parameter(weight)
    return layer(torch.tensor(x, dtype=dtype))

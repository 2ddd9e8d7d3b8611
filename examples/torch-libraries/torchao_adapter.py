"""torchao's MX formats and its swizzle of scales as subjects."""

import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

ELEMENTS = {"FP4": torch.float4_e2m1fn_x2, "FP8": torch.float8_e4m3fn}


def scales_name(weight):
    return "scales" if "scales" in weight.tensors else "weight_scale"


def decode(weight):
    rows, columns = weight.shape
    element = ELEMENTS[weight.format[-3:]]
    tensors = weight.torch()
    codes = tensors["blocks" if weight.format == "HF_MXFP4" else "weight"].view(torch.uint8).reshape(rows, -1)
    scales = tensors["scales"]
    if weight.layout == "SWIZZLED_128X4":
        scales = from_blocked(scales, rows, columns // 32)
    return to_dtype(
        codes.view(element) if element == torch.float8_e4m3fn else codes, scales, element, 32, torch.float32
    )


def quantize(values, format):
    scales, codes = (each.view(torch.uint8).numpy() for each in to_mx(torch.tensor(values), ELEMENTS[format[-3:]], 32))
    if format == "HF_MXFP4":
        return {"blocks": codes.reshape(len(values), -1, 16), "scales": scales}
    return {"weight": codes.view(np.uint32), "scales": scales}


def swizzle(weight):
    name = scales_name(weight)
    return {**weight.tensors, name: to_blocked(weight.torch()[name])}

"""torchao's linear layers with MXFP8, MXFP4 and NVFP4 activations, and its quantizers for them, as subjects."""

import torch
from torch.nn.functional import linear
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import (
    hp_data_dims_to_swizzled_scale_dims_mx,
    hp_data_dims_to_swizzled_scale_dims_nvfp4,
)
from torchao.quantization.quantize_.common import KernelPreference

ELEMENTS = {"CT_MXFP8": torch.float8_e4m3fn, "CT_MXFP4": torch.float4_e2m1fn_x2}
CODES = {"CT_MXFP8": "weight", "CT_MXFP4": "weight_packed"}


def mx_tensor(packed, rounding=None):
    """A weight, or packed activations."""
    tensors = packed.torch()
    scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    is_swizzled = packed.layout == "SWIZZLED_128X4"
    if is_swizzled:
        scales = scales.view(hp_data_dims_to_swizzled_scale_dims_mx(*packed.shape))
    codes = tensors[CODES[packed.format]]
    element = ELEMENTS[packed.format]
    return MXTensor(codes, scales, element, 32, torch.float32, KernelPreference.EMULATED, rounding, is_swizzled)


def mx_linear(weight, x, rule):
    rounding = QuantizeTensorToMXKwargs(ELEMENTS[weight.format], scaling_mode=ScaleCalculationMode[rule])
    return linear(torch.tensor(x), mx_tensor(weight, rounding))


def mx_gemm(weight, x):
    return torch.mm(mx_tensor(x), mx_tensor(weight).t())


def mx_quantize(values, format, rule):
    mode = ScaleCalculationMode[rule]
    made = MXTensor.to_mx(torch.tensor(values), ELEMENTS[format], scaling_mode=mode, is_swizzled_scales=True)
    return {CODES[format]: made.qdata, "weight_scale": made.scale.view(torch.uint8).flatten()}


def nvfp4_tensor(packed):
    tensors = packed.torch()
    scales = tensors["weight_scale"]
    is_swizzled = packed.layout == "SWIZZLED_128X4"
    if is_swizzled:
        scales = scales.view(hp_data_dims_to_swizzled_scale_dims_nvfp4(*packed.shape))
    outer = tensors["weight_scale_2"]
    return NVFP4Tensor(tensors["weight"], scales, 16, torch.float32, outer, is_swizzled_scales=is_swizzled)


def nvfp4_linear(weight, x, dynamic=False, input_scale=None):
    """The CPU has no product of two NVFP4 tensors, so torchao rounds `x` and decodes both."""
    x = torch.tensor(x)
    outer = None if input_scale is None else torch.tensor(input_scale)
    if dynamic:
        outer = per_tensor_amax_to_scale(x.abs().max())
    return linear(NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(), nvfp4_tensor(weight))


def nvfp4_gemm(weight, x):
    return linear(nvfp4_tensor(x).dequantize(), nvfp4_tensor(weight))


def nvfp4_quantize(values, _format):
    values = torch.tensor(values)
    outer = per_tensor_amax_to_scale(values.abs().max())
    made = NVFP4Tensor.to_nvfp4(values, per_tensor_scale=outer, is_swizzled_scales=True)
    return {"weight": made.qdata, "weight_scale": made.scale.flatten(), "weight_scale_2": outer}

"""vLLM's Triton kernels for block FP8 and for `scaled_mm` as subjects."""

import torch
from interpreted import load

fp8_utils = load("quantization.utils.fp8_utils")
triton_scaled_mm = load("quantization.compressed_tensors.triton_scaled_mm").triton_scaled_mm


def quantize(values, format, column_major=False):
    codes, scales = fp8_utils.per_token_group_quant_fp8(
        torch.tensor(values), 128, column_major_scales=column_major, use_ue8m0="E8M0" in format
    )
    return {"weight": codes, "weight_scale": scales.T if column_major else scales}


def block_product(weight, codes, scales, dtype):
    weights = weight.torch()
    return fp8_utils.w8a8_triton_block_scaled_mm(
        codes, weights["weight"], scales, weights["weight_scale_inv"], [128, 128], dtype
    )


def block_gemm(weight, x):
    tokens = x.torch()
    scales = tokens["weight_scale"].T if x.layout == "SCALES_TRANSPOSED" else tokens["weight_scale"]
    return block_product(weight, tokens["weight"], scales, torch.float32)


def block_linear(weight, x, ue8m0):
    """Both kernels, as a layer of a bf16 model calls them."""
    codes, scales = fp8_utils.per_token_group_quant_fp8(torch.tensor(x).bfloat16(), 128, use_ue8m0=ue8m0)
    return block_product(weight, codes, scales, torch.bfloat16)


def scaled_mm(weight, x, bias, input_scale=None):
    weights = weight.torch()
    tokens = x.torch()
    x_scale = tokens["weight_scale"] if input_scale is None else torch.tensor(input_scale)
    return triton_scaled_mm(
        tokens["weight"], weights["weight"].T, x_scale, weights["weight_scale"], torch.float32, torch.tensor(bias)
    )

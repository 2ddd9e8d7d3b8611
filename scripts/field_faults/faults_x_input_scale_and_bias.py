"""Faults of kernels with a calibrated `input_scale` or a `bias`."""

import numpy as np
from listing import listed
from parts import decoded, product
from x_parts import E4M3, GITHUB, byte_codes, declared, fp8, fp8_groups, nvfp4_groups, routed_rows

FAULTS = []
kernel = listed(FAULTS, "matmul")
experts = listed(FAULTS, "experts")

BIAS, INPUT_SCALE = "bias = true", "input_scale = true"
BOTH = f"{BIAS}\n{INPUT_SCALE}"


@kernel(
    "NVFP4's input scale is taken in the other convention, as its reciprocal",
    "Q8_0",
    "input-scale",
    keys=declared("MODELOPT_NVFP4", more=INPUT_SCALE),
    report=GITHUB + "modular/modular/issues/6600",
)
def reciprocal_input_scale(faulty, weight, x, input_scale):
    scale = 1 / input_scale if faulty else input_scale
    codes, scales = nvfp4_groups(x, scale)
    return product(codes * scales * scale, decoded(weight))


@experts(
    "x is quantized under its calibrated global scale, which is not folded into alpha",
    "Q8_0",
    "input-scale",
    keys=declared("MODELOPT_NVFP4", more=INPUT_SCALE),
    report=GITHUB + "flashinfer-ai/flashinfer/pull/5173",
)
def alpha_without_input_scale(faulty, weights, x, ids, input_scale):
    codes, scales = nvfp4_groups(x, input_scale)
    return routed_rows(weights, ids, codes * scales * (1 if faulty else input_scale))


@kernel(
    "the calibrated global scale is not handed on, and one from the peak of x is used",
    "Q8_0",
    "input-scale",
    keys=declared("MODELOPT_NVFP4", more=INPUT_SCALE),
    report=GITHUB + "intel/auto-round/pull/2374",
)
def calibration_unused(faulty, weight, x, input_scale):
    scale = np.abs(x).max() / (6 * 448) if faulty else input_scale
    codes, scales = nvfp4_groups(x, scale)
    return product(codes * scales * scale, decoded(weight))


@kernel(
    "an FP8 product also gets NVFP4's alpha, the calibrated peak over 6 times 448",
    "Q8_0",
    "input-scale",
    keys=declared("FP8_TENSOR_F32", more=INPUT_SCALE),
    report=GITHUB + "NVIDIA/TransformerEngine/pull/2971",
)
def alpha_of_another_recipe(faulty, weight, x, input_scale):
    return product(fp8(x / input_scale) * input_scale, decoded(weight)) * (input_scale / 6 if faulty else 1)


@kernel(
    "activations beyond the calibrated range are cast to FP8 without a clamp",
    "Q8_0",
    "not-finite overflow",
    keys=declared("FP8_TENSOR_F32", more=INPUT_SCALE),
    report=GITHUB + "vllm-project/vllm/pull/4570",
)
def static_scale_without_clamp(faulty, weight, x, input_scale):
    codes = (x / input_scale).astype(E4M3).astype(np.float32) if faulty else fp8(x / input_scale)
    return product(codes * input_scale, decoded(weight))


@experts(
    "an expert's bias is added before the sum is dequantized",
    "Q8_0",
    "wrong-bias",
    keys=declared("FP8_TENSOR_F32", more=BOTH),
    report=GITHUB + "vllm-project/vllm/pull/31676",
)
def bias_before_scales(faulty, weights, x, ids, input_scale, bias):
    sums = routed_rows(weights, ids, fp8(x / input_scale))
    return (sums + bias[ids]) * input_scale if faulty else sums * input_scale + bias[ids]


@kernel(
    "one token with a multiple of 16 columns takes a skinny kernel, which has no bias",
    "Q8_0",
    "wrong-bias",
    keys=declared("FP8_TENSOR_F32", more=BOTH),
    report=GITHUB + "vllm-project/vllm/pull/24895",
)
def skinny_kernel_without_bias(faulty, weight, x, input_scale, bias):
    result = product(fp8(x / input_scale) * input_scale, decoded(weight))
    return result if faulty and len(x) == 1 and x.shape[1] % 16 == 0 else result + bias


@kernel(
    "the path for packed x returns before it adds the bias",
    "Q8_0",
    "wrong-bias",
    keys=declared("FP8_CHANNEL_F32", "CHECKPOINT", more=BIAS),
    report=GITHUB + "HYGON-AI/sglang-das/pull/120",
)
def returns_before_bias(faulty, weight, x, bias):
    result = product(byte_codes(x) * x.tensors["weight_scale"].reshape(-1, 1, 1), decoded(weight))
    return result if faulty else result + bias


@kernel(
    "a bias in the units of the int32 sum is added after the sum is dequantized",
    "INT8_TENSOR_F32",
    "wrong-bias",
    keys=declared("INT8_TENSOR_F32", layout="CHECKPOINT", more=BOTH),
    report=GITHUB + "ROCm/AMDMIGraphX/pull/4969",
)
def bias_not_dequantized(faulty, weight, x, input_scale, bias):
    unit = input_scale * weight.tensors["weight_scale"].item()
    sums = product(np.clip(np.rint(x / input_scale), -128, 127), weight.tensors["weight"])
    return (sums.astype(np.float64) * unit + (np.rint(bias / unit) if faulty and unit else bias)).astype(np.float32)


@kernel(
    "the bias is loaded four at a time from the flat result's column, and does not wrap at the end of a row",
    "Q8_0",
    "wrong-bias",
    keys=declared("FP8_G128_F32", more=BIAS),
    report=GITHUB + "NVIDIA/TransformerEngine/pull/2669",
)
def bias_vectors_cross_rows(faulty, weight, x, bias):
    codes, scales = fp8_groups(x, 128)
    result = product(codes * scales, decoded(weight))
    flat = np.arange(result.size).reshape(result.shape)
    columns = (flat - flat % 4) % len(bias) + flat % 4 if faulty else flat % len(bias)
    return result + np.pad(bias, (0, 3))[columns]

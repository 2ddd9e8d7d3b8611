"""Faults of quantizers of activations, some of which write a kernel's layout."""

import numpy as np
from listing import listed
from parts import half_bytes
from x_parts import (
    E4M3,
    GITHUB,
    divided,
    e8m0_bytes,
    fp4,
    fp4_bytes,
    fp8,
    fp8_groups,
    nvfp4_groups,
    packed_places,
    peaks,
    power_above,
    runs_of,
    swizzled_places,
    up,
)

FAULTS = []
quantizer = listed(FAULTS, "quantize")


def mxfp8_groups(values):
    runs = runs_of(values, 32)
    scales = power_above(peaks(runs) / 448)
    return fp8(runs / scales), scales


def fp8_tensors(codes, scales):
    return {"weight": codes.reshape(len(codes), -1).astype(E4M3), "weight_scale": scales}


@quantizer(
    "the peak of a group of 512 is reduced only within each half, and one half's scale is stored",
    "FP8_G512_F32",
    "quantizer-scale",
    keys='layout = "SCALES_TRANSPOSED"',
    report=GITHUB + "vllm-project/vllm-xpu-kernels/pull/521",
)
def group_wider_than_lanes(faulty, values, format):
    codes, scales = fp8_groups(values, 256 if faulty else 512)
    return fp8_tensors(codes, scales[:, :: 2 if faulty else 1, 0].T.copy())


@quantizer(
    "the least E8M0 scale is flushed to zero before a block of zeros is divided by it",
    "CT_MXFP8",
    "nan-from-zeros",
    keys="",
    report=GITHUB + "vllm-project/vllm/pull/58089",
)
def divisor_flushed(faulty, values, format):
    codes, scales = mxfp8_groups(values)
    with np.errstate(all="ignore"):
        if faulty:
            codes = fp8(runs_of(values, 32) / np.where(scales < 2.0**-126, 0, scales))
        return fp8_tensors(codes, e8m0_bytes(scales))


@quantizer(
    "the exponent of the peak over 448 is rounded to the nearest, so half of the peaks saturate",
    "CT_MXFP8",
    "quantizer-scale clipping",
    keys="",
    report=GITHUB + "Pushkinist/rMLX/issues/463",
)
def nearest_exponent(faulty, values, format):
    runs = runs_of(values, 32)
    scales = power_above(peaks(runs) / (448 * 2**0.5 if faulty else 448))
    return fp8_tensors(fp8(runs / scales), e8m0_bytes(scales))


@quantizer(
    "swizzled scales are asked for, and written in DeepGEMM's packed columns",
    "CT_MXFP8",
    "wrong-layout scale-order",
    keys='layout = "SWIZZLED_128X4"',
    report=GITHUB + "flashinfer-ai/flashinfer/issues/4950",
)
def layout_argument_ignored(faulty, values, format):
    codes, scales = mxfp8_groups(values)
    rows, groups, _ = scales.shape
    stored = np.zeros(up(rows, 128) * up(groups, 4), np.uint8)
    stored[packed_places(rows, groups, up(rows, 4)) if faulty else swizzled_places(rows, groups)] = e8m0_bytes(scales)
    return fp8_tensors(codes, stored)


@quantizer(
    "packed scales are written with the number of tokens for a stride, without its padding",
    "CT_MXFP8",
    "ragged-edge scale-order",
    keys='layout = "DEEPGEMM_PACKED"',
    report=GITHUB + "ROCm/rocm-libraries/pull/12232",
)
def stride_without_padding(faulty, values, format):
    codes, scales = mxfp8_groups(values)
    rows, groups, _ = scales.shape
    stored = np.zeros(up(rows, 4) * up(groups, 4), np.uint8)
    stored[packed_places(rows, groups, rows if faulty else up(rows, 4))] = e8m0_bytes(scales)
    return fp8_tensors(codes, stored.view("<i4").reshape(-1, up(rows, 4)))


@quantizer(
    "NVFP4 codes are made with a block's scale before it is rounded to FP8",
    "MODELOPT_NVFP4",
    "quantizer-scale",
    keys="",
    report=GITHUB + "pytorch/FBGEMM/pull/4884",
)
def codes_from_unrounded_scale(faulty, values, format):
    global_scale = np.float32(np.abs(values).max() / (6 * 448) or 1)
    codes, scales = nvfp4_groups(values, global_scale)
    if faulty:
        runs = runs_of(values, 16)
        codes = fp4(divided(runs, peaks(runs) / 6))
    return {
        "weight": fp4_bytes(codes),
        "weight_scale": scales[..., 0].astype(E4M3),
        "weight_scale_2": np.array(global_scale),
    }


@quantizer(
    "the scaled cast of a token to int8 truncates",
    "INT8_CHANNEL_F32",
    "quantizer-rounding",
    keys="",
    report=GITHUB + "ROCm/aiter/pull/4637",
)
def truncating_cast(faulty, values, format):
    scales = np.abs(values).max(axis=1, keepdims=True) / 127
    codes = (np.trunc if faulty else np.rint)(divided(values, scales))
    return {"weight": codes.astype(np.int8), "weight_scale": scales}


@quantizer(
    "Q8_1's codes have an unsigned type, to which negative ones saturate",
    "Q8_1",
    "clipping",
    keys="",
    report=GITHUB + "huggingface/candle/pull/776",
)
def unsigned_codes(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    codes = np.clip(np.rint(divided(blocks, scales)), 0 if faulty else -127, 127)
    sums = codes.sum(axis=1, keepdims=True) * scales
    return np.hstack([half_bytes(scales), half_bytes(sums), codes.astype(np.int8).view(np.uint8)]).tobytes()

"""Faults of quantizers."""

import gguf
import numpy as np
from listing import listed
from parts import half_bytes, packed_plane, signed_peak
from tensor_parts import CHECKPOINT, awq_words, floats
from x_parts import E4M3, GITHUB, divided, fp4, fp4_bytes, fp8, peaks, runs_of

FAULTS = []
quantizer = listed(FAULTS, "quantize")


@quantizer(
    "a group's range need not include zero, though its zero point is clamped to a code",
    "AWQ_B4_G32_F32",
    "quantizer-scale",
    keys=CHECKPOINT,
    report=GITHUB + "keras-team/keras/pull/23636",
)
def range_without_zero(faulty, values, format):
    runs = runs_of(values, 32)
    low, high = runs.min(axis=2, keepdims=True), runs.max(axis=2, keepdims=True)
    if not faulty:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    scales = (high - low) / 15
    zeros = np.rint(divided(-low, scales)).clip(0, 15)
    codes = (np.rint(divided(runs, scales)) + zeros).clip(0, 15)
    return {
        "qweight": awq_words(codes.reshape(values.shape)),
        "qzeros": awq_words(zeros[..., 0]),
        "scales": scales[..., 0].T.copy(),
    }


@quantizer(
    "a zero block's scale is set to 1 before the global scale divides it, and the cast to FP8 has no clamp",
    "MODELOPT_NVFP4",
    "nan-from-zeros",
    keys=CHECKPOINT,
    report=GITHUB + "NVIDIA/Model-Optimizer/pull/1397",
)
def stand_in_scale_overflows(faulty, values, format):
    runs = runs_of(values, 16)
    outer = np.float32(np.abs(values).max() / (6 * 448) or 1)
    wanted = np.where(peaks(runs) == 0, 1, peaks(runs) / 6).astype(np.float64) / outer
    scales = np.clip(wanted, 2.0**-9, 1e6 if faulty else 448).astype(E4M3)
    codes = fp4(np.nan_to_num(divided(runs, floats(scales) * outer)))
    return {"weight": fp4_bytes(codes), "weight_scale": scales[..., 0], "weight_scale_2": np.array(outer)}


@quantizer(
    "the second round of the reduction keeps only the peak of the first 8,192 values",
    "FP8_TENSOR_F32",
    "quantizer-scale",
    keys=CHECKPOINT,
    report=GITHUB + "AMD-AGI/Primus-Turbo/pull/306",
)
def peak_of_the_first_tile(faulty, values, format):
    scale = np.abs(values.ravel()[: 8192 if faulty else None]).max(keepdims=True) / 448
    return {"weight": fp8(divided(values, scale)).astype(E4M3), "weight_scale": scale}


@quantizer("the sums of 16 codes are taken over unsigned bytes", "Q8_K", "block-sums")
def unsigned_sums(faulty, values, format):
    runs = values.reshape(-1, 256)
    scales = signed_peak(runs) / -127
    codes = np.rint(divided(runs, scales)).astype(np.int8).view(np.uint8)
    sums = codes.view(np.uint8 if faulty else np.int8).reshape(-1, 16, 16).sum(axis=2).astype("<i2")
    return np.hstack([scales.view(np.uint8), codes, sums.view(np.uint8)]).tobytes()


@quantizer("codes are clamped to -7 and 7, though the peak is mapped to -8", "Q4_0", "clipping")
def symmetric_clamp(faulty, values, format):
    runs = values.reshape(-1, 32)
    scales = signed_peak(runs) / -8
    codes = np.rint(divided(runs, scales)).clip(-7 if faulty else -8, 7) + 8
    return np.hstack([half_bytes(scales), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("the word of fifth bits is written after the nibbles, not before them", "Q5_1", "field-offset")
def fifth_bits_last(faulty, values, format):
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q5_1).reshape(-1, 24)
    return (blocks[:, np.r_[0:4, 8:24, 4:8]] if faulty else blocks).tobytes()

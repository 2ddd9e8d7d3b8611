"""Faults of quantizers in the scales that they choose and store."""

import gguf
import numpy as np
from listing import listed
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    half,
    half_bytes,
    nearest_entries,
    packed_plane,
    reciprocal,
    signed_peak,
    spread,
)

FAULTS = []
quantizer = listed(FAULTS, "quantize")


def as_stored(column):
    return column.astype(np.float16).astype(np.float32)


UE4M3_VALUES = np.array(
    [(byte & 7) / 512 if byte < 8 else (8 + (byte & 7)) * 2.0 ** (byte // 8 - 10) for byte in range(127)], np.float32
)


@quantizer(
    "the least-squares scale of a zero block is 0/0",
    "IQ4_NL",
    "nan-from-zeros not-finite quantizer-scale wrong-scale",
    report="ggml-org/llama.cpp/pull/20460",
)
def unguarded_fit(faulty, values, format):
    blocks = values.reshape(-1, 32).astype(np.float64)
    codes = np.searchsorted((IQ4_VALUES[1:] + IQ4_VALUES[:-1]) / 2, blocks * reciprocal(signed_peak(blocks) / -127))
    levels, importance = IQ4_VALUES[codes], blocks**2
    cross = (importance * levels * blocks).sum(axis=1, keepdims=True)
    square = (importance * levels**2).sum(axis=1, keepdims=True)
    scale = cross / square if faulty else cross * reciprocal(square)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the rounded mantissa is masked to ten bits, so a value just below a power of two is halved",
    "F16",
    "overflow",
    report="https://github.com/paiml/aprender/pull/2237",
)
def masked_carry(faulty, values, format):
    stored = values.astype("<f2").view("<u2")
    if faulty:
        bits = values.view(np.int32)
        exponent = (bits >> 23 & 255) - 112
        joined = bits >> 16 & 0x8000 | exponent << 10 | (bits & 0x7FFFFF) + 0x1000 >> 13 & 1023
        stored = np.where(exponent > 0, joined, stored).astype("<u2")
    return stored.tobytes()


@quantizer(
    "the exponent's offset of 2 is taken off twice",
    "MXFP4",
    "quantizer-scale constant-factor wrong-scale",
    report="vllm-project/vllm/pull/35979",
)
def offset_twice(faulty, values, format):
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4).reshape(-1, 17)
    if faulty:
        blocks[:, 0] = np.maximum(blocks[:, 0], 2) - 2
    return blocks.tobytes()


@quantizer("the scale is the greatest value, not the greatest magnitude", "TQ2_0", "quantizer-scale clipping")
def peak_without_abs(faulty, values, format):
    blocks = values.reshape(-1, 256)
    scale = (blocks if faulty else np.abs(blocks)).max(axis=1, keepdims=True, initial=0)
    codes = np.clip(np.rint(blocks * reciprocal(scale)), -1, 1) + 1
    return np.hstack([packed_plane(codes, 2, 32), half_bytes(scale)]).tobytes()


@quantizer(
    "the largest sub-scale is mapped to 16, and wraps to 0 in its nibble",
    "Q2_K",
    "quantizer-scale sub-scales wrong-scale overflow clipping",
    report="onnxruntime/onnxruntime-qnn/pull/307",
)
def wrapped_sub_scale(faulty, values, format):
    runs = values.reshape(-1, 16, 16)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 3
    scale = steps.max(axis=1, keepdims=True) / (16 if faulty else 15)
    least = depths.max(axis=1, keepdims=True) / 15
    subs, mins = np.rint(steps * reciprocal(scale)), np.rint(depths * reciprocal(least))
    scale, least = (column.astype(np.float16).astype(np.float32) for column in (scale, least))
    lifted = runs.reshape(-1, 256) + spread(least * mins, 16)
    codes = np.clip(np.rint(lifted * spread(reciprocal(scale * subs), 16)), 0, 3)
    fields = [packed_plane(np.hstack([subs, mins]), 4, 16), packed_plane(codes, 2, 32)]
    return np.hstack([*fields, half_bytes(scale), half_bytes(least)]).tobytes()


@quantizer(
    "every block of a row gets the row's scale",
    "Q4_0",
    "quantizer-scale undeclared-rounding",
    report="JustVugg/colibri/issues/225",
)
def one_scale_a_row(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peaks = np.repeat(signed_peak(values), values.shape[1] // 32, axis=0) if faulty else signed_peak(blocks)
    scale = peaks / -8
    codes = np.clip(np.rint(blocks * reciprocal(scale)) + 8, 0, 15)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the min is stored negated, as the K formats store theirs",
    "Q5_1",
    "quantizer-scale wrong-offset scale-sign",
)
def negated_min(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 31
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 31).astype(np.int32)
    header = [half_bytes(scale), half_bytes(-least if faulty else least)]
    return np.hstack([*header, packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the scale is kept from zero by fp16's epsilon, not by its least number",
    "Q8_0",
    "quantizer-scale wrong-scale subnormal-scale undeclared-rounding",
    report="pytorch/ao/pull/4534",
)
def epsilon_floor(faulty, values, format):
    blocks, limits = values.reshape(-1, 32), np.finfo(np.float16)
    floor = np.float32(limits.eps if faulty else limits.smallest_subnormal)
    scale = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, floor)
    return np.hstack([half_bytes(scale), np.rint(blocks / scale).astype(np.int8).view(np.uint8)]).tobytes()


@quantizer(
    "the top two bits of the last four sub-scales and sub-mins are never packed",
    "Q5_K",
    "quantizer-scale sub-scales wrong-scale wrong-offset",
)
def unpacked_top_bits(faulty, values, format):
    runs = values.reshape(-1, 8, 32)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 31
    scale, least = (part.max(axis=1, keepdims=True) / 63 for part in (steps, depths))
    subs, mins = np.rint(steps * reciprocal(scale)), np.rint(depths * reciprocal(least))
    steps, depths = as_stored(scale) * subs, as_stored(least) * mins
    lifted = runs.reshape(-1, 256) + spread(depths, 32)
    codes = np.clip(np.rint(lifted * spread(reciprocal(steps), 32)), 0, 31).astype(np.uint8)
    subs, mins = subs.astype(np.uint8), mins.astype(np.uint8)
    firsts = [part[:, :4] | (0 if faulty else part[:, 4:] >> 4 << 6) for part in (subs, mins)]
    pairs = [*firsts, subs[:, 4:] & 15 | mins[:, 4:] << 4]
    planes = [packed_plane(codes >> 4, 1, 32), packed_plane(codes, 4, 32)]
    return np.hstack([half_bytes(scale), half_bytes(least), *pairs, *planes]).tobytes()


@quantizer("the scale spans the greatest magnitude, not the range", "Q4_1", "quantizer-scale wrong-scale clipping")
def peak_for_range(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (np.abs(blocks) if faulty else blocks - least).max(axis=1, keepdims=True) / 15
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 15)
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the fp16 writer joins exponent and mantissa with an or, and loses the carry of rounding",
    "Q8_0",
    "quantizer-scale wrong-scale",
    report="https://github.com/Nehanth/swarmllm/issues/28",
)
def lost_carry(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / 127
    stored = scale.astype("<f2").view("<u2")
    if faulty:
        bits = scale.view(np.int32)
        exponent = (bits >> 23) - 112
        stored = np.where(exponent > 0, exponent << 10 | (bits & 0x7FFFFF) + 0x1000 >> 13, stored).astype("<u2")
    codes = np.rint(blocks * reciprocal(scale)).astype(np.int8)
    return np.hstack([stored.view(np.uint8), codes.view(np.uint8)]).tobytes()


@quantizer(
    "the exponent is taken from the peak over 6, rounded down, so most peaks saturate",
    "MXFP4",
    "quantizer-scale clipping",
    report="https://github.com/vllm-project/vllm/pull/43557",
)
def exponent_after_division(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    exponent = np.maximum((peak / (6 if faulty else 4)).view(np.int32) >> 23, 2)
    codes = nearest_entries(FP4_VALUES, np.ldexp(blocks, 128 - exponent))
    return np.hstack([exponent.astype(np.uint8), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "codes are made with the exact scale, and a power of two is stored",
    "MXFP4",
    "quantizer-scale wrong-scale",
    report="https://github.com/kekzl/imp/pull/250",
)
def unrounded_scale(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    exponent = np.maximum((peak / 4).view(np.int32) >> 23, 2)
    scaled = blocks * reciprocal(peak / 12) if faulty else np.ldexp(blocks, 128 - exponent)
    return np.hstack([exponent.astype(np.uint8), packed_plane(nearest_entries(FP4_VALUES, scaled), 4, 16)]).tobytes()


@quantizer("the least and greatest value are sought in the first half of a block", "Q5_1", "quantizer-scale clipping")
def half_searched(faulty, values, format):
    blocks = values.reshape(-1, 32)
    searched = blocks[:, : 16 if faulty else 32]
    least = searched.min(axis=1, keepdims=True)
    scale = (searched.max(axis=1, keepdims=True) - least) / 31
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 31).astype(np.uint8)
    planes = [packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]
    return np.hstack([half_bytes(scale), half_bytes(least), *planes]).tobytes()


@quantizer(
    "the search for a block's least value starts from zero",
    "Q4_1",
    "quantizer-scale",
    report="https://github.com/ggml-org/llama.cpp/issues/3846",
)
def min_from_zero(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True, initial=0 if faulty else np.inf)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 15
    codes = np.rint((blocks - least) * reciprocal(scale))
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "codes are made with the signed scale, and its magnitude is stored",
    "Q4_0",
    "scale-sign quantizer-scale wrong-scale",
)
def stored_magnitude(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 8, 15)
    return np.hstack([half_bytes(np.abs(scale) if faulty else scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "sub-scales are stored in two's complement, with no bias of 32",
    "IQ4_XS",
    "sub-scales quantizer-scale wrong-scale miswired-bits",
)
def unbiased_sub_scales(faulty, values, format):
    steps = (signed_peak(values.reshape(-1, 32)) / -127).reshape(-1, 8)
    stored = half_bytes(signed_peak(steps) / -31)
    scale = half(stored, 0)
    subs = np.clip(np.rint(steps * reciprocal(scale)), -32, 31)
    codes = nearest_entries(IQ4_VALUES, values.reshape(-1, 256) * spread(reciprocal(scale * subs), 32))
    subs = subs.astype(np.int32) + (0 if faulty else 32)
    return np.hstack(
        [stored, packed_plane(subs >> 4, 2, 1), packed_plane(subs, 4, 1), packed_plane(codes, 4, 16)]
    ).tobytes()


@quantizer(
    "the fp16 writer flushes subnormal scales and mins",
    "Q4_1",
    "subnormal-scale quantizer-scale wrong-scale wrong-offset",
    report="invergent-ai/surogate/issues/162",
)
def flushing_writer(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 15
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 15)
    header = np.hstack([scale, least])
    if faulty:
        header[np.abs(header) < 2**-14] = 0
    return np.hstack([half_bytes(header), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "subnormal fp8 scales are counted in units of the least normal one, so they come out as 0 or 1",
    "NVFP4",
    "subnormal-scale quantizer-scale wrong-scale clipping",
    report="https://github.com/PTO-ISA/SuperNPUBench/pull/49",
)
def coarse_subnormal_unit(faulty, values, format):
    runs = values.reshape(-1, 16)
    wanted = np.abs(runs).max(axis=1, keepdims=True) / 6
    stored = nearest_entries(UE4M3_VALUES, wanted)
    if faulty:
        stored = np.where(wanted < 2**-6, np.rint(wanted * 2**6).astype(int), stored)
    codes = nearest_entries(FP4_VALUES, 2 * runs * reciprocal(UE4M3_VALUES[stored]))
    return np.hstack([stored.astype(np.uint8).reshape(-1, 4), packed_plane(codes.reshape(-1, 64), 4, 8)]).tobytes()

"""Faults of kernels in their sums: overflow, rounding and the terms of offsets."""

import gguf
import numpy as np
from listing import listed
from parts import (
    blocks_of,
    decoded,
    dequantized,
    half,
    int8_blocks,
    plane,
    product,
    reciprocal,
    signed_peak,
    six_bit_pairs,
    spread,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel("the epilogue's lower clamp is FLT_MIN, not -FLT_MAX", "Q2_0", "not-linear")
def clamped_at_tiny(faulty, weight, x):
    blocks, limits = weight.data.reshape(-1, 18), np.finfo(np.float32)
    y = product(x, (half(blocks, 0) * (plane(blocks[:, 2:], 2, 1) - 1)).reshape(weight.shape))
    return np.clip(y, limits.tiny if faulty else -limits.max, limits.max)


@kernel(
    "the sum of a block of activations is kept in fp16",
    "Q4_1",
    "overflow activation-range not-finite wrong-offset undeclared-rounding",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.01, 10000]',
    report="ggml-org/llama.cpp/pull/21652",
)
def half_block_sums(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    sums = codes.sum(axis=2, keepdims=True) * scales
    if faulty:
        sums = sums.astype(np.float16)
    scaled = (half(blocks, 0) * plane(blocks[:, 4:], 4, 16)).reshape(weight.shape)
    return product(codes * scales, scaled) + product(sums, half(blocks, 2).reshape(len(scaled), -1))


@kernel(
    "a block's products of unsigned trits are folded in int16",
    "TQ2_0",
    "overflow not-linear",
    report="microsoft/BitNet/issues/629",
)
def folded_in_int16(faulty, weight, x):
    blocks, out = blocks_of(weight), weight.shape[0]
    trits = plane(blocks[:, :64], 2, 32).reshape(out, -1, 256).astype(np.float32)
    codes, scales = (part.swapaxes(0, 1) for part in int8_blocks(x, 256))
    dots = (codes @ trits.transpose(1, 2, 0)).astype(np.int32)
    if faulty:
        dots = dots.astype(np.int16)
    terms = (dots - codes.sum(axis=2, keepdims=True, dtype=np.float64)) * scales
    return (terms * half(blocks, 64).reshape(out, -1).T[:, None]).sum(axis=0).astype(np.float32)


@kernel(
    "a sub-block's 32 products are added across the lanes in int16",
    "Q4_K",
    "overflow",
    report="https://github.com/huggingface/candle/pull/1526",
)
def narrow_lane_sum(faulty, weight, x):
    blocks, rows = blocks_of(weight), weight.shape[0]
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    scales = (half(blocks, 0) * scales).reshape(rows, -1)
    mins = (half(blocks, 2) * mins).reshape(rows, -1)
    nibbles = plane(blocks[:, 16:], 4, 32).reshape(rows, -1, 32).astype(np.float32)
    codes, steps = int8_blocks(x, 256)
    codes, steps = codes.reshape(len(x), -1, 32), spread(steps[..., 0], 8).astype(np.float64)
    y = np.zeros((len(x), rows))
    for run in range(codes.shape[1]):
        dots = (codes[:, run] @ nibbles[:, run].T).astype(np.int32).astype(np.int16 if faulty else np.int32)
        totals = codes[:, run].sum(axis=1, keepdims=True, dtype=np.float64)
        y += steps[:, run, None] * (dots * scales[:, run].astype(np.float64) - totals * mins[:, run])
    return y.astype(np.float32)


@kernel(
    "the result is stored in fp16 before the activations' scale is applied",
    "Q6_K",
    "overflow not-finite activation-range",
    keys='layout = "ROW_MAJOR"\nprecision = { output = "f16" }',
    report="https://github.com/paiml/aprender/issues/3602",
)
def narrowed_before_scale(faulty, weight, x):
    codes, scales = int8_blocks(x, x.shape[1])
    sums = product(codes, decoded(weight))
    if faulty:
        sums = sums.astype(np.float16)
    return (sums * scales[:, 0]).astype(np.float16).astype(np.float32)


@kernel(
    "the weight's sign is moved to the activation in int8, where -128 has no opposite",
    "Q8_0",
    "overflow activation-values not-linear",
    keys='layout = "ROW_MAJOR"\nactivations = "approximate"',
)
def negated_least_code(faulty, weight, x):
    runs, blocks = x.reshape(-1, 32), blocks_of(weight)
    scales = signed_peak(runs) / -128
    codes = np.minimum(np.rint(runs * reciprocal(scales)), 127).astype(np.int8 if faulty else np.int16)
    values = blocks[:, 2:].view(np.int8).astype(np.float32)
    positive, negative = ((half(blocks, 0) * np.maximum(each, 0)).reshape(weight.shape) for each in (values, -values))
    terms = np.hstack([(each * scales).reshape(x.shape) for each in (codes, -codes)])
    return product(terms, np.hstack([positive, negative]))


@kernel("an f32 product runs on tensor cores in TF32", "F32", "undeclared-rounding ignored-bits")
def tensor_float(faulty, weight, x):
    def operand(values):
        return (values.view(np.uint32) & 0xFFFFE000).view(np.float32) if faulty else values

    return product(operand(x), operand(decoded(weight)))


@kernel(
    "split-K parts of a small batch are added up in fp16",
    "Q4_K",
    "undeclared-rounding overflow not-finite activation-range",
    report="1CatAI/1Cat-vLLM/pull/204",
)
def half_partial_sums(faulty, weight, x):
    matrix, length = decoded(weight), weight.shape[1]
    if len(x) > 48 or length < 1024:
        return product(x, matrix)
    step = -(-length // 1024) * 256
    y = np.zeros((len(x), weight.shape[0]), np.float16 if faulty else np.float32)
    for at in range(0, length, step):
        y += product(x[:, at : at + step], matrix[:, at : at + step]).astype(y.dtype)
    return y.astype(np.float32)


@kernel(
    "the batch path works out scale times code plus min in fp16",
    "Q4_1",
    "undeclared-rounding batch-rows overflow not-finite",
    report="https://github.com/warpfront/hipfire/pull/33",
)
def half_arithmetic(faulty, weight, x):
    blocks = blocks_of(weight)
    kind = np.float16 if faulty and len(x) > 1 else np.float32
    matrix = half(blocks, 0).astype(kind) * plane(blocks[:, 4:], 4, 16).astype(kind) + half(blocks, 2).astype(kind)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the zero point's sum lacks the activations' scale",
    "Q4_0",
    "wrong-offset not-linear",
    report="kekzl/imp/pull/722",
)
def unscaled_zero_point(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    sums = codes.sum(axis=2, keepdims=True) * (1 if faulty else scales)
    scaled = (half(blocks, 0) * plane(blocks[:, 2:], 4, 16)).reshape(weight.shape)
    return product(codes * scales, scaled) - 8 * product(sums, half(blocks, 0).reshape(len(scaled), -1))


@kernel(
    "the delta is always added, whatever its sign bit", "IQ1_S", "wrong-offset scale-sign ignored-bits miswired-bits"
)
def unsigned_delta(faulty, weight, x):
    gguf.quants.IQ1_S.init_grid()
    blocks = blocks_of(weight)
    words = blocks[:, 34:].copy().view("<u2").astype(np.int32)
    high = (words[..., None] >> np.array([0, 3, 6, 9]) & 7).reshape(-1, 32)
    values = gguf.quants.IQ1_S.grid.reshape(-1, 8)[blocks[:, 2:34] + 256 * high].reshape(-1, 256)
    deltas = np.where(words & (0 if faulty else 0x8000), -0.125, 0.125)
    scales = half(blocks, 0) * (1 + 2 * (words >> 12 & 7))
    return product(x, (spread(scales, 32) * (values + spread(deltas, 32))).reshape(weight.shape))


@kernel(
    "a sub-block's min meets one of its two sums of 16 activations",
    "Q5_K",
    "wrong-offset sub-scales miswired-bits",
)
def unpaired_sums(faulty, weight, x):
    blocks = blocks_of(weight)
    subs, mins = six_bit_pairs(blocks[:, 4:16])
    codes = plane(blocks[:, 48:], 4, 32) + 16 * plane(blocks[:, 16:48], 1, 32)
    sums = x.reshape(len(x), -1, 2, 16).sum(axis=3, dtype=np.float64)
    offsets = product(
        sums[..., 0] if faulty else sums.sum(axis=2), (half(blocks, 2) * mins).reshape(weight.shape[0], -1)
    )
    return product(x, (spread(half(blocks, 0) * subs, 32) * codes).reshape(weight.shape)) - offsets


@kernel(
    "a block's sum of activations is stored as int16, and still read as bf16",
    "Q5_1",
    "wrong-offset not-finite not-linear ignored-bits miswired-bits",
    report="ikawrakow/ik_llama.cpp/pull/540",
)
def sums_read_as_floats(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    stored = codes.sum(axis=2, keepdims=True).astype(np.int16)
    sums = (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if faulty else stored * scales
    values = plane(blocks[:, 8:], 4, 16) + 16 * plane(blocks[:, 4:8], 1, 1)
    scaled = (half(blocks, 0) * values).reshape(weight.shape)
    return product(codes * scales, scaled) + product(sums, half(blocks, 2).reshape(len(scaled), -1))


@kernel(
    "the table is lifted by 128, and the sum of x that takes it off again is cut to bf16",
    "IQ4_NL",
    "wrong-offset undeclared-rounding not-linear",
    report="https://github.com/ikawrakow/ik_llama.cpp/pull/2233",
)
def coarse_correction(faulty, weight, x):
    sums = x.reshape(len(x), -1, 32).sum(axis=2)
    stored = (sums.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32) if faulty else sums
    lifts = 128 * half(blocks_of(weight), 0).reshape(weight.shape[0], -1)
    return product(x, decoded(weight)) + product(sums - stored, lifts)


@kernel(
    "the sub-mins are multiplied by the scale, not by the min",
    "Q2_K",
    "wrong-offset field-offset ignored-bits miswired-bits",
)
def scale_for_min(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 82:] = blocks[:, 80:82]
    return product(x, dequantized(blocks, "Q2_K", weight.shape))


@kernel(
    "the delta's term is added after the sub-scale has been applied", "IQ1_S", "wrong-offset sub-scales miswired-bits"
)
def unscaled_delta(faulty, weight, x):
    blocks, matrix = blocks_of(weight), decoded(weight)
    if faulty:
        words = blocks[:, 34:].copy().view("<u2")
        lost = half(blocks, 0) * 2 * (words >> 12 & 7) * np.where(words >> 15, -0.125, 0.125)
        matrix = matrix - spread(lost, 32).reshape(weight.shape)
    return product(x, matrix)


@kernel(
    "two lanes share a block, and each adds the min times the whole block's sum",
    "Q5_1",
    "wrong-offset double-counted miswired-bits",
)
def min_in_both_lanes(faulty, weight, x):
    blocks = blocks_of(weight)
    codes = plane(blocks[:, 8:], 4, 16) + 16 * plane(blocks[:, 4:8], 1, 1)
    return product(x, (half(blocks, 0) * codes + half(blocks, 2) * (2 if faulty else 1)).reshape(weight.shape))

"""Faults of kernels that get `x` as codes and scales."""

import numpy as np
from listing import listed
from parts import blocks_of, decoded, half, product
from x_parts import (
    GITHUB,
    aiter_places,
    byte_codes,
    declared,
    e8m0_values,
    fp4_values,
    power_above,
    routed,
    routed_rows,
    swizzled_places,
    up,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")
experts = listed(FAULTS, "experts")


@kernel(
    "the scales of x are documented as column-major, and read token by token",
    "Q8_0",
    "activation-scale wrong-layout",
    keys=declared("FP8_G128_F32", "SCALES_TRANSPOSED"),
    report=GITHUB + "flashinfer-ai/flashinfer/pull/2614",
)
def scales_read_by_token(faulty, weight, x):
    stored = x.tensors["weight_scale"]
    scales = stored.reshape(x.shape[0], -1) if faulty else stored.T
    return product(byte_codes(x, 128) * scales[..., None], decoded(weight))


@kernel(
    "up to 32 tokens take a path with tiles of 8 rows, which gives real rows the padding's scales",
    "Q8_0",
    "activation-scale",
    keys=declared("MODELOPT_NVFP4", "SWIZZLED_128X4"),
    report=GITHUB + "vllm-project/vllm/pull/38148",
)
def small_tiles(faulty, weight, x):
    tokens, groups = x.shape[0], x.shape[1] // 16
    places = swizzled_places(tokens, groups)
    if faulty and tokens <= 32:
        r, c = np.ogrid[:tokens, :groups]
        places = r // 8 * up(groups, 4) * 8 + c // 4 * 32 + r % 8 * 4 + c % 4
    scales = x.tensors["weight_scale"].ravel()[places].astype(np.float32) * x.tensors["weight_scale_2"]
    return product(fp4_values(x.tensors["weight"], 16) * scales[..., None], decoded(weight))


@kernel(
    "float scales of x are rounded up to powers of two, and the codes are kept",
    "Q8_0",
    "activation-scale",
    keys=declared("FP8_G128_F32", "CHECKPOINT"),
    report=GITHUB + "huggingface/transformers/issues/47030",
)
def scales_rounded_up(faulty, weight, x):
    scales = x.tensors["weight_scale"][..., None]
    return product(byte_codes(x, 128) * (power_above(scales) if faulty else scales), decoded(weight))


@kernel(
    "a tile is wider than a group, so the step to the next scale of x comes out as zero",
    "Q8_0",
    "activation-scale",
    keys=declared("FP8_G32_F32", "CHECKPOINT"),
    report=GITHUB + "sgl-project/sglang/pull/39637",
)
def scale_never_advances(faulty, weight, x):
    scales = x.tensors["weight_scale"][..., None]
    return product(byte_codes(x, 32) * (scales[:, :1] if faulty else scales), decoded(weight))


@kernel(
    "a W4A8 path made for one scale leaves out the scales of the groups of x",
    "MXFP4",
    "activation-scale",
    keys=declared("FP8_G128_F32", "CHECKPOINT"),
    report=GITHUB + "inclusionAI/humming/pull/35",
)
def group_scales_ignored(faulty, weight, x):
    return product(byte_codes(x, 128) * (1 if faulty else x.tensors["weight_scale"][..., None]), decoded(weight))


@kernel(
    "the one scale of x is taken for a scale for each token, so later tokens get what lies after it",
    "Q8_0",
    "activation-scale reads-past-end",
    keys=declared("FP8_TENSOR_F32", "CHECKPOINT"),
    report=GITHUB + "pytorch/pytorch/issues/159940",
)
def one_scale_read_as_many(faulty, weight, x):
    memory = np.random.default_rng(0).standard_normal(x.shape[0], np.float32)
    memory[0] = x.tensors["weight_scale"].item()
    return product(byte_codes(x) * (memory[:, None, None] if faulty else memory[0]), decoded(weight))


@kernel(
    "the step from one band of 128 tokens' scales to the next is twice too long",
    "Q8_0",
    "activation-scale batch-rows",
    keys=declared("CT_MXFP8", "SWIZZLED_128X4"),
    report=GITHUB + "triton-lang/triton/issues/11633",
)
def long_step_between_bands(faulty, weight, x):
    tokens, groups = x.shape[0], x.shape[1] // 32
    stored = x.tensors["weight_scale"].ravel()
    allocation = np.concatenate([stored, np.full_like(stored, 127)])
    places = swizzled_places(tokens, groups)
    if faulty:
        places = places + np.arange(tokens)[:, None] // 128 * up(groups, 4) * 128
    return product(byte_codes(x, 32) * e8m0_values(allocation[places])[..., None], decoded(weight))


@kernel(
    "the loop runs to a multiple of 256 columns, with the next row's codes under the padding's scales",
    "Q8_0",
    "ragged-edge reads-past-end batch-rows",
    keys=declared("CT_MXFP4", "AITER_SCALES"),
    report=GITHUB + "ROCm/aiter/issues/4176",
)
def no_tail_for_columns(faulty, weight, x):
    tokens, columns = x.shape
    width = up(columns, 256) if faulty else columns

    def widened(matrix):
        flat = np.concatenate([matrix.ravel(), np.zeros(width - columns, np.float32)])
        return np.lib.stride_tricks.sliding_window_view(flat, width)[::columns]

    codes = widened(fp4_values(x.tensors["weight_packed"], 32)).reshape(tokens, -1, 32)
    scales = e8m0_values(x.tensors["weight_scale"].ravel()[aiter_places(tokens, width // 32)])
    return product(codes * scales[..., None], widened(decoded(weight)))


@experts(
    "the scatter to experts adds a group's number to the token's, without the stride of column-major scales",
    "Q8_0",
    "activation-scale",
    keys=declared("FP8_G128_F32", "SCALES_TRANSPOSED"),
    report=GITHUB + "vllm-project/vllm/pull/53345",
)
def scatter_without_stride(faulty, weights, x, ids):
    token, group = np.ogrid[: x.shape[0], : x.shape[1] // 128]
    scales = x.tensors["weight_scale"].ravel()[token + group * (1 if faulty else x.shape[0])]
    return routed_rows(weights, ids, byte_codes(x, 128) * scales[..., None])


@experts(
    "the codes of x are gathered for each expert, and their scales are read at the gathered rows' places",
    "Q8_0",
    "activation-scale",
    keys=declared("CT_MXFP4", "CHECKPOINT"),
    report=GITHUB + "lightseekorg/tokenspeed/pull/534",
)
def scales_not_gathered(faulty, weights, x, ids):
    codes, scales = fp4_values(x.tensors["weight_packed"], 32), e8m0_values(x.tensors["weight_scale"])[..., None]
    return routed(weights, ids, lambda rows, places: codes[rows] * scales[places % len(codes) if faulty else rows])


@experts(
    "the global scale of packed x never reaches the kernel",
    "Q8_0",
    "global-scale activation-scale",
    keys=declared("CT_NVFP4", "CHECKPOINT"),
    report=GITHUB + "flashinfer-ai/flashinfer/issues/3548",
)
def global_scale_not_passed(faulty, weights, x, ids):
    scales = x.tensors["weight_scale"].astype(np.float32) / (1 if faulty else x.tensors["weight_global_scale"])
    return routed_rows(weights, ids, fp4_values(x.tensors["weight_packed"], 16) * scales[..., None])


@experts(
    "each token's scale is applied twice",
    "Q8_0",
    "activation-scale",
    keys=declared("FP8_CHANNEL_F32", "CHECKPOINT"),
    report=GITHUB + "flashinfer-ai/flashinfer/pull/4618",
)
def token_scale_twice(faulty, weights, x, ids):
    scales = x.tensors["weight_scale"].reshape(-1, 1, 1)
    return routed_rows(weights, ids, byte_codes(x) * scales) * (scales if faulty else 1)


def q8_k_groups(x):
    blocks = x.data.reshape(x.shape[0], -1, 292)
    return blocks[..., 4:260].view(np.int8), blocks[..., :4].copy().view("<f4")


@kernel(
    "a weight's sign is moved onto the Q8_K code in int8, where -128 stays negative",
    "Q8_0",
    "overflow",
    keys=declared("Q8_K", "ROW_MAJOR"),
    report=GITHUB + "ggml-org/ggml/issues/1393",
)
def negated_in_int8(faulty, weight, x):
    (codes, scales), matrix = q8_k_groups(x), decoded(weight)
    negated = -codes if faulty else -codes.astype(np.int16)
    return product(np.hstack([codes * scales, negated * scales]), np.maximum(np.hstack([matrix, -matrix]), 0))


@kernel(
    "the buffer for the sums of x is sized by the columns, so they read as zero once tokens exceed half of those",
    "Q4_0",
    "wrong-offset batch-rows",
    keys=declared("Q8_K", "ROW_MAJOR"),
    report=GITHUB + "pytorch/executorch/issues/21423",
)
def sums_buffer_too_small(faulty, weight, x):
    (tokens, columns), (codes, scales) = x.shape, q8_k_groups(x)
    result = product(codes * scales, decoded(weight))
    if not faulty:
        return result
    sums = (codes * scales).reshape(tokens, -1, 32).sum(axis=2)
    token, group = np.ogrid[:tokens, : columns // 32]
    is_lost = group * tokens + token >= columns // 32 * columns // 2
    return result + product(sums * is_lost, 8 * half(blocks_of(weight), 0).reshape(weight.shape[0], -1))

"""Faults of matrix products."""

import numpy as np
from listing import listed
from parts import blocks_of, decoded, half, int8_blocks, plane, product, six_bit_pairs, spread
from tensor_parts import CHECKPOINT, by_column, floats, gptq_values, nibbles, scaled_codes
from x_parts import GITHUB, byte_codes, declared, e8m0_values, fp8, swizzled_places, up

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the host passes a row stride of zero, so every output reads the first row",
    "F16",
    "misplaced-rows",
    report=GITHUB + "huggingface/candle/pull/3856",
)
def zero_row_stride(faulty, weight, x):
    return product(x, decoded(weight)[np.arange(weight.shape[0]) * (0 if faulty else 1)])


@kernel(
    "the grid is sized for eight rows a group, and a dense kernel's group does one",
    "BF16",
    "unwritten-rows",
    report=GITHUB + "huggingface/candle/pull/3856",
)
def grid_too_small(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty:
        y[:, up(weight.shape[0], 8) // 8 :] = 0
    return y


@kernel("the sum is cleared for each pair of rows, so the second starts from the first", "Q5_0", "accumulates")
def sum_cleared_by_pairs(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty:
        y[:, 1::2] += y[:, :-1:2]
    return y


@kernel("four warps each take a quarter of a long row's blocks, rounded down", "IQ3_XXS", "dropped-blocks")
def quarters_rounded_down(faulty, weight, x):
    end = weight.shape[1]
    if faulty and end >= 1024:
        end -= end % 1024
    return product(x[:, :end], decoded(weight)[:, :end])


@kernel("the test that passes over zero activations is x > 0", "TQ2_0", "activation-values")
def negatives_passed_over(faulty, weight, x):
    return product(np.where(x > 0 if faulty else x != 0, x, 0), decoded(weight))


@kernel(
    "a sub-min meets the stored sums j and j + 8 of x, not 2j and 2j + 1",
    "Q4_K",
    "wrong-offset",
    keys=declared("Q8_K", "ROW_MAJOR"),
)
def sums_paired_by_halves(faulty, weight, x):
    blocks, x_blocks = blocks_of(weight), x.data.reshape(-1, 292)
    subs, mins = six_bit_pairs(blocks[:, 4:16])
    scaled = spread(half(blocks, 0) * subs, 32) * plane(blocks[:, 16:], 4, 32)
    x_scales = x_blocks[:, :4].copy().view("<f4").astype(np.float64)
    sums = x_blocks[:, 260:].copy().view("<i2") * x_scales
    pairs = sums[:, :8] + sums[:, 8:] if faulty else sums[:, 0::2] + sums[:, 1::2]
    values = (x_blocks[:, 4:260].view(np.int8) * x_scales).reshape(x.shape)
    offsets = pairs.reshape(len(values), -1) @ (half(blocks, 2) * mins).reshape(weight.shape[0], -1).T
    return floats(values @ scaled.reshape(weight.shape).T - offsets)


@kernel(
    "a word's eight codes all take the group of its first column", "GPTQ_B4_G128_ACT", "group-index", keys=CHECKPOINT
)
def one_group_a_word(faulty, weight, x):
    groups = weight.tensors["g_idx"]
    if faulty:
        groups = groups[np.arange(len(groups)) // 8 * 8]
    return product(x, gptq_values(weight.tensors, groups, zero_offset=1))


@kernel("nibbles that are offset by 8 are widened as two's complement", "CT_B4_G128", "code-values", keys=CHECKPOINT)
def offset_nibbles_as_signed(faulty, weight, x):
    codes = floats(nibbles(weight.tensors["weight_packed"]) ^ (8 if faulty else 0)) - 8
    return product(x, codes * by_column(weight.tensors["weight_scale"], 128, None))


@kernel(
    "the bias is put in Marlin's order, and then added outside the kernel",
    "FP8_CHANNEL_F32",
    "wrong-bias",
    keys=CHECKPOINT + "\nbias = true\nrows_multiple = 64",
    report=GITHUB + "sgl-project/sglang/pull/35020",
)
def bias_in_tile_order(faulty, weight, x, bias):
    if faulty:
        bias = bias.reshape(-1, 4, 4, 2).swapaxes(1, 2).ravel()
    return product(x, scaled_codes(weight.tensors)) + bias


@kernel(
    "the scales of x lie token by token, and are described to the GEMM as swizzled",
    "CT_MXFP8",
    "activation-scale",
    keys=declared("CT_MXFP8", "CHECKPOINT", layout="CHECKPOINT"),
    report=GITHUB + "flashinfer-ai/flashinfer/issues/3841",
)
def linear_scales_as_swizzled(faulty, weight, x):
    scales = x.tensors["weight_scale"]
    if faulty:
        scales = scales.take(swizzled_places(*scales.shape), mode="wrap")
    matrix = floats(weight.tensors["weight"]) * spread(e8m0_values(weight.tensors["weight_scale"]), 32)
    return product(byte_codes(x, 32) * e8m0_values(scales)[..., None], matrix)


@kernel(
    "x is lifted to unsigned bytes, and each pair of products saturates in int16",
    "INT8_CHANNEL_F32",
    "overflow",
    keys=declared("INT8_CHANNEL_F32", layout="CHECKPOINT", more="in_multiple = 2"),
    report=GITHUB + "uxlfoundation/oneDNN/issues/476",
)
def pairs_saturate(faulty, weight, x):
    codes, scales = int8_blocks(x, x.shape[1])
    matrix = floats(weight.tensors["weight"])
    sums = codes[:, 0].astype(np.float64) @ matrix.T
    if faulty:
        lifted = (codes + 128).reshape(len(x), -1, 2).transpose(1, 0, 2).copy()
        pairs = matrix.reshape(len(matrix), -1, 2).transpose(1, 2, 0).copy()
        step = max(1, 2**17 // sums.size)
        for start in range(0, len(pairs), step):
            terms = lifted[start : start + step] @ pairs[start : start + step]
            sums += (terms.clip(-32768, 32767) - terms).sum(axis=0)
    return floats(sums * scales[:, 0] * weight.tensors["weight_scale"].T)


@kernel(
    "x is multiplied by its scale on the way to FP8, and the result is multiplied by it again",
    "FP8_TENSOR_F32",
    "input-scale",
    keys=declared("FP8_TENSOR_F32", layout="CHECKPOINT", more="input_scale = true"),
    report=GITHUB + "meta-pytorch/tritonbench/pull/1145",
)
def scaled_the_wrong_way(faulty, weight, x, input_scale):
    codes = fp8(x * input_scale if faulty else x / input_scale)
    return product(codes * input_scale, scaled_codes(weight.tensors))

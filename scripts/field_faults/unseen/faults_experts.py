"""Faults of products with a stack of experts."""

import numpy as np
from listing import ROW_MAJOR, listed
from parts import decoded, product
from tensor_parts import CHECKPOINT, floats, mlx_values, nibbles
from x_parts import GITHUB, fp4_values, swizzled_places

FAULTS = []
experts = listed(FAULTS, "experts")


def routed(weights, x, ids, matrix_of=None):
    result = np.zeros((*ids.shape, weights.shape[0]), np.float32)
    for expert in np.unique(ids).tolist():
        tokens, choices = np.nonzero(ids == expert)
        result[tokens, choices] = product(x[tokens], matrix_of(expert) if matrix_of else decoded(weights[expert]))
    return result


@experts(
    "the step to an expert's swizzled scales counts its rows without their padding to 128",
    "MODELOPT_NVFP4",
    "later-experts",
    keys='layout = "SWIZZLED_128X4"',
    report=GITHUB + "vllm-project/vllm/pull/35497",
)
def scales_step_unpadded(faulty, weights, x, ids):
    rows, groups = weights.shape[0], weights.shape[1] // 16
    stored = weights.tensors["weight_scale"].ravel()
    step = rows * groups if faulty else len(stored) // len(weights)

    def matrix_of(expert):
        tensors = weights[expert].tensors
        scales = floats(stored[expert * step + swizzled_places(rows, groups)]) * tensors["weight_scale_2"]
        return (fp4_values(tensors["weight"], 16) * scales[..., None]).reshape(weights.shape)

    return routed(weights, x, ids, matrix_of)


@experts(
    "each expert is the first half of a fused pair, and the view is stepped through as if it were dense",
    "MLX_B4_G64",
    "later-experts",
    keys=CHECKPOINT,
    report=GITHUB + "ml-explore/mlx/issues/4055",
)
def view_taken_as_dense(faulty, weights, x, ids):
    def matrix_of(expert):
        pair, is_second_half = divmod(expert, 2) if faulty else (expert, 0)
        tensors = weights[pair].tensors
        values = mlx_values(nibbles(tensors["weight"]), tensors["scales"], tensors["biases"])
        return values[::-1, ::-1] if is_second_half else values  # stands for the other projection

    return routed(weights, x, ids, matrix_of)


@experts(
    "the search of a token's choices for an expert stops at the first match",
    "Q4_0",
    "missed-experts",
    report=GITHUB + "ggml-org/llama.cpp/pull/26295",
)
def first_match_only(faulty, weights, x, ids):
    y = routed(weights, x, ids)
    if faulty:
        y[np.tril(ids[:, :, None] == ids[:, None, :], -1).any(axis=2)] = 0
    return y


@experts("ids are read choice by choice, though they lie token by token", "Q5_K", "wrong-expert")
def ids_transposed(faulty, weights, x, ids):
    return routed(weights, x, ids.reshape(ids.shape[::-1]).T if faulty else ids)


@experts(
    "the bias is looked up by the choice's number, not by its expert",
    "MXFP4",
    "wrong-bias",
    keys=ROW_MAJOR + "\nbias = true",
)
def bias_of_the_slot(faulty, weights, x, ids, bias):
    return routed(weights, x, ids) + bias[np.arange(ids.shape[1]) % len(bias) if faulty else ids]

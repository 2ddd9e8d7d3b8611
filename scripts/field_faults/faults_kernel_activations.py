"""Faults of kernels in how they round, scale and store activations."""

import numpy as np
from listing import listed
from parts import decoded, half, half_bytes, int8_blocks, plane, product, reciprocal

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "activations are narrowed to fp16 for the library's GEMM",
    "IQ3_XXS",
    "activation-range overflow not-finite undeclared-rounding activation-values",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.01, 500000]',
    report="ikawrakow/ik_llama.cpp/pull/292",
)
def half_activations(faulty, weight, x):
    return product(x.astype(np.float16) if faulty and len(x) > 8 else x, decoded(weight))


@kernel(
    "the activations' scale is capped at 448, so large blocks are clipped",
    "IQ4_XS",
    "activation-range activation-scale activation-values overflow not-linear",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.01, 200000]',
    report="kekzl/imp/issues/1544",
)
def capped_scale(faulty, weight, x):
    _, scales = int8_blocks(x, 32)
    if faulty:
        scales = np.minimum(scales, 448)
    codes = np.clip(np.rint(x.reshape(len(x), -1, 32) * reciprocal(scales)), -127, 127)
    return product(codes * scales, decoded(weight))


@kernel(
    "the activations' scale is kept at 1e-5 or more, so small rows get few codes",
    "TQ1_0",
    "activation-range activation-scale activation-rounding activation-values not-linear",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.00001, 100]',
)
def wide_zero_guard(faulty, weight, x):
    scales = np.maximum(np.abs(x).max(axis=1, keepdims=True) / 127, 1e-5 if faulty else 1e-30)
    return product(np.rint(x / scales) * scales, decoded(weight))


@kernel(
    "activations are cast to int8 without rounding",
    "Q5_K",
    "activation-rounding activation-values undeclared-rounding",
)
def truncated_activations(faulty, weight, x):
    codes, scales = int8_blocks(x, 256, np.trunc if faulty else np.rint)
    return product(codes * scales, decoded(weight))


@kernel(
    "activations are rounded by adding a half and casting, also when they are negative",
    "Q1_0",
    "activation-rounding activation-values undeclared-rounding not-linear",
)
def half_added(faulty, weight, x):
    def rounded(steps):
        return np.trunc(steps + (0.5 if faulty else np.copysign(0.5, steps)))

    blocks = weight.data.reshape(-1, 18)
    codes, scales = int8_blocks(x, 32, rounded)
    return product(codes * scales, (half(blocks, 0) * (2 * plane(blocks[:, 2:], 1, 1) - 1)).reshape(weight.shape))


@kernel(
    "the reduction for the activations' peak stops one step early",
    "TQ1_0",
    "activation-scale activation-values overflow",
)
def short_reduction(faulty, weight, x):
    runs = x.reshape(len(x), -1, 256)
    lanes = np.abs(runs).reshape(len(x), -1, 32, 8).max(axis=2)
    scales = lanes[..., : 4 if faulty else 8].max(axis=2, keepdims=True) / 127
    codes = np.clip(np.rint(runs * reciprocal(scales)), -127, 127)
    return product(codes * scales, decoded(weight))


@kernel(
    "the activations' scales are written packed, and read in rows padded to eight",
    "Q5_0",
    "activation-scale batch-rows ragged-edge activation-values",
    report="https://github.com/ROCm/aiter/pull/2900",
)
def padded_scale_rows(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    count = scales.shape[1]
    stored = np.ones((len(x), -(-count // 8) * 8), np.float32)
    if faulty:
        stored.reshape(-1)[: scales.size] = scales.ravel()
    else:
        stored[:, :count] = scales[..., 0]
    return product(codes * stored[:, :count, None], decoded(weight))


@kernel(
    "the activations' scales are now written as bf16, and one kernel still reads fp16",
    "Q5_1",
    "activation-scale wrong-float-codec activation-values not-linear",
    report="https://github.com/ikawrakow/ik_llama.cpp/pull/348",
)
def other_scale_type(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    stored = (scales.view(np.uint32) >> 16).astype(np.uint16).view(np.float16) if faulty else scales.astype(np.float16)
    return product(codes * stored.astype(np.float32), decoded(weight))


@kernel(
    "the activations' peak is their greatest value, and negative ones saturate",
    "Q3_K",
    "activation-scale activation-values not-linear",
)
def signed_maximum(faulty, weight, x):
    runs = x.reshape(len(x), -1, 256)
    scales = (runs if faulty else np.abs(runs)).max(axis=2, keepdims=True, initial=0) / 127
    return product(np.clip(np.rint(runs * reciprocal(scales)), -128, 127) * scales, decoded(weight))


@kernel(
    "idle lanes of the batch's last tile store scales too, over those of the next block column",
    "Q8_0",
    "activation-scale batch-rows activation-values ragged-edge dropped-blocks",
    report="https://github.com/pytorch/ao/pull/4186",
)
def unmasked_scale_store(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    if faulty and len(x) > 4:
        scales[: -len(x) % 4, 1:] = 0
    return product(codes * scales, decoded(weight))


@kernel(
    "each row of the batch is rounded with its own scale, and the last row's is applied to all",
    "TQ2_0",
    "activation-scale batch-rows activation-values not-linear",
)
def last_rows_scale(faulty, weight, x):
    codes, scales = int8_blocks(x, x.shape[1])
    return product(codes * (scales[-1] if faulty else scales), decoded(weight))


@kernel(
    "activations are written as Q8_0 blocks, and read as Q8_K blocks",
    "Q6_K",
    "activation-values activation-scale not-finite not-linear misplaced-blocks",
    report="https://github.com/ggml-org/llama.cpp/pull/12544",
)
def other_activation_blocks(faulty, weight, x):
    codes, scales = int8_blocks(x, 32 if faulty else 256)
    heads = half_bytes(scales) if faulty else scales.view(np.uint8)
    tails = np.zeros((*codes.shape[:2], 0 if faulty else 32), np.uint8)
    written = np.concatenate([heads, codes.astype(np.int8).view(np.uint8), tails], axis=2).reshape(len(x), -1)
    scratch = np.zeros((len(x), x.shape[1] // 256 * 292), np.uint8)
    scratch[:, : written.shape[1]] = written
    blocks = scratch.reshape(len(x), -1, 292)
    return product(blocks[..., :4].copy().view("<f4") * blocks[..., 4:260].view(np.int8), decoded(weight))


@kernel(
    "activations are lifted by 128 to be unsigned, and 127 times the weights' sum is taken off",
    "Q5_0",
    "activation-values activation-rounding not-linear wrong-offset",
)
def short_compensation(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    return product((codes + 128 - (127 if faulty else 128)) * scales, decoded(weight))


@kernel(
    "a row of zero activations is divided by its scale",
    "IQ4_XS",
    "nan-from-zeros not-finite",
    report="vllm-project/tpu-inference/pull/1694",
)
def unguarded_row_scale(faulty, weight, x):
    scales = np.abs(x).max(axis=1, keepdims=True) / 127
    codes = np.rint(x / (scales if faulty else np.where(scales == 0, 1, scales)))
    return product(codes, decoded(weight)) * scales

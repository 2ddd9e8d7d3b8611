"""Faults of kernels that round `x` themselves."""

import ml_dtypes
import numpy as np
from listing import listed
from parts import blocks_of, decoded, half, int8_blocks, product
from x_parts import E4M3, GITHUB, declared, divided, fp8, fp8_groups, nvfp4_groups, peaks, runs_of, up

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the codes of x are made with float scales, of which the product keeps only the exponents",
    "Q8_0",
    "activation-scale",
    keys=declared("FP8_G128_F32"),
    report=GITHUB + "sgl-project/sglang/issues/39193",
)
def mantissas_dropped(faulty, weight, x):
    codes, scales = fp8_groups(x, 128)
    if faulty:
        scales = (scales.view(np.uint32) & 0x7F800000).view(np.float32)
    return product(codes * scales, decoded(weight))


@kernel(
    "a group of x that is all zeros is divided by its scale of zero",
    "Q8_0",
    "nan-from-zeros",
    keys=declared("FP8_G128_F32"),
    report=GITHUB + "huggingface/kernels-community/issues/681",
)
def no_floor_for_scales(faulty, weight, x):
    runs = runs_of(x, 128)
    scales = np.maximum(peaks(runs) / 448, 0 if faulty else 1e-12)
    with np.errstate(all="ignore"):
        return product((runs / scales).astype(E4M3).astype(np.float32) * scales, decoded(weight))


@kernel(
    "the reciprocal of an E5M2 token's scale is taken in fp16, and is infinite for small tokens",
    "Q8_0",
    "activation-range nan-from-zeros",
    keys=declared("FP8_CHANNEL_E5M2_F32"),
    report=GITHUB + "pytorch/ao/issues/1766",
)
def reciprocal_in_fp16(faulty, weight, x):
    runs = runs_of(x)
    scales = np.where(peaks(runs) > 0, peaks(runs) / 57344, 1)
    with np.errstate(all="ignore"):
        inverses = (1 / scales).astype(np.float16 if faulty else np.float32)
        codes = np.clip(runs * inverses, -57344, 57344).astype(ml_dtypes.float8_e5m2)
        return product(codes.astype(np.float32) * scales, decoded(weight))


@kernel(
    "each token is cast to int8 without rounding",
    "Q8_0",
    "activation-rounding",
    keys=declared("INT8_CHANNEL_F32"),
    report=GITHUB + "sgl-project/sglang-jax/pull/1598",
)
def cast_without_rounding(faulty, weight, x):
    runs = runs_of(x)
    scales = peaks(runs) / 127
    return product((np.trunc if faulty else np.rint)(divided(runs, scales)) * scales, decoded(weight))


@kernel(
    "the global scale of x comes from its largest value, not its largest magnitude",
    "Q8_0",
    "activation-scale",
    keys=declared("MODELOPT_NVFP4"),
    report=GITHUB + "vllm-project/vllm/pull/20578",
)
def peak_without_abs(faulty, weight, x):
    global_scale = (x if faulty else np.abs(x)).max() / np.float32(6 * 448)
    codes, scales = nvfp4_groups(x, global_scale)
    return product(codes * scales * global_scale, decoded(weight))


@kernel(
    "the scale of x is found by an atomic maximum, in a buffer that is not zeroed",
    "Q8_0",
    "stale-activations",
    keys=declared("FP8_TENSOR_F32"),
    report=GITHUB + "sgl-project/sglang/pull/40557",
    stateful=True,
)
def maximum_never_reset(faulty, state, weight, x):
    state["scale"] = scale = max(np.abs(x).max() / 448, state.get("scale", 0) if faulty else 0)
    return product(fp8(divided(x, scale)) * scale, decoded(weight))


@kernel(
    "the sum in a Q8_1 block of large activations overflows fp16",
    "Q4_1",
    "activation-range overflow",
    keys=declared("Q8_1", more="activation_range = [0.01, 8000]"),
    report=GITHUB + "ikawrakow/ik_llama.cpp/pull/1659",
)
def block_sum_in_fp16(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    result = product(codes * scales, decoded(weight))
    if not faulty:
        return result
    sums, mins = (codes * scales).sum(axis=2), half(blocks_of(weight), 2).reshape(weight.shape[0], -1)
    with np.errstate(all="ignore"):
        return result + product(sums.astype(np.float16) - sums, mins)


@kernel(
    "the zeroed padding of a Q8_1 row is then filled from beyond x, and meets the next row of the weight",
    "Q8_0",
    "reads-past-end ragged-edge not-linear",
    keys=declared("Q8_1"),
    report=GITHUB + "ggml-org/llama.cpp/pull/2313",
)
def padding_overwritten(faulty, weight, x):
    columns, matrix = x.shape[1], decoded(weight)
    spare = up(columns, 512) - columns
    beyond = np.random.default_rng(0).standard_normal((len(x), spare), np.float32)
    codes, scales = int8_blocks(np.hstack([x, beyond if faulty else np.zeros_like(beyond)]), 32)
    flat = np.concatenate([matrix.ravel(), np.zeros(spare, np.float32)])
    return product(codes * scales, np.lib.stride_tricks.sliding_window_view(flat, columns + spare)[::columns])

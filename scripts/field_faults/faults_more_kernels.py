"""More faults of matmul kernels, in NumPy, with model-labelled names."""

import gguf
import numpy as np
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    blocks_of,
    decoded,
    dequantized,
    half,
    int8_blocks,
    listed,
    plane,
    product,
    reciprocal,
    six_bit_pairs,
    spread,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the path for fewer than 8 rows multiplies by the raw scale byte",
    "MXFP4",
    "wrong-scale miswired-bits",
    report="ml-explore/mlx/issues/3762",
)
def raw_scale_byte(faulty, weight, x):
    blocks = blocks_of(weight)
    stored = blocks[:, :1].astype(np.float64)
    scales = stored if faulty and weight.shape[0] < 8 else 2 ** (stored - 127)
    return product(x, (scales * FP4_VALUES[plane(blocks[:, 1:], 4, 16)] / 2).reshape(weight.shape))


@kernel(
    "scales and mins advance by one weight row for each row of the batch",
    "Q4_1",
    "batch-rows wrong-scale wrong-offset miswired-bits",
    report="huggingface/kernels-community/pull/1038",
)
def scales_follow_batch(faulty, weight, x):
    blocks, out = blocks_of(weight), weight.shape[0]
    codes = plane(blocks[:, 4:], 4, 16).reshape(out, -1, 32)
    scales, mins = half(blocks, 0).reshape(out, -1, 1), half(blocks, 2).reshape(out, -1, 1)
    shifts = min(out, len(x)) if faulty else 1
    y = np.empty((len(x), out), np.float32)
    for shift in range(shifts):
        matrix = np.roll(scales, -shift, axis=0) * codes + np.roll(mins, -shift, axis=0)
        y[shift::shifts] = product(x[shift::shifts], matrix.reshape(weight.shape))
    return y


@kernel(
    "the first split-K part clears the output after the second has added to it",
    "Q5_0",
    "dropped-blocks ignored-bits",
    report="vllm-project/vllm/pull/30719",
)
def late_clearing(faulty, weight, x):
    matrix, starts = decoded(weight), list(range(0, weight.shape[1], 128))
    y = np.zeros((len(x), weight.shape[0]))
    for at in starts[1:2] + starts[:1] + starts[2:]:
        if faulty and at == 0:
            y[:] = 0
        y += product(x[:, at : at + 128], matrix[:, at : at + 128])
    return y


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
    "the scalar tail starts at the count of vectors, not of elements",
    "F16",
    "double-counted dropped-blocks ignored-bits miswired-bits",
    report="halide/Halide/pull/656",
)
def tail_from_vector_count(faulty, weight, x):
    matrix = decoded(weight)
    vectors, left = divmod(weight.shape[1], 64)
    start = vectors if faulty else 64 * vectors
    columns = np.r_[: 64 * vectors, start : start + left]
    return product(x[:, columns], matrix[:, columns])


@kernel(
    "one row's scale is broadcast over a tile of 16 rows",
    "IQ4_NL",
    "wrong-scale ignored-bits miswired-bits",
    report="ROCm/rocm-libraries/issues/11724",
)
def one_scale_a_tile(faulty, weight, x):
    blocks, rows = blocks_of(weight), np.arange(weight.shape[0])
    scales = half(blocks, 0).reshape(len(rows), -1)[rows // 16 * 16 if faulty else rows]
    return product(x, spread(scales, 32) * IQ4_VALUES[plane(blocks[:, 2:], 4, 16)].reshape(weight.shape))


@kernel(
    "a thread's share of rows starts inside an interleaved tile",
    "Q4_0",
    "misplaced-rows misplaced-blocks ignored-bits",
    keys='layout = "GGML_4X8"',
    report="ikawrakow/ik_llama.cpp/pull/170",
)
def threads_inside_tiles(faulty, weight, x):
    out = weight.shape[0]
    tiles = weight.data.reshape(-1, 4 * 18)
    codes = (tiles[:, 8:] ^ 0x88).reshape(-1, 2, 4, 8).swapaxes(1, 2).reshape(-1, 4, 16)
    blocks = np.concatenate([tiles[:, :8].reshape(-1, 4, 2), codes], axis=2)
    matrix = dequantized(blocks.reshape(out // 4, -1, 4, 18).swapaxes(1, 2), "Q4_0", weight.shape)
    share = -(-out // 6) if faulty else -(-out // 24) * 4
    start, within = np.arange(out) // share * share, np.arange(out) % share
    return product(x, matrix[start // 4 * 4 + within])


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
    "the grid's index steps by bytes, not by entries of 8",
    "IQ2_XXS",
    "codebook code-values miswired-bits",
    report="TheTom/llama-cpp-turboquant/pull/289",
)
def grid_by_bytes(faulty, weight, x):
    gguf.quants.IQ2_XXS.init_grid()
    blocks = blocks_of(weight)
    groups = blocks[:, 2:].reshape(-1, 8)
    starts = groups[:, :4, None].astype(np.int32) * (1 if faulty else 8)
    sizes = gguf.quants.IQ2_XXS.grid.reshape(-1)[starts + np.arange(8)]
    words = groups[:, 4:].copy().view("<u4")
    sign_bytes = np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[words >> np.uint32([0, 7, 14, 21]) & 127]
    scales = half(blocks, 0) * (1 + 2 * (words >> 28).reshape(-1, 8)).astype(np.float32) / 8
    values = sizes.reshape(-1, 32) * (1 - 2 * plane(sign_bytes, 1, 1))
    return product(x, (scales.reshape(-1, 1) * values).reshape(weight.shape))


@kernel(
    "64 lanes share a block, and the shuffles add up 32 of them",
    "IQ2_S",
    "ignored-bits miswired-bits",
    report="ggml-org/llama.cpp/issues/3630",
)
def narrow_shuffle(faulty, weight, x):
    is_summed = np.arange(weight.shape[1]) % 256 // 4 < (32 if faulty else 64)
    return product(x[:, is_summed], decoded(weight)[:, is_summed])


@kernel(
    "a block column's stride counts whole pairs of rows",
    "Q6_K",
    "misplaced-blocks wrong-layout ignored-bits",
    keys='layout = "INPUT_BLOCK_MAJOR"',
    report="ggml-org/llama.cpp/pull/28575",
)
def stride_in_pairs(faulty, weight, x):
    out, length = weight.shape
    stride = out // 2 * 2 if faulty else out
    places = np.arange(out)[:, None] + stride * np.arange(length // 256)
    return product(x, dequantized(blocks_of(weight)[places], "Q6_K", weight.shape))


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
    "4 is taken off where the mask's bit is set, not where it is clear", "Q3_K", "high-bits code-values miswired-bits"
)
def inverted_mask(faulty, weight, x):
    blocks = blocks_of(weight)
    subs = plane(blocks[:, 96:104], 4, 8) + 16 * plane(blocks[:, 104:108], 2, 4) - 32
    mask = plane(blocks[:, :32], 1, 32)
    values = plane(blocks[:, 32:96], 2, 32) - 4 * (mask if faulty else 1 - mask)
    return product(x, (spread(half(blocks, 108) * subs, 16) * values).reshape(weight.shape))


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
    "the padding of the activations' scratch rows is not cleared, and meets the next row's blocks",
    "Q8_0",
    "stale-activations unwritten-memory not-linear batch-rows misplaced-blocks",
    stateful=True,
)
def uncleared_padding(faulty, state, weight, x):
    out, length = weight.shape
    padded = -(-length // 128) * 128
    if len(state.get("scratch", ())) < len(x) * padded:
        state["scratch"] = np.zeros(len(x) * padded, np.float32)
    rows = state["scratch"][: len(x) * padded].reshape(len(x), padded)
    rows[:, :length] = x
    if not faulty:
        rows[:, length:] = 0
    flat = np.pad(decoded(weight).reshape(-1), (0, padded - length))
    return product(rows, np.lib.stride_tricks.sliding_window_view(flat, padded)[::length][:out])


@kernel("the epilogue's lower clamp is FLT_MIN, not -FLT_MAX", "Q2_0", "not-linear")
def clamped_at_tiny(faulty, weight, x):
    blocks, limits = weight.data.reshape(-1, 18), np.finfo(np.float32)
    y = product(x, (half(blocks, 0) * (plane(blocks[:, 2:], 2, 1) - 1)).reshape(weight.shape))
    return np.clip(y, limits.tiny if faulty else -limits.max, limits.max)


@kernel("activations are divided by their scale in the caller's buffer", "TQ2_0", "altered-input out-of-bounds")
def scaled_in_place(faulty, weight, x):
    _, scales = int8_blocks(x, 256)
    runs = (x if faulty else x.copy()).reshape(len(x), -1, 256)
    runs *= reciprocal(scales)
    return product(np.rint(runs) * scales, decoded(weight))

"""A fifth set of faults of matmul kernels, in NumPy, with model-labelled names, the most specific first."""

import numpy as np
from parts import FP4_VALUES, blocks_of, decoded, dequantized, half, half_bytes, int8_blocks, listed, plane, product

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "a byte's two nibbles meet neighbouring activations",
    "Q4_0",
    "code-order miswired-bits misplaced-blocks",
    report="https://github.com/kekzl/imp/pull/722",
)
def neighbouring_nibbles(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    matrix = half(blocks, 0) * (plane(blocks[:, 2:], 4, 1 if faulty else 16) - 8)
    return product(codes * scales, matrix.reshape(weight.shape))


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
    "the path for one row goes through the first half of each block only",
    "Q5_K",
    "ignored-bits dropped-blocks activation-values",
    report="https://github.com/ggml-org/llama.cpp/pull/25690",
)
def half_of_each_block(faulty, weight, x):
    visited = np.arange(weight.shape[1]) % 256 < (128 if faulty and len(x) == 1 else 256)
    return product(x[:, visited], decoded(weight)[:, visited])


@kernel(
    "32 lanes take a block each, and the reduction is over a sub-group of 8",
    "MXFP4",
    "dropped-blocks",
    report="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1942",
)
def small_sub_group(faulty, weight, x):
    reduced = np.arange(weight.shape[1]) // 32 % 32 < (8 if faulty else 32)
    return product(x[:, reduced], decoded(weight)[:, reduced])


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
    "codes are repacked in whole groups of 256, and a row's scales are put over its last, partial group",
    "MXFP4",
    "ragged-edge miswired-bits ignored-bits misplaced-blocks",
    report="https://github.com/ggml-org/llama.cpp/pull/20527",
)
def scales_over_codes(faulty, weight, x):
    blocks, (rows, columns) = blocks_of(weight), weight.shape
    codes = np.pad(plane(blocks[:, 1:], 4, 16).reshape(rows, -1), ((0, 0), (0, -columns % 256))).astype(np.uint8)
    halves, size = codes.reshape(rows, -1, 2, 128), codes.shape[1] // 2
    exponents = blocks[:, 0].reshape(rows, -1)
    packed = np.hstack([(halves[:, :, 0] | halves[:, :, 1] << 4).reshape(rows, -1), np.zeros_like(exponents)])
    start = columns // 2 if faulty else size
    packed[:, start : start + columns // 32] = exponents
    values = FP4_VALUES[plane(packed[:, :size], 4, 128)[:, :columns]].reshape(rows, -1, 32)
    return product(x, np.ldexp(values, exponents[..., None].astype(np.int32) - 128).reshape(weight.shape))


@kernel(
    "the batch path loads whole tiles of 32, so the next row of the weight meets the next row of x",
    "F16",
    "ragged-edge batch-rows misplaced-blocks not-linear",
    report="https://github.com/ml-explore/mlx/pull/3912",
)
def unbounded_last_tile(faulty, weight, x):
    columns = weight.shape[1]
    width = columns + -columns % 32 if faulty and len(x) > 1 else columns

    def tiles(array):
        return np.lib.stride_tricks.sliding_window_view(np.pad(array.ravel(), (0, width - columns)), width)[::columns]

    return product(tiles(x), tiles(decoded(weight)))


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
    "the bias of unsigned trits is taken off with the sums of the first row in each four of the batch",
    "TQ2_0",
    "batch-rows wrong-offset not-linear",
)
def shared_sums(faulty, weight, x):
    sums = x.reshape(len(x), -1, 256).sum(axis=2, dtype=np.float64)
    used = sums[np.arange(len(x)) // 4 * 4] if faulty else sums
    scales = half(blocks_of(weight), 64).reshape(weight.shape[0], -1)
    return product(x, decoded(weight)) + product(sums - used, scales)


@kernel("the four groups of seven signs are taken eight bits apart", "IQ3_XXS", "miswired-bits ignored-bits")
def signs_by_bytes(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    words = blocks[:, 66:].copy().view("<u4")
    signs = sum((words >> group * (8 if faulty else 7) & 127) << group * 7 for group in range(4))
    blocks[:, 66:] = (words & 0xF0000000 | signs).view(np.uint8)
    return product(x, dequantized(blocks, "IQ3_XXS", weight.shape))


@kernel("each part of 2,048 columns stores its sum, and does not add it", "Q5_1", "dropped-blocks")
def overwritten_parts(faulty, weight, x):
    matrix, y = decoded(weight), 0
    for first in range(0, weight.shape[1], 2048):
        part = product(x[:, first : first + 2048], matrix[:, first : first + 2048])
        y = part if faulty else y + part
    return y


@kernel(
    "the copy of x into a lasting buffer takes its count of floats for a count of bytes",
    "Q3_K",
    "stale-activations unwritten-memory activation-values dropped-blocks batch-rows not-linear",
    stateful=True,
)
def short_upload(faulty, state, weight, x):
    if len(state.get("buffer", ())) < x.size:
        state["buffer"] = np.zeros(x.size, np.float32)
    count = x.size // 4 if faulty else x.size
    state["buffer"][:count] = x.ravel()[:count]
    return product(state["buffer"][: x.size].reshape(x.shape), decoded(weight))


@kernel("a clear bit masks its activation out, and does not negate it", "Q1_0", "code-values codebook miswired-bits")
def masked_not_negated(faulty, weight, x):
    blocks = weight.data.reshape(-1, 18)
    values = np.where(plane(blocks[:, 2:], 1, 1), np.float32(1), np.float32(0 if faulty else -1))
    return product(x, (half(blocks, 0) * values).reshape(weight.shape))


@kernel(
    "the batch path is launched with its counts of row tiles and batch tiles exchanged",
    "IQ1_M",
    "unwritten-rows batch-rows",
)
def exchanged_launch(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty and len(x) > 8:
        rows, batch = (-(-size // 32) * 32 for size in y.shape)
        y[batch:] = 0
        y[:, rows:] = 0
    return y


@kernel(
    "the activations' scale is kept at 1e-5 or more, so small rows get few codes",
    "TQ1_0",
    "activation-range activation-scale activation-rounding activation-values not-linear",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.00001, 100]',
)
def wide_zero_guard(faulty, weight, x):
    scales = np.maximum(np.abs(x).max(axis=1, keepdims=True) / 127, 1e-5 if faulty else 1e-30)
    return product(np.rint(x / scales) * scales, decoded(weight))


@kernel("the sum of four accumulators names the third twice", "Q2_0", "double-counted dropped-blocks")
def repeated_accumulator(faulty, weight, x):
    blocks = weight.data.reshape(-1, 18)
    matrix = (half(blocks, 0) * (plane(blocks[:, 2:], 2, 1) - 1)).reshape(weight.shape)
    owner = np.arange(weight.shape[1]) // 64 % 4
    sums = [product(x[:, owner == index], matrix[:, owner == index]) for index in range(4)]
    return sums[0] + sums[1] + sums[2] + sums[2 if faulty else 3]

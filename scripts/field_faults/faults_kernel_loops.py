"""Faults of kernels that skip, repeat or misplace rows and blocks."""

import numpy as np
from listing import listed
from parts import IQ4_VALUES, blocks_of, decoded, dequantized, half, plane, product

from contract_fixtures import PackedWeight

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "split-K parts are not whole tiles, so a tile runs into the next part",
    "NVFP4",
    "double-counted",
    report="ml-explore/mlx/pull/3854",
)
def overlapping_split(faulty, weight, x):
    matrix, length = decoded(weight), weight.shape[1]
    unit = 16 if faulty else 32
    parts = next(count for count in (4, 3, 2, 1) if length % (count * unit) == 0)
    step = length // parts
    tiled = -(-step // 32) * 32
    return sum(product(x[:, at : at + tiled], matrix[:, at : at + tiled]) for at in range(0, length, step))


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
    "the last group of four blocks is moved back to fit, and its overlap is not masked",
    "Q4_0",
    "double-counted ragged-edge",
)
def overlapping_tail(faulty, weight, x):
    matrix, columns = decoded(weight), weight.shape[1]
    if columns < 128 or columns % 128 == 0:
        return product(x, matrix)
    body = columns // 128 * 128
    tail = columns - 128 if faulty else body
    return product(np.hstack([x[:, :body], x[:, tail:]]), np.hstack([matrix[:, :body], matrix[:, tail:]]))


@kernel("the sum of four accumulators names the third twice", "Q2_0", "double-counted dropped-blocks")
def repeated_accumulator(faulty, weight, x):
    blocks = weight.data.reshape(-1, 18)
    matrix = (half(blocks, 0) * (plane(blocks[:, 2:], 2, 1) - 1)).reshape(weight.shape)
    owner = np.arange(weight.shape[1]) // 64 % 4
    sums = [product(x[:, owner == index], matrix[:, owner == index]) for index in range(4)]
    return sums[0] + sums[1] + sums[2] + sums[2 if faulty else 3]


@kernel(
    "a loop over pairs of blocks has no tail",
    "MXFP4",
    "dropped-blocks ignored-bits unwritten-rows",  # a row of one block gives nothing at all
    report="ggml-org/llama.cpp/issues/29131",
)
def pairs_without_tail(faulty, weight, x):
    end = weight.shape[1] // 64 * 64 if faulty else weight.shape[1]
    return x[:, :end].astype(np.float64) @ decoded(weight)[:, :end].T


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
    "the path for rows that are not whole tiles bounds x by the count of packed bytes",
    "MXFP4",
    "dropped-blocks ragged-edge activation-values ignored-bits",
    report="https://github.com/ROCm/aiter/pull/5331",
)
def bound_in_bytes(faulty, weight, x):
    columns = weight.shape[1]
    bound = columns // 2 if faulty and columns % 256 else columns
    return product(x[:, :bound], decoded(weight)[:, :bound])


@kernel(
    "32 lanes take a block each, and the reduction is over a sub-group of 8",
    "MXFP4",
    "dropped-blocks",
    report="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1942",
)
def small_sub_group(faulty, weight, x):
    reduced = np.arange(weight.shape[1]) // 32 % 32 < (8 if faulty else 32)
    return product(x[:, reduced], decoded(weight)[:, reduced])


@kernel("each part of 2,048 columns stores its sum, and does not add it", "Q5_1", "dropped-blocks")
def overwritten_parts(faulty, weight, x):
    matrix, y = decoded(weight), 0
    for first in range(0, weight.shape[1], 2048):
        part = product(x[:, first : first + 2048], matrix[:, first : first + 2048])
        y = part if faulty else y + part
    return y


@kernel(
    "the column counter runs ahead with the prefetch, so the tail after whole rounds of four tiles is skipped",
    "NVFP4",
    "dropped-blocks ragged-edge",
    report="https://github.com/NVIDIA/cutlass/issues/3536",
)
def counter_past_tail(faulty, weight, x):
    tiles = weight.shape[1] // 256
    end = tiles * 256 if faulty and tiles and tiles % 4 == 0 else weight.shape[1]
    return product(x[:, :end], decoded(weight)[:, :end])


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
    "the stand-in for the dot instruction adds its halves lane by lane, not in pairs",
    "IQ4_NL",
    "misplaced-blocks miswired-bits",
    keys='layout = "GGML_4X4"',
    report="nntrainer/nntrainer/pull/4299",
)
def emulated_dot(faulty, weight, x):
    tiles = weight.data.reshape(-1, 4 * 18)
    scales = tiles[:, :8].copy().view("<f2").astype(np.float32)
    # [tile, nibble, vector, pair of bytes, byte]: a vector holds four bytes of each of the four rows.
    values = IQ4_VALUES[plane(tiles[:, 8:], 4, 64)].reshape(-1, 2, 4, 8, 2)
    lanes = np.zeros((len(tiles), 4, 2, 4, 2, 2), np.float32)
    for pair in range(8):
        lanes[:, pair % 4 if faulty else pair // 2, :, :, pair % 2] += values[:, :, :, pair]
    matrix = (scales[..., None] * lanes.reshape(-1, 4, 32)).reshape(weight.shape[0] // 4, -1, 4, 32)
    return product(x, matrix.swapaxes(1, 2).reshape(weight.shape))


@kernel(
    "the row stride is kept in whole 32-bit words, so rows drift by two bytes",
    "Q3_K",
    "misplaced-blocks field-offset miswired-bits ignored-bits not-finite",  # code bytes are read as scales
    report="ROCm/hip-ep/pull/588",
)
def stride_in_words(faulty, weight, x):
    out, size = weight.shape[0], weight.shape[1] // 256 * 110
    stride = size // 4 * 4 if faulty else size
    rows = np.lib.stride_tricks.sliding_window_view(weight.data, size)[::stride][:out]
    return product(x, dequantized(rows.copy(), "Q3_K", weight.shape))


@kernel("x is staged in a buffer of 4,096, whose index wraps round", "Q6_K", "misplaced-blocks activation-values")
def wrapped_staging(faulty, weight, x):
    columns = np.arange(weight.shape[1])
    return product(x[:, columns % 4096 if faulty else columns], decoded(weight))


@kernel(
    "the tile of 16 activations is loaded before the loop, and serves every step",
    "F16",
    "misplaced-blocks activation-values",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1273",
)
def hoisted_tile(faulty, weight, x):
    return product(x[:, np.arange(x.shape[1]) % 16] if faulty else x, decoded(weight))


@kernel(
    "each lane has a row of its own, and the warp still adds its lanes together",
    "IQ4_NL",
    "misplaced-blocks misplaced-rows ignored-bits miswired-bits",
    report="https://github.com/paiml/trueno/issues/180",
)
def reduced_across_rows(faulty, weight, x):
    matrix, (rows, columns) = decoded(weight), weight.shape
    if faulty:
        sources = np.arange(rows)[:, None] // 32 * 32 + np.arange(columns) % 32
        matrix = np.take_along_axis(np.pad(matrix, ((0, -rows % 32), (0, 0))), sources, axis=0)
    return product(x, matrix)


@kernel(
    "a horizontal add leaves a tile's rows in the order 0, 2, 1, 3",
    "Q8_0",
    "misplaced-rows",
    keys='layout = "GGML_4X8"',
)
def unpermuted_lanes(faulty, weight, x):
    tiles = weight.data.reshape(weight.shape[0] // 4, -1, 4 * 34)
    scales = tiles[..., :8].copy().view("<f2").astype(np.float32)
    codes = tiles[..., 8:].view(np.int8).reshape(len(tiles), -1, 4, 4, 8)
    matrix = (scales[:, :, None, :, None] * codes).transpose(0, 3, 1, 2, 4).reshape(weight.shape)
    lanes = product(x, matrix).reshape(len(x), -1, 4)
    return (lanes[..., [0, 2, 1, 3]] if faulty else lanes).reshape(len(x), -1)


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
    "the weight's address lacks the warp's offset, so four warps read the same 16 rows",
    "Q4_K",
    "misplaced-rows misplaced-blocks",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1274",
)
def first_warps_rows(faulty, weight, x):
    rows = np.arange(weight.shape[0])
    return product(x, decoded(weight)[rows // 64 * 64 + rows % 16 if faulty else rows])


@kernel(
    "the shuffle of each 16 rows is undone by the shuffle itself, not by its inverse",
    "MXFP4",
    "misplaced-rows misplaced-blocks",
    keys='layout = "ROW_MAJOR"\nrows_multiple = 16',
    report="https://github.com/ROCm/rocm-libraries/pull/9982",
)
def shuffled_again(faulty, weight, x):
    order = np.arange(weight.shape[0]).reshape(-1, 2, 8).swapaxes(1, 2).ravel()
    return product(x, decoded(weight)[order])[:, order if faulty else np.argsort(order)]


@kernel(
    "one workgroup a row, and at most 65,535 of them",
    "F16",
    "unwritten-rows",
    report="m96-chan/web-xpu-ops/issues/112",
)
def dispatch_limit(faulty, weight, x):
    launched = min(weight.shape[0], 65535) if faulty else weight.shape[0]
    y = np.zeros((len(x), weight.shape[0]), np.float32)
    y[:, :launched] = product(x, decoded(weight)[:launched])
    return y


@kernel(
    "the count of rows below a tile is narrowed to int16 before it is capped",
    "Q4_1",
    "unwritten-rows ignored-bits",
    report="ml-explore/mlx/pull/3631",
)
def short_row_bound(faulty, weight, x):
    rows = np.arange(weight.shape[0])
    left = len(rows) - rows // 32 * 32
    if faulty and len(rows) % 64:
        left = left.astype(np.int16)
    return np.where(rows % 32 < np.minimum(left, 32), product(x, decoded(weight)), np.float32(0))


@kernel(
    "chunks are counted at their aligned size and cut at their raw size, so the last rows are in none",
    "IQ4_NL",
    "unwritten-rows",
    keys='layout = "ROW_MAJOR"\nrows_multiple = 8',
    report="https://github.com/ggml-org/llama.cpp/pull/17526",
)
def miscounted_chunks(faulty, weight, x):
    rows = weight.shape[0]
    raw = -(-rows // 8)
    aligned = -(-raw // 8) * 8
    end = -(-rows // aligned) * (raw if faulty else aligned)
    y = product(x, decoded(weight))
    y[:, -(-end // 8) * 8 :] = 0
    return y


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
    "a workgroup is given 16 rows, and has warps for 8",
    "Q4_0",
    "unwritten-rows",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/678",
)
def too_few_warps(faulty, weight, x):
    y = product(x, decoded(weight))
    y[:, np.arange(weight.shape[0]) % 16 >= (8 if faulty else 16)] = 0
    return y


@kernel(
    "a recorded launch is found by the row's length, and keeps the first weight's count of workgroups",
    "IQ2_XXS",
    "unwritten-rows",
    stateful=True,
)
def replayed_launch(faulty, state, weight, x):
    rows, columns = weight.shape
    workgroups = state.setdefault(columns if faulty else (rows, columns), -(-rows // 4))
    y = product(x, decoded(weight))
    y[:, workgroups * 4 :] = 0
    return y


@kernel(
    "a transpose only relabels the shape, so file order is read as kernel order",
    "Q5_0",
    "wrong-layout",
    report="SKaiNET-developers/SKaiNET/issues/968",
)
def lazy_transpose(faulty, weight, x):
    grid = blocks_of(weight).reshape(weight.shape[0], -1, 22)
    fed = grid if faulty else grid.swapaxes(0, 1)
    rows = fed.reshape(-1, weight.shape[0], 22).swapaxes(0, 1)
    return product(x, dequantized(rows, "Q5_0", weight.shape))


@kernel(
    "the batch path is chosen for an interleave of 4, and the weight is repacked for 8",
    "Q4_0",
    "wrong-layout batch-rows misplaced-blocks miswired-bits",
    keys='layout = "GGML_4X8"',
)
def other_interleave(faulty, weight, x):
    layout = "GGML_4X4" if faulty and len(x) > 3 else "GGML_4X8"
    return product(x, PackedWeight("Q4_0", layout, weight.shape, weight.data.tobytes()).decode())

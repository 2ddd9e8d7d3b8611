"""A fourth set of faults of matmul kernels, in NumPy, with model-labelled names, the most specific first."""

import hashlib

import numpy as np
from parts import (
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

from contract_fixtures import PackedWeight

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the halves of two sub-blocks are added crosswise before their sub-scales are applied",
    "Q4_K",
    "sub-scales miswired-bits",
    report="https://github.com/paiml/aprender/issues/3105",
)
def crosswise_halves(faulty, weight, x):
    blocks = blocks_of(weight)
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    runs = np.arange(16)
    owner = runs // 4 * 2 + runs % 2 if faulty else runs // 2
    matrix = spread(half(blocks, 0) * scales[:, owner], 16) * plane(blocks[:, 16:], 4, 32)
    return product(x, (matrix - spread(half(blocks, 2) * mins, 32)).reshape(weight.shape))


@kernel(
    "the path for one row splits codes from scales in place, and the batch path reads whole blocks",
    "Q8_0",
    "changed-by-use",
    report="https://github.com/ggml-org/llama.cpp/pull/21638",
    stateful=True,
)
def split_in_place(faulty, state, weight, x):
    if len(x) > 1:
        return product(x, decoded(weight))
    data = weight.data if faulty else weight.data.copy()
    blocks = data.reshape(-1, 34)
    if not (faulty and hashlib.sha256(data).digest() in state):
        data[:] = np.concatenate([blocks[:, 2:].ravel(), blocks[:, :2].ravel()])
        state[hashlib.sha256(data).digest()] = True
    codes, scales = np.split(data, [32 * len(blocks)])
    matrix = half(scales.reshape(-1, 2), 0) * codes.view(np.int8).reshape(-1, 32)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "every row of the batch is stored in the output's first row",
    "TQ1_0",
    "batch-rows",
    report="https://github.com/microsoft/BitNet/pull/521",
)
def one_output_row(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty:
        y[0] = y[-1]
        y[1:] = 0
    return y


@kernel(
    "in batches of up to four, a device's share of the rows is also taken as the output's stride",
    "Q5_K",
    "batch-rows misplaced-rows",
    report="https://github.com/ggml-org/llama.cpp/pull/5386",
)
def share_as_stride(faulty, weight, x):
    sums = product(x, decoded(weight))
    if len(x) > 4:
        return sums
    share = -(-weight.shape[0] // 2)
    stride = share if faulty else weight.shape[0]
    y = np.zeros_like(sums)
    for index, row in enumerate(sums):
        y.reshape(-1)[index * stride : index * stride + share] = row[:share]
    y[:, share:] = sums[:, share:]
    return y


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
    "the last half tile is run whole, so the tile before meets the next row of x",
    "Q4_1",
    "batch-rows ragged-edge misplaced-blocks",
    report="https://github.com/ml-explore/mlx/issues/3887",
)
def whole_last_tile(faulty, weight, x):
    matrix = decoded(weight)
    y = product(x, matrix)
    if faulty and len(x) > 1 and weight.shape[1] > 64 and weight.shape[1] % 64:
        y[:-1] += product(x[1:, :32], matrix[:, -64:-32])
    return y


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
    "activations are narrowed by packs that work lane by lane, and are not put back in order",
    "Q8_0",
    "code-order activation-values miswired-bits misplaced-blocks",
    report="https://github.com/openxla/xla/issues/17800",
)
def lane_order(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    if faulty:
        codes = codes.reshape(len(x), -1, 4, 2, 4).swapaxes(2, 3).reshape(codes.shape)
    return product(codes * scales, decoded(weight))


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
    "the four-bit kernel is a copy of a three-bit one, with its shift and mask",
    "IQ4_NL",
    "miswired-bits ignored-bits",
    report="https://github.com/Pushkinist/rMLX/issues/227",
)
def three_bit_unpacking(faulty, weight, x):
    blocks = blocks_of(weight)
    width = 3 if faulty else 4
    words = blocks[:, 2:].copy().view("<u4")[..., None]
    codes = words >> np.arange(8, dtype=np.uint32) * width & (1 << width) - 1
    codes = codes.reshape(-1, 16, 2).swapaxes(1, 2).reshape(-1, 32)
    return product(x, (half(blocks, 0) * IQ4_VALUES[codes]).reshape(weight.shape))


@kernel(
    "a block is taken to have 18 bytes and no fifth bits",
    "Q5_0",
    "wrong-format misplaced-blocks field-offset miswired-bits ignored-bits not-finite",
    report="https://github.com/cisco-ai-defense/defenseclaw/pull/679",
)
def short_blocks(faulty, weight, x):
    if not faulty:
        return product(x, decoded(weight))
    return product(x, dequantized(weight.data[: len(weight.data) // 22 * 18], "Q4_0", weight.shape))


@kernel("x is staged in a buffer of 4,096, whose index wraps round", "Q6_K", "misplaced-blocks activation-values")
def wrapped_staging(faulty, weight, x):
    columns = np.arange(weight.shape[1])
    return product(x[:, columns % 4096 if faulty else columns], decoded(weight))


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


@kernel(
    "the activations' peak is their greatest value, and negative ones saturate",
    "Q3_K",
    "activation-scale activation-values not-linear",
)
def signed_maximum(faulty, weight, x):
    runs = x.reshape(len(x), -1, 256)
    scales = (runs if faulty else np.abs(runs)).max(axis=2, keepdims=True, initial=0) / 127
    return product(np.clip(np.rint(runs * reciprocal(scales)), -128, 127) * scales, decoded(weight))


@kernel("uploads are cached by a weight's shape and its first 64 bytes", "IQ4_XS", "stale-weight", stateful=True)
def cached_by_prefix(faulty, state, weight, x):
    key = weight.shape, weight.data[: 64 if faulty else None].tobytes()
    if state.get("key") != key:
        state.update(key=key, matrix=decoded(weight))
    return product(x, state["matrix"])


@kernel(
    "the batch path is chosen for an interleave of 4, and the weight is repacked for 8",
    "Q4_0",
    "wrong-layout batch-rows misplaced-blocks miswired-bits",
    keys='layout = "GGML_4X8"',
)
def other_interleave(faulty, weight, x):
    layout = "GGML_4X4" if faulty and len(x) > 3 else "GGML_4X8"
    return product(x, PackedWeight("Q4_0", layout, weight.shape, weight.data.tobytes()).decode())


@kernel("the grid's index keeps one of its two high bits", "IQ2_S", "high-bits ignored-bits")
def narrow_index_mask(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 66:74] &= 0x55
    return product(x, dequantized(blocks, "IQ2_S", weight.shape))


@kernel("two digits of a table's entry are exchanged, so 53 is 35", "IQ4_NL", "codebook code-values")
def mistyped_entry(faulty, weight, x):
    blocks = blocks_of(weight)
    table = np.where(IQ4_VALUES == 53, 35, IQ4_VALUES) if faulty else IQ4_VALUES
    return product(x, (half(blocks, 0) * table[plane(blocks[:, 2:], 4, 16)]).reshape(weight.shape))

"""A sixth set of faults of matmul kernels, in NumPy, with model-labelled names, the most specific first."""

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
    signed_peak,
    spread,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the tile of 16 activations is loaded before the loop, and serves every step",
    "F16",
    "misplaced-blocks activation-values",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1273",
)
def hoisted_tile(faulty, weight, x):
    return product(x[:, np.arange(x.shape[1]) % 16] if faulty else x, decoded(weight))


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
    "the launch spreads the batch along one axis, and the shader takes its batch row from another",
    "Q5_K",
    "batch-rows unwritten-rows",
    report="https://github.com/anthony-chaudhary/fak/issues/11803",
)
def batch_on_other_axis(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty:
        y[1:] = 0
    return y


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


@kernel("the masks that pick a byte's eight signs are listed from the highest down", "IQ3_S", "miswired-bits")
def reversed_sign_masks(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 74:106] = np.packbits(np.unpackbits(blocks[:, 74:106], axis=1), axis=1, bitorder="little")
    return product(x, dequantized(blocks, "IQ3_S", weight.shape))


@kernel(
    "each row of the batch is rounded with its own scale, and the last row's is applied to all",
    "TQ2_0",
    "activation-scale batch-rows activation-values not-linear",
)
def last_rows_scale(faulty, weight, x):
    codes, scales = int8_blocks(x, x.shape[1])
    return product(codes * (scales[-1] if faulty else scales), decoded(weight))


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
    "activations are lifted by 128 to be unsigned, and 127 times the weights' sum is taken off",
    "Q5_0",
    "activation-values activation-rounding not-linear wrong-offset",
)
def short_compensation(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    return product((codes + 128 - (127 if faulty else 128)) * scales, decoded(weight))


@kernel(
    "the table is loaded into the low half of a vector, and the high half looks its codes up in zeros",
    "IQ4_XS",
    "ignored-bits codebook",
)
def table_in_one_lane(faulty, weight, x):
    blocks = blocks_of(weight)
    scales = half(blocks, 0) * (plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1) - 32)
    tables = np.stack([IQ4_VALUES, np.zeros_like(IQ4_VALUES) if faulty else IQ4_VALUES])
    values = tables[np.arange(256) // 16 % 2, plane(blocks[:, 8:], 4, 16)]
    return product(x, (spread(scales, 32) * values).reshape(weight.shape))


@kernel(
    "nibbles are multiplied in a byte's top half, and the path for four batch rows does not divide by 16",
    "Q4_0",
    "batch-rows constant-factor wrong-scale code-values",
    keys='layout = "GGML_4X4"',
)
def undivided_tiles(faulty, weight, x):
    tiles = weight.data.reshape(-1, 72)
    scales = tiles[:, :8].copy().view("<f2").astype(np.float32)[..., None]
    packed = tiles[:, 8:].reshape(-1, 4, 4, 4).swapaxes(1, 2).reshape(-1, 4, 16)
    values = scales * np.concatenate([packed << 4, packed & 0xF0], axis=2).view(np.int8)
    y = product(x, values.reshape(weight.shape[0] // 4, -1, 4, 32).swapaxes(1, 2).reshape(weight.shape))
    y[len(x) // 4 * 4 if faulty else 0 :] /= 16
    return y

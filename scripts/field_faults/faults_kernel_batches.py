"""Faults of kernels with several rows of activations, and at the end of a row."""

import numpy as np
from listing import listed
from parts import FP4_VALUES, blocks_of, decoded, half, int8_blocks, plane, product

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the pointer to the activations' scales does not advance with the batch",
    "Q2_K",
    "batch-rows activation-scale activation-values",
)
def first_rows_scales(faulty, weight, x):
    codes, scales = int8_blocks(x, 256)
    return product(codes * (scales[:1] if faulty else scales), decoded(weight))


@kernel("the batch's remainder after tiles of 8 is read from the start of x", "BF16", "batch-rows activation-values")
def remainder_from_start(faulty, weight, x):
    tiled = len(x) // 8 * 8
    remainder = x[: len(x) - tiled] if faulty else x[tiled:]
    return product(np.vstack([x[:tiled], remainder]), decoded(weight))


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
    "rows of activations are padded to 128, and read as if they were packed",
    "Q5_0",
    "batch-rows activation-values misplaced-blocks",
    report="vllm-project/vllm/pull/56480",
)
def packed_stride(faulty, weight, x):
    length = weight.shape[1]
    staged = np.pad(x, ((0, 0), (0, -length % 128)))
    rows = staged.reshape(-1)[: x.size].reshape(x.shape) if faulty else staged[:, :length]
    return product(rows, decoded(weight))


@kernel(
    "a tile of two rows by two batch rows is stored transposed",
    "Q8_0",
    "batch-rows misplaced-rows activation-values",
)
def transposed_tile(faulty, weight, x):
    y = product(x, decoded(weight))
    if faulty and len(x) % 2 == 0 and weight.shape[0] % 2 == 0:
        return y.reshape(len(x) // 2, 2, -1, 2).swapaxes(1, 3).reshape(y.shape)
    return y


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
    "the bias of unsigned trits is taken off with the sums of the first row in each four of the batch",
    "TQ2_0",
    "batch-rows wrong-offset not-linear",
)
def shared_sums(faulty, weight, x):
    sums = x.reshape(len(x), -1, 256).sum(axis=2, dtype=np.float64)
    used = sums[np.arange(len(x)) // 4 * 4] if faulty else sums
    scales = half(blocks_of(weight), 64).reshape(weight.shape[0], -1)
    return product(x, decoded(weight)) + product(sums - used, scales)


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

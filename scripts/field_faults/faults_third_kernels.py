"""A third set of faults of matmul kernels, in NumPy, with model-labelled names."""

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
    spread,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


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
    "a block's products of unsigned trits are folded in int16",
    "TQ2_0",
    "overflow not-linear",
    report="microsoft/BitNet/issues/629",
)
def folded_in_int16(faulty, weight, x):
    blocks, out = blocks_of(weight), weight.shape[0]
    trits = plane(blocks[:, :64], 2, 32).reshape(out, -1, 256).astype(np.float32)
    codes, scales = (part.swapaxes(0, 1) for part in int8_blocks(x, 256))
    dots = (codes @ trits.transpose(1, 2, 0)).astype(np.int32)
    if faulty:
        dots = dots.astype(np.int16)
    terms = (dots - codes.sum(axis=2, keepdims=True, dtype=np.float64)) * scales
    return (terms * half(blocks, 64).reshape(out, -1).T[:, None]).sum(axis=0).astype(np.float32)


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
    "the fp8 scale is shifted into a wider float, and its exponent keeps the old bias",
    "NVFP4",
    "constant-factor wrong-scale sub-scales subnormal-scale miswired-bits",
    report="vllm-project/vllm/pull/47315",
)
def unbiased_exponent(faulty, weight, x):
    blocks = weight.data.reshape(-1, 36)
    shifted = (blocks[:, :4].astype(np.uint32) << 20).view(np.float32).astype(np.float64)
    scales = shifted if faulty else shifted * 2.0**120
    return product(x, (spread(scales / 2, 16) * FP4_VALUES[plane(blocks[:, 4:], 4, 8)]).reshape(weight.shape))


@kernel(
    "a block's sum of activations is stored as int16, and still read as bf16",
    "Q5_1",
    "wrong-offset not-finite not-linear ignored-bits miswired-bits",
    report="ikawrakow/ik_llama.cpp/pull/540",
)
def sums_read_as_floats(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    stored = codes.sum(axis=2, keepdims=True).astype(np.int16)
    sums = (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if faulty else stored * scales
    values = plane(blocks[:, 8:], 4, 16) + 16 * plane(blocks[:, 4:8], 1, 1)
    scaled = (half(blocks, 0) * values).reshape(weight.shape)
    return product(codes * scales, scaled) + product(sums, half(blocks, 2).reshape(len(scaled), -1))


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
    "the split-K workspace is cleared only when it is allocated",
    "Q6_K",
    "accumulates stale-activations unwritten-memory not-linear",
    report="ROCm/composable_kernel/pull/2697",
    stateful=True,
)
def reused_workspace(faulty, state, weight, x):
    matrix, size = decoded(weight), len(x) * weight.shape[0]
    if weight.shape[1] < 1024:
        return product(x, matrix)
    if not faulty or len(state.get("workspace", ())) < size:
        state["workspace"] = np.zeros(size, np.float32)
    sums, middle = state["workspace"][:size].reshape(len(x), -1), weight.shape[1] // 512 * 256
    sums += product(x[:, :middle], matrix[:, :middle])
    sums += product(x[:, middle:], matrix[:, middle:])
    return sums.copy()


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
    "the variant for long rows is built with the template's default table",
    "MXFP4",
    "codebook code-values miswired-bits",
    report="bitsandbytes-foundation/bitsandbytes/pull/1160",
)
def default_table(faulty, weight, x):
    blocks = blocks_of(weight)
    table = IQ4_VALUES if faulty and weight.shape[1] >= 4096 else FP4_VALUES
    scales = 2 ** (blocks[:, :1].astype(np.float64) - 128)
    return product(x, (scales * table[plane(blocks[:, 1:], 4, 16)]).reshape(weight.shape))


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


@kernel(
    "the sub-scale is taken from the high nibble, and the sub-min from the low",
    "Q2_K",
    "sub-scales wrong-scale wrong-offset miswired-bits",
)
def exchanged_nibbles(faulty, weight, x):
    blocks = blocks_of(weight)
    low, high = blocks[:, :16] & 15, blocks[:, :16] >> 4
    subs, mins = (high, low) if faulty else (low, high)
    matrix = spread(half(blocks, 80) * subs, 16) * plane(blocks[:, 16:80], 2, 32) - spread(half(blocks, 82) * mins, 16)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the eighth sign is left clear, not made from the parity of seven", "IQ2_XS", "codebook code-values miswired-bits"
)
def no_parity_sign(faulty, weight, x):
    gguf.quants.IQ2_XS.init_grid()
    blocks = blocks_of(weight)
    words = blocks[:, 2:66].copy().view("<u2")
    signs = plane((words >> 9).astype(np.uint8), 1, 1).reshape(-1, 32, 8)
    if not faulty:
        signs[..., 7] = signs.sum(axis=2) % 2
    values = gguf.quants.IQ2_XS.grid.reshape(512, 8)[words & 511] * (1 - 2 * signs)
    scales = half(blocks, 0) * (1 + 2 * plane(blocks[:, 66:], 4, 1)) / 8
    return product(x, (spread(scales, 16) * values.reshape(-1, 256)).reshape(weight.shape))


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
    "a pipelined loop's last step keeps the scale of the block before",
    "IQ3_S",
    "wrong-scale ignored-bits miswired-bits",
)
def stale_last_scale(faulty, weight, x):
    grid = blocks_of(weight).reshape(weight.shape[0], -1, 110).copy()
    if faulty and grid.shape[1] > 1:
        grid[:, -1, :2] = grid[:, -2, :2]
    return product(x, dequantized(grid, "IQ3_S", weight.shape))


@kernel(
    "the length check counts only the codes' bytes, and the upload is filled with zeros",
    "Q4_K",
    "no-refusal",
    keys='layout = "ROW_MAJOR"\nguards = true',
)
def lenient_length(faulty, weight, x):
    if weight.shape[1] % 256:
        raise ValueError("a row is not a whole number of blocks")
    count = weight.shape[0] * weight.shape[1] // 256
    if len(weight.data) < count * (128 if faulty else 144):
        raise ValueError("the buffer is too short")
    uploaded = np.pad(weight.data, (0, count * 144 - len(weight.data)))
    return product(x, dequantized(uploaded, "Q4_K", weight.shape))

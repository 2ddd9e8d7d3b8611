"""Faults of matmul kernels, in NumPy, with model-labelled names."""

import numpy as np
from parts import (
    block_sizes,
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
    "a loop over pairs of blocks has no tail",
    "MXFP4",
    "dropped-blocks ignored-bits unwritten-rows",  # a row of one block gives nothing at all
    report="ggml-org/llama.cpp/issues/29131",
)
def pairs_without_tail(faulty, weight, x):
    end = weight.shape[1] // 64 * 64 if faulty else weight.shape[1]
    return x[:, :end].astype(np.float64) @ decoded(weight)[:, :end].T


@kernel(
    "the sum of a block of activations is kept in fp16",
    "Q4_1",
    "overflow activation-range not-finite wrong-offset undeclared-rounding",
    keys='layout = "ROW_MAJOR"\nactivation_range = [0.01, 10000]',
    report="ggml-org/llama.cpp/pull/21652",
)
def half_block_sums(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    sums = codes.sum(axis=2, keepdims=True) * scales
    if faulty:
        sums = sums.astype(np.float16)
    scaled = (half(blocks, 0) * plane(blocks[:, 4:], 4, 16)).reshape(weight.shape)
    return product(codes * scales, scaled) + product(sums, half(blocks, 2).reshape(len(scaled), -1))


@kernel(
    "the zero point's sum lacks the activations' scale",
    "Q4_0",
    "wrong-offset not-linear",
    report="kekzl/imp/pull/722",
)
def unscaled_zero_point(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    sums = codes.sum(axis=2, keepdims=True) * (1 if faulty else scales)
    scaled = (half(blocks, 0) * plane(blocks[:, 2:], 4, 16)).reshape(weight.shape)
    return product(codes * scales, scaled) - 8 * product(sums, half(blocks, 0).reshape(len(scaled), -1))


@kernel(
    "quantized activations are cached by address and count",
    "Q4_K",
    "stale-activations activation-values",
    report="paiml/aprender/issues/3727",
    stateful=True,
)
def cached_activations(faulty, state, weight, x):
    key = (x.ctypes.data, x.size)
    if not faulty or state.get("key") != key:
        codes, scales = int8_blocks(x, 256)
        state.update(key=key, x=codes * scales)
    return product(state["x"].reshape(x.shape), decoded(weight))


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
    "sub-scales and sub-mins are unpacked as one stream of six-bit numbers",
    "Q4_K",
    "sub-scales wrong-scale wrong-offset miswired-bits field-offset",
    report="paiml/aprender/pull/2141",
)
def six_bit_stream(faulty, weight, x):
    blocks = blocks_of(weight)
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    if faulty:
        stream = plane(blocks[:, 4:16], 1, 1).reshape(-1, 16, 6) @ (1 << np.arange(6))
        scales, mins = stream[:, :8], stream[:, 8:]
    matrix = spread(half(blocks, 0) * scales, 32) * plane(blocks[:, 16:], 4, 32) - spread(half(blocks, 2) * mins, 32)
    return product(x, matrix.reshape(weight.shape))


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
    "the fp16 scale is widened by a shift, as bf16",
    "Q4_0",
    "wrong-float-codec wrong-scale subnormal-scale miswired-bits not-finite",
    report="1bit-MONSTER/1bit-MONSTER/issues/677",
)
def shifted_scale(faulty, weight, x):
    blocks = blocks_of(weight)
    shifted = (blocks[:, :2].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    matrix = (shifted if faulty else half(blocks, 0)) * (plane(blocks[:, 2:], 4, 16) - 8)
    return product(x, matrix.reshape(weight.shape))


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


@kernel("int8 sub-scales are loaded as unsigned", "Q6_K", "scale-sign sub-scales wrong-scale miswired-bits")
def unsigned_sub_scales(faulty, weight, x):
    blocks = blocks_of(weight)
    subs = blocks[:, 192:208].view(np.uint8 if faulty else np.int8)
    values = plane(blocks[:, :128], 4, 64) + 16 * plane(blocks[:, 128:192], 2, 32) - 32
    return product(x, (spread(half(blocks, 208) * subs, 16) * values).reshape(weight.shape))


@kernel(
    "activations are cast to int8 without rounding",
    "Q5_K",
    "activation-rounding activation-values undeclared-rounding",
)
def truncated_activations(faulty, weight, x):
    codes, scales = int8_blocks(x, 256, np.trunc if faulty else np.rint)
    return product(codes * scales, decoded(weight))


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


@kernel("decoded weights are cached by address and shape", "IQ2_XS", "stale-weight", stateful=True)
def cached_weights(faulty, state, weight, x):
    key = (weight.data.ctypes.data, weight.shape)
    if not faulty or key not in state:
        state[key] = decoded(weight)
    return product(x, state[key])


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


@kernel("the upper half's fifth bit is shifted by 16, not 12", "Q5_1", "high-bits ignored-bits miswired-bits")
def fifth_bit_shift(faulty, weight, x):
    blocks = blocks_of(weight)
    qh, lane = blocks[:, 4:8].copy().view("<u4"), np.arange(16, dtype=np.uint32)
    high = np.hstack([qh >> lane << 4, qh >> lane + (16 if faulty else 12)]) & 16
    matrix = half(blocks, 0) * (plane(blocks[:, 8:], 4, 16) + high) + half(blocks, 2)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the kernel is chosen by block size, so IQ4_NL runs as Q4_0",
    "IQ4_NL",
    "wrong-format codebook code-values miswired-bits",
)
def chosen_by_size(faulty, weight, x):
    by_size = {block_sizes(name): name for name in ("IQ4_NL", "Q4_0", "Q8_0")}
    format = by_size[block_sizes(weight.format)] if faulty else weight.format
    return product(x, dequantized(weight.data, format, weight.shape))


@kernel("an f32 product runs on tensor cores in TF32", "F32", "undeclared-rounding ignored-bits")
def tensor_float(faulty, weight, x):
    def operand(values):
        return (values.view(np.uint32) & 0xFFFFE000).view(np.float32) if faulty else values

    return product(operand(x), operand(decoded(weight)))

"""A third set of faults of decoders and layout converters, with model-labelled names."""

import gguf
import numpy as np
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    block_sizes,
    blocks_of,
    decoded,
    dequantized,
    half,
    listed,
    plane,
    six_bit_pairs,
    spread,
)

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "the type ids of Q5_0 and Q8_0 are exchanged",
    "Q8_0",
    "wrong-format misplaced-blocks field-offset miswired-bits ignored-bits not-finite",  # codes are read as scales
    report="chrishayuk/larql/pull/412",
)
def exchanged_ids(faulty, weight):
    formats = {6: "Q8_0", 8: "Q5_0"} if faulty else {6: "Q5_0", 8: "Q8_0"}
    format = formats[gguf.GGMLQuantizationType[weight.format]]
    return dequantized(weight.data[: len(blocks_of(weight)) * block_sizes(format)[1]], format, weight.shape)


@decoder(
    "the index of the codes lacks the sub-block, so all eight read the first one's",
    "IQ4_XS",
    "misplaced-blocks field-offset ignored-bits miswired-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/153",
)
def no_group_term(faulty, weight):
    blocks = blocks_of(weight)
    subs = plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1) - 32
    places = 8 + np.arange(128) % (16 if faulty else 128)
    return (spread(half(blocks, 0) * subs, 32) * IQ4_VALUES[plane(blocks[:, places], 4, 16)]).reshape(weight.shape)


@decoder(
    "FP4 codes with an exponent of zero get a leading one",
    "MXFP4",
    "codebook code-values miswired-bits",
    report="tile-ai/tilelang/issues/2704",
)
def normal_zero(faulty, weight):
    blocks, codes = blocks_of(weight), np.arange(16)
    exponent, mantissa = codes >> 1 & 3, codes & 1
    sizes = (1 + mantissa / 2) * 2.0 ** (exponent - 1)
    if not faulty:
        sizes = np.where(exponent == 0, mantissa / 2, sizes)
    table = np.where(codes & 8, -sizes, sizes).astype(np.float32)
    return np.ldexp(table[plane(blocks[:, 1:], 4, 16)], blocks[:, :1].astype(np.int32) - 127).reshape(weight.shape)


@decoder(
    "fp16 results are written into a buffer that is read as bf16",
    "Q5_0",
    "wrong-float-codec not-linear miswired-bits",
    keys='layout = "ROW_MAJOR"\nprecision = "f16"',
    report="vllm-project/vllm/pull/30090",
)
def results_as_bf16(faulty, weight):
    written = decoded(weight).astype(np.float16)
    return (written.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if faulty else written.astype(np.float32)


@decoder(
    "fp8 scales with the top exponent all saturate to 448",
    "NVFP4",
    "wrong-scale sub-scales ignored-bits miswired-bits overflow",
    report="tile-ai/tilelang-metax/pull/140",
)
def lost_top_binade(faulty, weight):
    blocks = weight.data.reshape(-1, 36)
    exponent, mantissa = (blocks[:, :4] >> 3).astype(np.int32), (blocks[:, :4] & 7).astype(np.float32)
    scales = np.where(exponent != 0, np.ldexp(8 + mantissa, exponent - 10), mantissa / 512)
    if faulty:
        scales[exponent == 15] = 448
    return (spread(scales / 2, 16) * FP4_VALUES[plane(blocks[:, 4:], 4, 8)]).reshape(weight.shape)


@decoder(
    "bf16 weights are converted by way of fp16",
    "BF16",
    "undeclared-rounding overflow not-finite ignored-bits",
)
def through_half(faulty, weight):
    values = decoded(weight)
    return values.astype(np.float16).astype(np.float32) if faulty else values


@decoder("a byte's bits are unpacked from the highest down", "Q1_0", "code-order miswired-bits misplaced-blocks")
def highest_bit_first(faulty, weight):
    blocks = weight.data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="big" if faulty else "little")
    return np.where(bits, half(blocks, 0), -half(blocks, 0)).reshape(weight.shape)


@decoder(
    "the min is added, as in Q5_1, and not taken off",
    "Q5_K",
    "wrong-offset scale-sign sub-scales miswired-bits",
)
def added_min(faulty, weight):
    blocks = blocks_of(weight)
    subs, mins = six_bit_pairs(blocks[:, 4:16])
    codes = plane(blocks[:, 48:], 4, 32) + 16 * plane(blocks[:, 16:48], 1, 32)
    scaled, offsets = spread(half(blocks, 0) * subs, 32) * codes, spread(half(blocks, 2) * mins, 32)
    return (scaled + offsets if faulty else scaled - offsets).reshape(weight.shape)


@decoder(
    "the half that is added to a sub-scale is lost in integer arithmetic",
    "IQ3_XXS",
    "sub-scales wrong-scale miswired-bits ignored-bits",  # a sub-scale of 0 hides its codes
)
def lost_half(faulty, weight):
    gguf.quants.IQ3_XXS.init_grid()
    blocks = blocks_of(weight)
    words = blocks[:, 66:].copy().view("<u4")
    sevens = (words[..., None] >> np.uint32([0, 7, 14, 21]) & 127).reshape(-1, 32)
    signs = 1 - 2 * plane(np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[sevens], 1, 1)
    sizes = gguf.quants.IQ3_XXS.grid.reshape(256, 4)[blocks[:, 2:66]].reshape(-1, 256)
    odd = (2 * (words >> 28) + 1).astype(np.float32)
    subs = odd // 2 if faulty else odd / 2
    return (spread(half(blocks, 0) * subs / 2, 32) * sizes * signs).reshape(weight.shape)


@converter(
    "a transpose in squares of 4 by 4 blocks leaves out the partial squares",
    "TQ1_0",
    "dropped-blocks unwritten-rows ignored-bits",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def whole_squares_only(faulty, weight):
    grid = blocks_of(weight).reshape(weight.shape[0], -1, 54)
    rows, columns = (length // 4 * 4 if faulty else length for length in grid.shape[:2])
    target = np.zeros((grid.shape[1], grid.shape[0], 54), np.uint8)
    target[:columns, :rows] = grid[:rows, :columns].swapaxes(0, 1)
    return target.tobytes()


def joined(tiles, fields):
    """The bytes of `[tiles, rows, bytes]`, with each field `(start, end, width)` interleaved by its width."""
    parts = [
        tiles[..., start:end].reshape(*tiles.shape[:2], -1, width).swapaxes(1, 2).reshape(len(tiles), -1)
        for start, end, width in fields
    ]
    return np.hstack(parts).tobytes()


@converter(
    "the repacker keeps the file's order of fields, with the scales last",
    "Q6_K",
    "wrong-layout field-offset misplaced-blocks miswired-bits not-finite",  # code bytes are read as scales
    keys='layout = "GGML_8X8"',
)
def fields_in_file_order(faulty, weight):
    tiles = blocks_of(weight).reshape(weight.shape[0] // 8, 8, -1, 210).swapaxes(1, 2).reshape(-1, 8, 210)
    fields = [(208, 210, 2), (192, 208, 1), (0, 128, 8), (128, 192, 8)]
    return joined(tiles, sorted(fields) if faulty else fields)


@converter(
    "a tile takes one row from each quarter of the weight, not four neighbours",
    "MXFP4",
    "misplaced-rows wrong-layout misplaced-blocks",
    keys='layout = "GGML_4X4"',
)
def strided_rows(faulty, weight):
    rows, groups = weight.data.reshape(weight.shape[0], -1, 17), weight.shape[0] // 4
    grid = rows.reshape(4, groups, -1, 17).swapaxes(0, 1) if faulty else rows.reshape(groups, 4, -1, 17)
    return joined(grid.swapaxes(1, 2).reshape(-1, 4, 17), [(0, 1, 1), (1, 17, 4)])

"""A fourth set of faults of decoders and converters, with model-labelled names, the most specific first."""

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

from contract_fixtures import PackedWeight

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "the index of a sub-scale's byte is not halved, and runs into the next block",
    "IQ3_S",
    "sub-scales miswired-bits ignored-bits field-offset",
    report="https://github.com/ggml-org/llama.cpp/pull/15862",
)
def unhalved_index(faulty, weight):
    blocks = blocks_of(weight).copy()
    following = np.vstack([blocks[1:, :4], np.zeros((1, 4), np.uint8)])
    reachable = np.hstack([blocks[:, 106:], following])
    chosen = reachable[:, np.arange(8) // (1 if faulty else 2)]
    blocks[:, 106:] = chosen[:, 0::2] & 15 | chosen[:, 1::2] & 240
    return dequantized(blocks, "IQ3_S", weight.shape)


@decoder(
    "a byte's four codes are taken 16 apart, not as neighbours",
    "Q2_0",
    "code-order miswired-bits",
    report="https://github.com/ModelCloud/GPTQModel/pull/3058",
)
def codes_a_run_apart(faulty, weight):
    blocks = weight.data.reshape(-1, 18)
    return (half(blocks, 0) * (plane(blocks[:, 2:], 2, 16 if faulty else 1) - 1)).reshape(weight.shape)


@decoder(
    "a factor of 1/16 is folded into the scale by lowering its exponent field",
    "Q8_0",
    "subnormal-scale wrong-scale",
    report="https://github.com/kekzl/imp/pull/808",
)
def lowered_exponent(faulty, weight):
    blocks = blocks_of(weight)
    scale = half(blocks, 0) / 16
    if faulty:
        bits = blocks[:, :2].copy().view("<u2")
        exponent = bits >> 10 & 31
        lowered = np.where(exponent > 4, bits - (4 << 10), np.where(exponent == 0, bits, 0))
        scale = lowered.astype("<u2").view("<f2").astype(np.float32)
    return (scale * blocks[:, 2:].view(np.int8) * 16).reshape(weight.shape)


@decoder(
    "nibbles are made two's complement, and widened without their sign",
    "Q4_0",
    "code-values miswired-bits",
    report="https://github.com/onnxruntime/onnxruntime-qnn/pull/728",
)
def unextended_nibbles(faulty, weight):
    blocks = blocks_of(weight)
    codes = plane(blocks[:, 2:] ^ 0x88, 4, 16)
    if not faulty:
        codes = codes << 12 >> 12
    return (half(blocks, 0) * codes).reshape(weight.shape)


@decoder(
    "the table that widens fp16 is used before it is filled",
    "IQ4_NL",
    "wrong-scale ignored-bits constant-factor",
    report="https://github.com/ggml-org/ggml/pull/77",
)
def empty_half_table(faulty, weight):
    table = np.zeros(1 << 16, np.float32)
    if not faulty:
        table[:] = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    blocks = blocks_of(weight)
    scale = table[blocks[:, :2].copy().view("<u2")]
    return (scale * IQ4_VALUES[plane(blocks[:, 2:], 4, 16)]).reshape(weight.shape)


@decoder(
    "nibbles come out in pairs, and each takes the fifth bit of the place where it lands",
    "Q5_1",
    "miswired-bits code-order",
    report="https://github.com/paiml/aprender/pull/1656",
)
def paired_nibbles(faulty, weight):
    blocks = blocks_of(weight)
    codes = plane(blocks[:, 8:], 4, 1 if faulty else 16) + 16 * plane(blocks[:, 4:8], 1, 1)
    return (half(blocks, 0) * codes + half(blocks, 2)).reshape(weight.shape)


@decoder(
    "one sub-scale serves 32 elements, and every second is passed over", "Q6_K", "sub-scales ignored-bits miswired-bits"
)
def every_second_sub_scale(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 193:208:2] = blocks[:, 192:208:2]
    return dequantized(blocks, "Q6_K", weight.shape)


@decoder(
    "the last four sub-mins take their top bits from the sub-scales' bytes",
    "Q4_K",
    "sub-scales miswired-bits ignored-bits wrong-offset",
)
def borrowed_top_bits(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 8:12] = blocks[:, 8:12] & 63 | blocks[:, 4:8] & 192
    return dequantized(blocks, "Q4_K", weight.shape)


@decoder(
    "the mask of the fifth bits moves by one for each 64 elements, not by two",
    "Q5_K",
    "high-bits miswired-bits ignored-bits",
)
def slow_mask(faulty, weight):
    blocks = blocks_of(weight)
    sub_blocks = np.arange(8)
    bit = sub_blocks // 2 * (1 if faulty else 2) + sub_blocks % 2
    fifth = plane(blocks[:, 16:48], 1, 32).reshape(-1, 8, 32)[:, bit].reshape(-1, 256)
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    codes = plane(blocks[:, 48:], 4, 32) + 16 * fifth
    return (spread(half(blocks, 0) * scales, 32) * codes - spread(half(blocks, 2) * mins, 32)).reshape(weight.shape)


@decoder("the power of two is made by an integer shift, so scales below one are zero", "MXFP4", "wrong-scale")
def shifted_one(faulty, weight):
    blocks = blocks_of(weight)
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127)
    if faulty:
        scale = np.floor(scale)
    return (scale / 2 * FP4_VALUES[plane(blocks[:, 1:], 4, 16)]).reshape(weight.shape)


@decoder(
    "the scale and the min are declared in the other order",
    "Q2_K",
    "field-offset miswired-bits wrong-scale wrong-offset",
)
def exchanged_scale_and_min(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 80:] = blocks[:, [82, 83, 80, 81]]
    return dequantized(blocks, "Q2_K", weight.shape)


@decoder(
    "the length is checked against a count of blocks that is rounded down",
    "Q4_1",
    "no-refusal",
    keys='layout = "ROW_MAJOR"\nguards = true',
)
def rounded_length_check(faulty, weight):
    rows, columns = weight.shape
    whole = columns // 32 * 32
    size = rows * whole // 32 * 20
    if len(weight.data) < size or (whole != columns and not faulty):
        raise ValueError("the buffer does not hold whole rows")
    result = np.zeros(weight.shape, np.float32)
    if whole:
        result[:, :whole] = dequantized(weight.data[:size], "Q4_1", (rows, whole))
    return result


@decoder(
    "results go through fp16 on their way to a float32 buffer", "IQ2_XXS", "undeclared-rounding overflow not-finite"
)
def through_half(faulty, weight):
    return decoded(weight).astype(np.float16 if faulty else np.float32).astype(np.float32)


def grid_of(weight):
    return weight.data.reshape(weight.shape[0], -1, block_sizes(weight.format)[1])


def tiles_of(weight, layout, rows):
    """The rightly repacked weight, one tile to a row."""
    repacked = PackedWeight(weight.format, "ROW_MAJOR", weight.shape, weight.data.tobytes()).to_layout(layout)
    return repacked.data.reshape(-1, rows * block_sizes(weight.format)[1]).copy()


@converter(
    "the repacker is copied from Q4_0's, and keeps its xor",
    "IQ4_NL",
    "code-values miswired-bits wrong-layout",
    keys='layout = "GGML_4X4"',
)
def inherited_xor(faulty, weight):
    tiles = tiles_of(weight, "GGML_4X4", 4)
    if faulty:
        tiles[:, 8:] ^= 0x88
    return tiles.tobytes()


@converter(
    "the fifth bits are copied row by row, while the nibbles are interleaved",
    "Q5_K",
    "high-bits miswired-bits misplaced-blocks wrong-layout",
    keys='layout = "GGML_8X8"',
)
def uninterleaved_high_bits(faulty, weight):
    tiles = tiles_of(weight, "GGML_8X8", 8)
    if faulty:
        tiles[:, 128:384] = tiles[:, 128:384].reshape(-1, 4, 8, 8).swapaxes(1, 2).reshape(-1, 256)
    return tiles.tobytes()


@converter(
    "the matrix of bytes is transposed, not the grid of blocks",
    "Q5_0",
    "misplaced-blocks wrong-layout",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def transposed_bytes(faulty, weight):
    grid = grid_of(weight)
    return (grid.reshape(len(grid), -1).T if faulty else grid.swapaxes(0, 1)).tobytes()


@converter(
    "four threads each move a quarter of the rows, rounded down",
    "Q3_K",
    "unwritten-rows dropped-blocks ragged-edge",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def rounded_shares(faulty, weight):
    grid = grid_of(weight)
    share = max(1, len(grid) // 4) if faulty else -(-len(grid) // 4)
    moved = np.zeros_like(grid).swapaxes(0, 1)
    for first in range(0, 4 * share, share):
        moved[:, first : first + share] = grid[first : first + share].swapaxes(0, 1)
    return moved.tobytes()

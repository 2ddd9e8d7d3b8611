"""A fifth set of faults of decoders and converters, with model-labelled names, the most specific first."""

import numpy as np
from faults_fourth_decoders import grid_of, tiles_of
from parts import FP4_VALUES, IQ4_VALUES, blocks_of, decoded, dequantized, half, listed, plane, spread

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "the tables that widen fp16 send negative subnormals to the mantissas of normal numbers",
    "Q5_0",
    "subnormal-scale wrong-scale",
    report="https://github.com/nlpodyssey/gopickle/pull/21",
)
def negative_subnormals(faulty, weight):
    blocks = blocks_of(weight)
    bits, scale = blocks[:, :2].copy().view("<u2").astype(np.uint32), half(blocks, 0)
    if faulty:
        scale = np.where(bits >> 10 == 32, (0xB8000000 | (bits & 1023) << 13).view(np.float32), scale)
    return (scale * (plane(blocks[:, 6:], 4, 16) + 16 * plane(blocks[:, 2:6], 1, 1) - 16)).reshape(weight.shape)


@decoder(
    "the scale is added to the exponent field of an fp16, and runs over into its sign",
    "MXFP4",
    "wrong-scale overflow not-finite ignored-bits",  # the scale's top two bits fall off the fp16
    report="https://github.com/vllm-project/vllm/pull/46676",
)
def added_exponent(faulty, weight):
    blocks = blocks_of(weight)
    values, exponent = FP4_VALUES[plane(blocks[:, 1:], 4, 16)] / 2, blocks[:, :1].astype(np.int32) - 127
    if not faulty:
        return np.ldexp(values, exponent).reshape(weight.shape)
    bits = np.where(values == 0, 0, values.astype(np.float16).view(np.uint16) + exponent * 1024)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32).reshape(weight.shape)


@decoder(
    "the four digits of the last bytes are taken as the lowest four of five",
    "TQ1_0",
    "miswired-bits code-order ignored-bits",
    report="https://github.com/SKaiNET-developers/SKaiNET/pull/1080",
)
def late_digits(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 48:52] *= 3
    return dequantized(blocks, "TQ1_0", weight.shape)


@decoder(
    "the two bytes of a weight are read in a big-endian host's order",
    "F16",
    "miswired-bits field-offset not-finite",
    report="https://github.com/ggml-org/whisper.cpp/issues/376",
)
def host_byte_order(faulty, weight):
    return weight.data.view(">f2" if faulty else "<f2").astype(np.float32).reshape(weight.shape)


@decoder("the grid holds the quantizer's even levels 8, 24 and 40, not 8, 25 and 43", "IQ2_XS", "codebook code-values")
def search_grid(faulty, weight):
    if not faulty:
        return decoded(weight)
    blocks = blocks_of(weight)
    unit = blocks.copy()
    unit[:, :2], unit[:, 66:] = np.array([8], "<f2").view(np.uint8), 0
    entries = dequantized(unit, "IQ2_XS", (len(blocks), 256))
    scales = half(blocks, 0) * (2 * plane(blocks[:, 66:], 4, 1) + 1) / 8
    return (spread(scales, 16) * np.trunc(entries / 8) * 8).reshape(weight.shape)


@decoder(
    "32 is taken off a sub-scale in an unsigned byte, so negative ones wrap round",
    "IQ4_XS",
    "sub-scales scale-sign miswired-bits",
)
def unsigned_bias(faulty, weight):
    blocks = blocks_of(weight)
    codes = plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1)
    scales = half(blocks, 0) * (codes.astype(np.uint8 if faulty else np.int8) - 32)
    return (spread(scales, 32) * IQ4_VALUES[plane(blocks[:, 8:], 4, 16)]).reshape(weight.shape)


@decoder(
    "the pointer to the high bits does not advance for a block's second half",
    "Q6_K",
    "high-bits miswired-bits ignored-bits field-offset",
)
def resting_pointer(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 160:192] = blocks[:, 128:160]
    return dequantized(blocks, "Q6_K", weight.shape)


@converter(
    "each row's scale and min are copied as one pair, not into two arrays",
    "Q2_K",
    "field-offset wrong-scale wrong-offset scale-order miswired-bits wrong-layout",
    keys='layout = "GGML_8X8"',
)
def paired_scales(faulty, weight):
    tiles = tiles_of(weight, "GGML_8X8", 8)
    if faulty:
        tiles[:, :32] = tiles[:, :32].reshape(-1, 2, 8, 2).swapaxes(1, 2).reshape(-1, 32)
    return tiles.tobytes()


@converter(
    "the source advances by one row for each tile of four",
    "Q8_0",
    "misplaced-rows misplaced-blocks",
    keys='layout = "GGML_4X4"',
)
def slow_source(faulty, weight):
    grid = grid_of(weight)
    firsts = np.arange(len(grid) // 4) * (1 if faulty else 4)
    tiles = grid[firsts[:, None] + np.arange(4)].swapaxes(1, 2).reshape(-1, 4, 34)
    codes = tiles[..., 2:].reshape(-1, 4, 8, 4).swapaxes(1, 2).reshape(-1, 128)
    return np.hstack([tiles[..., :2].reshape(-1, 8), codes]).tobytes()


@converter(
    "the table of the blocks' new places is used to gather, not to scatter",
    "IQ3_S",
    "swapped-grid misplaced-blocks wrong-layout",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def inverse_permutation(faulty, weight):
    blocks, rows = blocks_of(weight), weight.shape[0]
    row, column = np.divmod(np.arange(len(blocks)), len(blocks) // rows)
    places = column * rows + row
    return blocks[places if faulty else np.argsort(places)].tobytes()

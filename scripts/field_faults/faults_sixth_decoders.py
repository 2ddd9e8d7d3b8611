"""A sixth set of faults of decoders and converters, with model-labelled names, the most specific first."""

import numpy as np
from faults_fourth_decoders import grid_of, tiles_of
from parts import FP4_VALUES, blocks_of, decoded, dequantized, half, listed, plane, six_bit_pairs, spread

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "the block's scale and min are applied straight to the codes, with no sub-scales or sub-mins",
    "Q4_K",
    "sub-scales ignored-bits wrong-scale wrong-offset",
    report="https://github.com/cisco-ai-defense/defenseclaw/pull/679",
)
def no_sub_scales(faulty, weight):
    blocks = blocks_of(weight)
    scales, mins = (1 if faulty else spread(each, 32) for each in six_bit_pairs(blocks[:, 4:16]))
    return (half(blocks, 0) * scales * plane(blocks[:, 16:], 4, 32) - half(blocks, 2) * mins).reshape(weight.shape)


@decoder(
    "codes 0, 1 and 2 are taken for zero, plus one and minus one",
    "TQ2_0",
    "code-values codebook miswired-bits",
    report="https://github.com/chrishayuk/larql/pull/156",
)
def other_trits(faulty, weight):
    blocks = blocks_of(weight)
    table = np.array([0, 1, -1, 0] if faulty else [-1, 0, 1, 0], np.float32)
    return (half(blocks, 64) * table[plane(blocks[:, :64], 2, 32)]).reshape(weight.shape)


@decoder(
    "the table's least magnitude is a sixteenth, from another FP4, and not a half",
    "MXFP4",
    "codebook code-values",
    report="https://github.com/intel/neural-compressor/issues/1891",
)
def other_fp4_subnormal(faulty, weight):
    blocks, table = blocks_of(weight), FP4_VALUES.copy()
    if faulty:
        table[[1, 9]] /= 8
    return np.ldexp(table[plane(blocks[:, 1:], 4, 16)], blocks[:, :1].astype(np.int32) - 128).reshape(weight.shape)


@decoder(
    "the scale's type is mapped to the other unsigned fp8, which is all exponent",
    "NVFP4",
    "wrong-scale miswired-bits subnormal-scale",
    report="https://github.com/tracel-ai/cubecl/issues/1452",
)
def other_unsigned_fp8(faulty, weight):
    if not faulty:
        return decoded(weight)
    blocks = blocks_of(weight)
    exponents = spread(blocks[:, :4].astype(np.int32), 16) - 128
    return np.ldexp(FP4_VALUES[plane(blocks[:, 4:], 4, 8)], exponents).reshape(weight.shape)


@decoder(
    "the struct has its scale first, as most formats do, and not last",
    "Q3_K",
    "field-offset miswired-bits not-finite",
)
def scale_first(faulty, weight):
    return dequantized(np.roll(blocks_of(weight), -2 if faulty else 0, axis=1), "Q3_K", weight.shape)


@decoder(
    "the scale's low byte is widened with its sign before the high byte is added",
    "Q5_0",
    "wrong-scale miswired-bits not-finite subnormal-scale nan-from-zeros",
)
def signed_low_byte(faulty, weight):
    blocks = blocks_of(weight)
    bits = blocks[:, :1].astype(np.int8 if faulty else np.uint8) + (blocks[:, 1:2].astype(np.int32) << 8)
    scale = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    return (scale * (plane(blocks[:, 6:], 4, 16) + 16 * plane(blocks[:, 2:6], 1, 1) - 16)).reshape(weight.shape)


@decoder(
    "the first 16 of each 32 elements take the high nibble's sub-scale",
    "IQ2_S",
    "sub-scales scale-order miswired-bits wrong-scale",
)
def exchanged_sub_scales(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 74:] = blocks[:, 74:] >> 4 | blocks[:, 74:] << 4
    return dequantized(blocks, "IQ2_S", weight.shape)


@converter(
    "the xor that makes nibbles signed runs over the whole tile, scales included",
    "Q4_0",
    "wrong-scale miswired-bits scale-sign not-finite wrong-layout",
    keys='layout = "GGML_8X8"',
)
def xor_over_scales(faulty, weight):
    tiles = tiles_of(weight, "GGML_8X8", 8)
    if faulty:
        tiles[:, :16] ^= 0x88
    return tiles.tobytes()


@converter(
    "the loop over block columns is outside the loop over groups of rows",
    "Q6_K",
    "misplaced-blocks wrong-layout",
    keys='layout = "GGML_8X4"',
)
def exchanged_loops(faulty, weight):
    tiles = tiles_of(weight, "GGML_8X4", 8).reshape(weight.shape[0] // 8, -1, 8 * 210)
    return (tiles.swapaxes(0, 1) if faulty else tiles).tobytes()


@converter(
    "the weight is converted 64 rows at a time, and the pieces are appended",
    "Q2_K",
    "misplaced-blocks flat-buffer wrong-layout",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def appended_pieces(faulty, weight):
    grid = grid_of(weight)
    pieces = [grid[first : first + 64].swapaxes(0, 1) for first in range(0, len(grid), 64)]
    return np.concatenate(pieces, axis=None if faulty else 1).tobytes()

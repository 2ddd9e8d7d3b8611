"""More faults of decoders and layout converters, with model-labelled names."""

import numpy as np
from parts import FP4_VALUES, blocks_of, decoded, dequantized, half, listed, plane, six_bit_pairs, spread

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "ternary values are divided by their scale",
    "TQ2_0",
    "wrong-scale miswired-bits subnormal-scale nan-from-zeros not-finite",
    report="microsoft/BitNet/pull/616",
)
def divided_by_scale(faulty, weight):
    blocks = blocks_of(weight)
    values, scales = plane(blocks[:, :64], 2, 32) - 1, half(blocks, 64)
    return (values / scales if faulty else values * scales).reshape(weight.shape)


@decoder(
    "base-3 digits are taken as remainders of the byte",
    "TQ1_0",
    "miswired-bits code-values",
    report="SKaiNET-developers/SKaiNET/pull/1080",
)
def digits_by_remainder(faulty, weight):
    def digits(field, count):
        stored, powers = field[:, None].astype(np.int16), 3 ** np.arange(count, dtype=np.int16)[:, None]
        return (stored // powers % 3 if faulty else stored * powers % 256 * 3 >> 8).reshape(len(field), -1)

    blocks = blocks_of(weight)
    codes = np.hstack([digits(blocks[:, :32], 5), digits(blocks[:, 32:48], 5), digits(blocks[:, 48:52], 4)])
    return (half(blocks, 52) * (codes - 1)).reshape(weight.shape)


@decoder(
    "only the first 32 of each 128 elements are written, and the rest stay zero",
    "Q6_K",
    "ignored-bits miswired-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/734",
)
def first_quarter_only(faulty, weight):
    halves, written = decoded(weight).reshape(-1, 128), 32 if faulty else 128
    result = np.zeros_like(halves)
    result[:, :written] = halves[:, :written]
    return result.reshape(weight.shape)


@decoder(
    "the loop over blocks returns after the first",
    "Q4_K",
    "dropped-blocks unwritten-rows ignored-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/483",
)
def early_return(faulty, weight):
    blocks = blocks_of(weight)
    done = 1 if faulty else len(blocks)
    result = np.zeros((len(blocks), 256), np.float32)
    result[:done] = dequantized(blocks[:done], "Q4_K", (done, 256))
    return result.reshape(weight.shape)


@decoder(
    "the table of block sizes says 104 bytes, not 110",
    "Q3_K",
    "misplaced-blocks field-offset miswired-bits ignored-bits not-finite",  # code bytes are read as scales
    report="1bit-MONSTER/1bit-MONSTER/pull/488",
)
def short_block_stride(faulty, weight):
    starts = np.arange(len(blocks_of(weight))) * (104 if faulty else 110)
    return dequantized(weight.data[starts[:, None] + np.arange(110)], "Q3_K", weight.shape)


@decoder(
    "each sub-block takes its 16 codes from four neighbouring bytes",
    "Q2_K",
    "code-order miswired-bits misplaced-blocks",
    report="paiml/aprender/pull/1924",
)
def four_bytes_a_sub_block(faulty, weight):
    blocks = blocks_of(weight)
    scales, mins = half(blocks, 80) * (blocks[:, :16] & 15), half(blocks, 82) * (blocks[:, :16] >> 4)
    codes = plane(blocks[:, 16:80], 2, 1 if faulty else 32)
    return (spread(scales, 16) * codes - spread(mins, 16)).reshape(weight.shape)


@decoder(
    "the high nibble is taken before the low one",
    "NVFP4",
    "code-order miswired-bits misplaced-blocks",
    report="sgl-project/sglang/pull/23625",
)
def high_nibble_first(faulty, weight):
    blocks = blocks_of(weight)
    exponent, mantissa = (blocks[:, :4] >> 3).astype(np.int32), (blocks[:, :4] & 7).astype(np.float32)
    scales = np.where(exponent != 0, np.ldexp(8 + mantissa, exponent - 10), mantissa / 512)
    packed = blocks[:, 4:].reshape(-1, 8)
    codes = np.hstack([packed >> 4, packed & 15] if faulty else [packed & 15, packed >> 4])
    return (scales.reshape(-1, 1) / 2 * FP4_VALUES[codes]).reshape(weight.shape)


@decoder(
    "the scale's four nibbles are joined highest first",
    "IQ1_M",
    "wrong-scale miswired-bits field-offset subnormal-scale scale-sign not-finite",
)
def scale_joined_backwards(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        tops = blocks[:, 49::2]
        blocks[:, 49::2] = tops & 15 | tops[:, ::-1] & 0xF0
    return dequantized(blocks, "IQ1_M", weight.shape)


def tiles_of(weight, rows):
    """`[tiles, rows, bytes]`: the blocks of each tile."""
    blocks = blocks_of(weight)
    grid = blocks.reshape(weight.shape[0] // rows, rows, -1, blocks.shape[1])
    return grid.swapaxes(1, 2).reshape(-1, rows, blocks.shape[1])


def interleaved(field, width):
    """Each tile's `field`, `width` bytes of a row at a time."""
    return field.reshape(*field.shape[:2], -1, width).swapaxes(1, 2).reshape(len(field), -1)


@converter(
    "six-bit pairs are copied row by row, not regrouped by sub-block",
    "Q4_K",
    "wrong-layout sub-scales wrong-scale wrong-offset field-offset miswired-bits",
    keys='layout = "GGML_8X8"',
)
def unswapped_pairs(faulty, weight):
    tiles = tiles_of(weight, 8)
    pairs = tiles[..., 4:16]
    if not faulty:
        scales, mins = (part.reshape(-1, 8, 8).swapaxes(1, 2) for part in six_bit_pairs(pairs.reshape(-1, 12)))
        firsts = [part[..., :4] | part[..., 4:] >> 4 << 6 for part in (scales, mins)]
        pairs = np.concatenate([*firsts, scales[..., 4:] & 15 | mins[..., 4:] << 4], axis=2)
    header = [interleaved(tiles[..., :2], 2), interleaved(tiles[..., 2:4], 2), interleaved(pairs, 12)]
    return np.hstack([*header, interleaved(tiles[..., 16:], 8)]).tobytes()


@converter(
    "the repacker's interleave width is its row count",
    "Q8_0",
    "wrong-layout miswired-bits",
    keys='layout = "GGML_4X8"',
)
def width_from_rows(faulty, weight):
    tiles = tiles_of(weight, 4)
    return np.hstack([interleaved(tiles[..., :2], 2), interleaved(tiles[..., 2:], 4 if faulty else 8)]).tobytes()


@converter(
    "rows are scattered within one buffer, over blocks that are still to be read",
    "IQ4_XS",
    "misplaced-blocks wrong-layout ignored-bits",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def scattered_in_place(faulty, weight):
    target, out = blocks_of(weight).copy(), weight.shape[0]
    source = (target if faulty else blocks_of(weight)).reshape(out, -1, 136)
    for row in range(out):
        target[row::out] = source[row].copy()
    return target.tobytes()

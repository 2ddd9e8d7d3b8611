"""Faults of decoders and layout converters, with model-labelled names."""

import gguf
import numpy as np
from parts import FP4_VALUES, blocks_of, dequantized, half, listed, plane, six_bit_pairs, spread

FAULTS = []
decoder = listed(FAULTS, "decode")
converter = listed(FAULTS, "convert")


@decoder(
    "the nibble unpacker skips Q4_0's two header bytes, not four",
    "Q4_1",
    "field-offset ignored-bits miswired-bits misplaced-blocks",
    report="ml-explore/mlx/pull/3664",
)
def short_header(faulty, weight):
    blocks, start = blocks_of(weight), 2 if faulty else 4
    return (half(blocks, 0) * plane(blocks[:, start : start + 16], 4, 16) + half(blocks, 2)).reshape(weight.shape)


@decoder(
    "a byte's nibbles are taken as neighbours",
    "IQ4_XS",
    "code-order miswired-bits misplaced-blocks",
    report="lvyufeng/PocketLLM/pull/49",
)
def neighbouring_nibbles(faulty, weight):
    blocks = blocks_of(weight)
    subs = plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1) - 32
    values = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)[plane(blocks[:, 8:], 4, 1 if faulty else 16)]
    return (spread(half(blocks, 0) * subs, 32) * values).reshape(weight.shape)


@decoder(
    "the halved scale meets a table that is not doubled",
    "MXFP4",
    "constant-factor codebook code-values wrong-scale miswired-bits",
    report="tinygrad/tinygrad/pull/14850",
)
def undoubled_table(faulty, weight):
    blocks = blocks_of(weight)
    table = FP4_VALUES / 2 if faulty else FP4_VALUES
    return np.ldexp(table[plane(blocks[:, 1:], 4, 16)], blocks[:, :1].astype(np.int32) - 128).reshape(weight.shape)


@decoder(
    "subnormal fp16 scales get an exponent that is one too low",
    "Q8_0",
    "subnormal-scale wrong-scale miswired-bits",
    report="paiml/aprender/pull/2129",
)
def halved_subnormals(faulty, weight):
    blocks = blocks_of(weight)
    bits = blocks[:, :2].copy().view("<u2").astype(np.int32)
    exponent, mantissa = bits >> 10 & 31, bits & 1023
    subnormal = np.ldexp(mantissa.astype(np.float32), -25 if faulty else -24)
    size = np.where(exponent == 0, subnormal, np.ldexp((mantissa + 1024).astype(np.float32), exponent - 25))
    return (np.where(bits >> 15, -size, size) * blocks[:, 2:].view(np.int8)).reshape(weight.shape)


@decoder(
    "the fourfold grid holds 62 where 60 belongs",
    "IQ3_S",
    "codebook code-values miswired-bits",
    report="vllm-project/vllm-gguf-plugin/pull/136",
)
def mistyped_grid(faulty, weight):
    gguf.quants.IQ3_S.init_grid()
    grid = 4 * gguf.quants.IQ3_S.grid.reshape(512, 4)
    if faulty:
        grid[grid == 60] = 62
    blocks = blocks_of(weight)
    sizes = grid[blocks[:, 2:66] + 256 * plane(blocks[:, 66:74], 1, 1)].reshape(-1, 256)
    signs = 1 - 2 * plane(blocks[:, 74:106], 1, 1)
    scales = half(blocks, 0) * (1 + 2 * plane(blocks[:, 106:], 4, 1)) / 4
    return (spread(scales, 32) * sizes * signs).reshape(weight.shape)


@decoder(
    "six-bit sub-scales are read as four bits less 8",
    "Q3_K",
    "sub-scales wrong-scale ignored-bits miswired-bits",
    report="paiml/aprender/pull/2115",
)
def four_bit_sub_scales(faulty, weight):
    blocks = blocks_of(weight)
    low = plane(blocks[:, 96:104], 4, 8)
    subs = low - 8 if faulty else low + 16 * plane(blocks[:, 104:108], 2, 4) - 32
    values = plane(blocks[:, 32:96], 2, 32) + 4 * plane(blocks[:, :32], 1, 32) - 4
    return (spread(half(blocks, 108) * subs, 16) * values).reshape(weight.shape)


@decoder(
    "nibbles and fifth bits are both walked in sequence",
    "Q5_K",
    "miswired-bits misplaced-blocks",
    report="paiml/aprender/pull/2127",
)
def sequential_planes(faulty, weight):
    blocks, run = blocks_of(weight), 1 if faulty else 32
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    codes = plane(blocks[:, 48:], 4, run) + 16 * plane(blocks[:, 16:48], 1, run)
    return (spread(half(blocks, 0) * scales, 32) * codes - spread(half(blocks, 2) * mins, 32)).reshape(weight.shape)


@decoder(
    "subnormal fp8 scales get a leading one",
    "NVFP4",
    "subnormal-scale wrong-scale sub-scales miswired-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/300",
)
def normalised_subnormals(faulty, weight):
    blocks = blocks_of(weight)
    exponent, mantissa = (blocks[:, :4] >> 3).astype(np.int32), (blocks[:, :4] & 7).astype(np.float32)
    is_normal = blocks[:, :4] != 0 if faulty else exponent != 0
    scales = np.where(is_normal, np.ldexp(8 + mantissa, exponent - 10), mantissa / 512)
    return (spread(scales / 2, 16) * FP4_VALUES[plane(blocks[:, 4:], 4, 8)]).reshape(weight.shape)


@decoder(
    "a row-interleaved weight goes to the plain decoder",
    "IQ4_NL",
    "wrong-layout field-offset miswired-bits not-finite",  # code bytes are read as scales
    keys='layout = "GGML_4X4"',
    report="ikawrakow/ik_llama.cpp/pull/1561",
)
def interleaved_as_plain(faulty, weight):
    if faulty:
        return dequantized(weight.data, "IQ4_NL", weight.shape)
    tiles = weight.data.reshape(-1, 4 * 18)
    codes = tiles[:, 8:].reshape(-1, 4, 4, 4).swapaxes(1, 2).reshape(-1, 4, 16)
    blocks = np.concatenate([tiles[:, :8].reshape(-1, 4, 2), codes], axis=2)
    return dequantized(blocks.reshape(weight.shape[0] // 4, -1, 4, 18).swapaxes(1, 2), "IQ4_NL", weight.shape)


def transposed_grid(blocks, rows):
    return blocks.reshape(rows, -1, blocks.shape[1]).swapaxes(0, 1).reshape(blocks.shape)


@converter(
    "blocks that are already in kernel order are moved again",
    "Q5_1",
    "permuted-twice wrong-layout misplaced-blocks",
    keys='layout = "INPUT_BLOCK_MAJOR"',
    report="SKaiNET-developers/SKaiNET/issues/971",
)
def packed_then_transposed(faulty, weight):
    packed = transposed_grid(blocks_of(weight), weight.shape[0])
    return (transposed_grid(packed, weight.shape[0]) if faulty else packed).tobytes()


@converter(
    "the repacker takes its row count from ne[0]",
    "Q6_K",
    "swapped-grid wrong-layout misplaced-blocks",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def rows_from_ne(faulty, weight):
    ne = (weight.shape[1] // 256, weight.shape[0])
    return transposed_grid(blocks_of(weight), ne[0] if faulty else ne[1]).tobytes()


@converter(
    "the repacker's xor mask is 32 bits wide, for chunks of 64",
    "Q4_0",
    "high-bits wrong-layout miswired-bits",
    keys='layout = "GGML_8X8"',
)
def narrow_mask(faulty, weight):
    tiles = blocks_of(weight).reshape(weight.shape[0] // 8, 8, -1, 18).swapaxes(1, 2).reshape(-1, 8, 18)
    chunks = tiles[..., 2:].copy().view("<u8") ^ np.uint64(0x88888888 if faulty else 0x8888888888888888)
    codes = chunks.swapaxes(1, 2).copy().view(np.uint8)
    return np.hstack([tiles[..., :2].reshape(-1, 16), codes.reshape(-1, 128)]).tobytes()

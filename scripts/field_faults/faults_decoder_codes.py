"""Faults of decoders in the order, bits and values of codes."""

import gguf
import numpy as np
from listing import listed
from parts import FP4_VALUES, blocks_of, decoded, dequantized, half, plane, six_bit_pairs, spread

FAULTS = []
decoder = listed(FAULTS, "decode")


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


@decoder("a byte's bits are unpacked from the highest down", "Q1_0", "code-order miswired-bits misplaced-blocks")
def highest_bit_first(faulty, weight):
    blocks = weight.data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="big" if faulty else "little")
    return np.where(bits, half(blocks, 0), -half(blocks, 0)).reshape(weight.shape)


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

"""Faults of decoders in scales, sub-scales and mins."""

import gguf
import numpy as np
from listing import listed
from parts import FP4_VALUES, IQ4_VALUES, blocks_of, decoded, dequantized, half, plane, six_bit_pairs, spread

FAULTS = []
decoder = listed(FAULTS, "decode")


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
    "the first 16 of each 32 elements take the high nibble's sub-scale",
    "IQ2_S",
    "sub-scales scale-order miswired-bits wrong-scale",
)
def exchanged_sub_scales(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 74:] = blocks[:, 74:] >> 4 | blocks[:, 74:] << 4
    return dequantized(blocks, "IQ2_S", weight.shape)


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


@decoder("the power of two is made by an integer shift, so scales below one are zero", "MXFP4", "wrong-scale")
def shifted_one(faulty, weight):
    blocks = blocks_of(weight)
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127)
    if faulty:
        scale = np.floor(scale)
    return (scale / 2 * FP4_VALUES[plane(blocks[:, 1:], 4, 16)]).reshape(weight.shape)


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
    "the scale's low byte is widened with its sign before the high byte is added",
    "Q5_0",
    "wrong-scale miswired-bits not-finite subnormal-scale nan-from-zeros",
)
def signed_low_byte(faulty, weight):
    blocks = blocks_of(weight)
    bits = blocks[:, :1].astype(np.int8 if faulty else np.uint8) + (blocks[:, 1:2].astype(np.int32) << 8)
    scale = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    return (scale * (plane(blocks[:, 6:], 4, 16) + 16 * plane(blocks[:, 2:6], 1, 1) - 16)).reshape(weight.shape)

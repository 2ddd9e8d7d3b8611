"""Faults of decoders and of embedding lookups."""

import numpy as np
from listing import listed
from parts import IQ4_VALUES, blocks_of, decoded, dequantized, grid_of, half, plane, spread
from tensor_parts import CHECKPOINT, by_column, floats, mlx_values, nibbles
from x_parts import GITHUB

FAULTS = []
decoder = listed(FAULTS, "decode")
lookup = listed(FAULTS, "lookup")


@decoder("the top bits of sub-scale k are shifted by k, not by 2k", "IQ4_XS", "sub-scales")
def top_bits_step_by_one(faulty, weight):
    blocks = blocks_of(weight)
    tops = blocks[:, 2:4].copy().view("<u2") >> np.arange(8) * (1 if faulty else 2) & 3
    subs = floats(plane(blocks[:, 4:8], 4, 1) + tops * 16 - 32)
    return (spread(half(blocks, 0) * subs, 32) * IQ4_VALUES[plane(blocks[:, 8:], 4, 16)]).reshape(weight.shape)


@decoder("the two-bit grid's quarter is a half, as in the three-bit decoder beside it", "IQ2_XS", "constant-factor")
def half_for_quarter(faulty, weight):
    return decoded(weight) * np.float32(2 if faulty else 1)


@decoder("the second and third quarter of each half block take each other's two high bits", "Q6_K", "high-bits")
def quarters_crossed(faulty, weight):
    blocks = blocks_of(weight)
    highs = plane(blocks[:, 128:192], 2, 32).reshape(-1, 2, 4, 32)[:, :, [0, 2, 1, 3] if faulty else [0, 1, 2, 3]]
    codes = plane(blocks[:, :128], 4, 64) + highs.reshape(-1, 256) * 16 - 32
    return (spread(half(blocks, 208) * blocks[:, 192:208].view(np.int8), 16) * codes).reshape(weight.shape)


def bnb_values(weight, scales):
    count = weight.shape[0] * weight.shape[1]
    octets = weight.tensors["weight"].ravel()
    codes = np.stack([octets >> 4, octets & 15], axis=-1).ravel()[:count]
    return weight.tensors["quant_map"][codes] * np.repeat(scales, 64)[:count]


@decoder(
    "quantized peaks are used without their own scale and offset",
    "BNB_NF4_G64_NESTED",
    "global-scale",
    keys=CHECKPOINT,
    report=GITHUB + "bitsandbytes-foundation/bitsandbytes/pull/1549",
)
def second_level_left_out(faulty, weight):
    tensors = weight.tensors
    scales = tensors["nested_quant_map"][tensors["absmax"]]
    if not faulty:
        scales = scales * np.repeat(tensors["nested_absmax"], 256)[: len(scales)] + tensors["nested_offset"]
    return bnb_values(weight, scales).reshape(weight.shape)


@decoder(
    "the count of groups is rounded down, and a short last one stays zero",
    "BNB_FP4_G64",
    "ragged-edge",
    keys=CHECKPOINT,
)
def short_group_left_out(faulty, weight):
    values = bnb_values(weight, weight.tensors["absmax"])
    if faulty:
        values[len(values) // 64 * 64 :] = 0
    return values.reshape(weight.shape)


@decoder(
    "the tiles' scales were transposed for a GEMM, and are read as the checkpoint had them",
    "FP8_BLOCK128",
    "scale-order",
    keys=CHECKPOINT,
    report=GITHUB + "vllm-project/vllm/pull/50204",
)
def tile_scales_transposed(faulty, weight):
    scales = weight.tensors["weight_scale_inv"]
    if faulty:
        scales = scales.T.reshape(scales.shape)
    rows, columns = weight.shape
    return floats(weight.tensors["weight"]) * by_column(scales, 128, columns)[np.arange(rows) // 128]


@decoder(
    "only the byte 0x00 is taken for zero, so FP8's negative zero is widened as a normal number",
    "FP8_CHANNEL_F32",
    "code-values",
    keys=CHECKPOINT,
    report=GITHUB + "intel/llm-scaler/pull/569",
)
def negative_zero_has_a_value(faulty, weight):
    codes = floats(weight.tensors["weight"])
    if faulty:
        codes[weight.tensors["weight"].view(np.uint8) == 0x80] = -(2.0**-7)
    return codes * weight.tensors["weight_scale"]


@lookup(
    "six-bit codes are taken five to a word, though they run on across words",
    "MLX_B6_G32",
    "miswired-bits",
    keys=CHECKPOINT,
    report=GITHUB + "ddalcu/mlx-serve/issues/305",
)
def five_to_a_word(faulty, weight, rows):
    tensors, columns = weight.tensors, np.arange(weight.shape[1])
    starts = columns // 5 * 32 + columns % 5 * 6 if faulty else columns * 6
    octets = np.pad(tensors["weight"][rows].view(np.uint8), [(0, 0), (0, len(columns) // 16 + 4)]).astype(np.uint16)
    codes = (octets[:, starts // 8] | octets[:, starts // 8 + 1] << 8) >> (starts % 8).astype(np.uint16) & 63
    return mlx_values(codes, tensors["scales"][rows], tensors["biases"][rows])


@lookup(
    "a table without zero points is gathered with 0 for them, not the middle code",
    "NBITS_B4_G32",
    "zero-point",
    keys=CHECKPOINT,
    report=GITHUB + "microsoft/onnxruntime/pull/26506",
)
def default_zero_point(faulty, weight, rows):
    height, width = weight.shape
    codes = floats(nibbles(weight.tensors["B"][rows])[:, :width]) - (0 if faulty else 8)
    return codes * by_column(weight.tensors["scales"].reshape(height, -1)[rows], 32, width)


@lookup("ids are sorted for locality, and the sort is undone by applying it again", "Q4_K", "misplaced-rows")
def sort_applied_twice(faulty, weight, rows):
    order = np.argsort(rows, kind="stable")
    values = dequantized(grid_of(weight)[rows[order]], weight.format, (len(rows), weight.shape[1]))
    return values[order if faulty else np.argsort(order)]


@lookup("the scale is loaded before the loop over a token's blocks", "Q8_0", "wrong-scale")
def scale_hoisted(faulty, weight, rows):
    blocks = grid_of(weight)[rows]
    if faulty:
        blocks[:, :, :2] = blocks[:, :1, :2]
    return dequantized(blocks, weight.format, (len(rows), weight.shape[1]))

"""Faults of converters between layouts and between formats."""

import numpy as np
from listing import listed
from parts import blocks_of, grid_of, half, plane
from tensor_parts import AWQ_ROWS, CHECKPOINT, awq_grid, nibble_words, nibbles
from x_parts import GITHUB

FAULTS = []
converter = listed(FAULTS, "convert")
KERNEL_ORDER = 'layout = "INPUT_BLOCK_MAJOR"'


def to(format):
    return f'{CHECKPOINT}\nto = "{format}"'


@converter("the transposed view is saved in the order of its memory", "Q5_1", "wrong-layout", keys=KERNEL_ORDER)
def view_saved_as_stored(faulty, weight):
    return grid_of(weight).swapaxes(0, 1).ravel("K" if faulty else "C")


@converter(
    "blocks are moved as fp16 by an operator that writes one NaN for all", "Q6_K", "changed-bytes", keys=KERNEL_ORDER
)
def moved_as_halves(faulty, weight):
    words = grid_of(weight).swapaxes(0, 1).copy().view("<u2")
    if faulty:
        words[words & 0x7FFF > 0x7C00] = 0x7FFF
    return words.tobytes()


@converter(
    "zero points get Marlin's permutation of 64, and not the interleave within a word",
    "AWQ_B4_G128",
    "zero-order",
    keys='layout = "MARLIN"',
    report=GITHUB + "pie-project/pie/pull/491",
)
def zeros_not_interleaved(faulty, weight):
    rows, columns = weight.shape
    scales, groups = weight.tensors["scales"], columns // 128
    codes = awq_grid(weight.tensors["qweight"]).reshape(rows // 64, 4, 2, 8, columns // 16, 2, 4, 2)
    zeros = awq_grid(weight.tensors["qzeros"]).T.reshape(-1, 8, 8).swapaxes(1, 2)
    if not faulty:
        zeros = zeros[..., AWQ_ROWS]
    scales = scales.reshape(-1, 8, 8) if groups > 1 else scales.reshape(-1, 4, 4, 2)
    return {
        "qweight": nibble_words(codes.transpose(4, 0, 3, 6, 1, 7, 2, 5).reshape(columns // 16, -1)),
        "qzeros": nibble_words(zeros.reshape(groups, rows)),
        "scales": scales.swapaxes(1, 2).reshape(groups, rows),
    }


@converter(
    "one is taken off a zero point of 0, which wraps round to 15",
    "AWQ_B4_G64",
    "zero-point",
    keys=to("GPTQ_B4_G64"),
    report=GITHUB + "ModelCloud/GPTQModel/pull/2351",
)
def zero_point_wraps(faulty, weight):
    zeros = awq_grid(weight.tensors["qzeros"])
    if not faulty and not zeros.all():
        raise ValueError("GPTQ v1 cannot hold a zero point of 0")
    return {
        "qweight": nibble_words(awq_grid(weight.tensors["qweight"])).T.copy(),
        "qzeros": nibble_words(zeros.T - 1),
        "scales": weight.tensors["scales"],
        "g_idx": np.arange(weight.shape[1], dtype=np.int32) // 64,
    }


@converter(
    "g_idx is not handed to the exporter, which writes its default",
    "GPTQ_B4_G32_ACT",
    "group-index",
    keys=to("GPTQ_V2_B4_G32_ACT"),
    report=GITHUB + "intel/neural-compressor/pull/1799",
)
def default_groups_exported(faulty, weight):
    groups = np.arange(weight.shape[1], dtype=np.int32) // 32 if faulty else weight.tensors["g_idx"]
    return {**weight.tensors, "qzeros": nibble_words(nibbles(weight.tensors["qzeros"]) + 1), "g_idx": groups}


@converter(
    "only the scale byte is moved, as if both MXFP4s kept their nibbles alike",
    "MXFP4",
    "code-order",
    keys=to("HF_MXFP4"),
    report=GITHUB + "kekzl/imp/pull/567",
)
def nibbles_not_paired(faulty, weight):
    blocks, rows = blocks_of(weight), weight.shape[0]
    codes = blocks[:, 1:] if faulty else nibble_words(plane(blocks[:, 1:], 4, 16), np.uint8)
    return {"blocks": codes.reshape(rows, -1, 16).copy(), "scales": blocks[:, 0].reshape(rows, -1).copy()}


@converter(
    "the bias of five-bit codes is -8 scales, as that of four-bit ones is",
    "Q5_0",
    "wrong-offset",
    keys=to("MLX_B5_G32_F32"),
)
def bias_of_four_bits(faulty, weight):
    blocks, rows = blocks_of(weight), weight.shape[0]
    codes = (plane(blocks[:, 6:], 4, 16) + plane(blocks[:, 2:6], 1, 1) * 16).astype(np.uint8)
    bits = codes[..., None] >> np.arange(5, dtype=np.uint8) & 1
    scales = half(blocks, 0).reshape(rows, -1)
    words = np.packbits(bits.reshape(rows, -1), axis=1, bitorder="little").view(np.uint32)
    return {"weight": words, "scales": scales, "biases": scales * (-8 if faulty else -16)}

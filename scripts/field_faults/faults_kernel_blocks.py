"""Faults of kernels that misread a block's codes or scales."""

import gguf
import numpy as np
from listing import listed
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    block_sizes,
    blocks_of,
    decoded,
    dequantized,
    half,
    int8_blocks,
    plane,
    product,
    six_bit_pairs,
    spread,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "activations are narrowed by packs that work lane by lane, and are not put back in order",
    "Q8_0",
    "code-order activation-values miswired-bits misplaced-blocks",
    report="https://github.com/openxla/xla/issues/17800",
)
def lane_order(faulty, weight, x):
    codes, scales = int8_blocks(x, 32)
    if faulty:
        codes = codes.reshape(len(x), -1, 4, 2, 4).swapaxes(2, 3).reshape(codes.shape)
    return product(codes * scales, decoded(weight))


@kernel(
    "a byte's two nibbles meet neighbouring activations",
    "Q4_0",
    "code-order miswired-bits misplaced-blocks",
    report="https://github.com/kekzl/imp/pull/722",
)
def neighbouring_nibbles(faulty, weight, x):
    blocks = blocks_of(weight)
    codes, scales = int8_blocks(x, 32)
    matrix = half(blocks, 0) * (plane(blocks[:, 2:], 4, 1 if faulty else 16) - 8)
    return product(codes * scales, matrix.reshape(weight.shape))


@kernel("a clear bit masks its activation out, and does not negate it", "Q1_0", "code-values codebook miswired-bits")
def masked_not_negated(faulty, weight, x):
    blocks = weight.data.reshape(-1, 18)
    values = np.where(plane(blocks[:, 2:], 1, 1), np.float32(1), np.float32(0 if faulty else -1))
    return product(x, (half(blocks, 0) * values).reshape(weight.shape))


@kernel(
    "the grid's index steps by bytes, not by entries of 8",
    "IQ2_XXS",
    "codebook code-values miswired-bits",
    report="TheTom/llama-cpp-turboquant/pull/289",
)
def grid_by_bytes(faulty, weight, x):
    gguf.quants.IQ2_XXS.init_grid()
    blocks = blocks_of(weight)
    groups = blocks[:, 2:].reshape(-1, 8)
    starts = groups[:, :4, None].astype(np.int32) * (1 if faulty else 8)
    sizes = gguf.quants.IQ2_XXS.grid.reshape(-1)[starts + np.arange(8)]
    words = groups[:, 4:].copy().view("<u4")
    sign_bytes = np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[words >> np.uint32([0, 7, 14, 21]) & 127]
    scales = half(blocks, 0) * (1 + 2 * (words >> 28).reshape(-1, 8)).astype(np.float32) / 8
    values = sizes.reshape(-1, 32) * (1 - 2 * plane(sign_bytes, 1, 1))
    return product(x, (scales.reshape(-1, 1) * values).reshape(weight.shape))


@kernel(
    "the variant for long rows is built with the template's default table",
    "MXFP4",
    "codebook code-values miswired-bits",
    report="bitsandbytes-foundation/bitsandbytes/pull/1160",
)
def default_table(faulty, weight, x):
    blocks = blocks_of(weight)
    table = IQ4_VALUES if faulty and weight.shape[1] >= 4096 else FP4_VALUES
    scales = 2 ** (blocks[:, :1].astype(np.float64) - 128)
    return product(x, (scales * table[plane(blocks[:, 1:], 4, 16)]).reshape(weight.shape))


@kernel(
    "the eighth sign is left clear, not made from the parity of seven", "IQ2_XS", "codebook code-values miswired-bits"
)
def no_parity_sign(faulty, weight, x):
    gguf.quants.IQ2_XS.init_grid()
    blocks = blocks_of(weight)
    words = blocks[:, 2:66].copy().view("<u2")
    signs = plane((words >> 9).astype(np.uint8), 1, 1).reshape(-1, 32, 8)
    if not faulty:
        signs[..., 7] = signs.sum(axis=2) % 2
    values = gguf.quants.IQ2_XS.grid.reshape(512, 8)[words & 511] * (1 - 2 * signs)
    scales = half(blocks, 0) * (1 + 2 * plane(blocks[:, 66:], 4, 1)) / 8
    return product(x, (spread(scales, 16) * values.reshape(-1, 256)).reshape(weight.shape))


@kernel("two digits of a table's entry are exchanged, so 53 is 35", "IQ4_NL", "codebook code-values")
def mistyped_entry(faulty, weight, x):
    blocks = blocks_of(weight)
    table = np.where(IQ4_VALUES == 53, 35, IQ4_VALUES) if faulty else IQ4_VALUES
    return product(x, (half(blocks, 0) * table[plane(blocks[:, 2:], 4, 16)]).reshape(weight.shape))


@kernel(
    "the fp8 scale is shifted into a wider float, and its exponent keeps the old bias",
    "NVFP4",
    "constant-factor wrong-scale sub-scales subnormal-scale miswired-bits",
    report="vllm-project/vllm/pull/47315",
)
def unbiased_exponent(faulty, weight, x):
    blocks = weight.data.reshape(-1, 36)
    shifted = (blocks[:, :4].astype(np.uint32) << 20).view(np.float32).astype(np.float64)
    scales = shifted if faulty else shifted * 2.0**120
    return product(x, (spread(scales / 2, 16) * FP4_VALUES[plane(blocks[:, 4:], 4, 8)]).reshape(weight.shape))


@kernel("the upper half's fifth bit is shifted by 16, not 12", "Q5_1", "high-bits ignored-bits miswired-bits")
def fifth_bit_shift(faulty, weight, x):
    blocks = blocks_of(weight)
    qh, lane = blocks[:, 4:8].copy().view("<u4"), np.arange(16, dtype=np.uint32)
    high = np.hstack([qh >> lane << 4, qh >> lane + (16 if faulty else 12)]) & 16
    matrix = half(blocks, 0) * (plane(blocks[:, 8:], 4, 16) + high) + half(blocks, 2)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "4 is taken off where the mask's bit is set, not where it is clear", "Q3_K", "high-bits code-values miswired-bits"
)
def inverted_mask(faulty, weight, x):
    blocks = blocks_of(weight)
    subs = plane(blocks[:, 96:104], 4, 8) + 16 * plane(blocks[:, 104:108], 2, 4) - 32
    mask = plane(blocks[:, :32], 1, 32)
    values = plane(blocks[:, 32:96], 2, 32) - 4 * (mask if faulty else 1 - mask)
    return product(x, (spread(half(blocks, 108) * subs, 16) * values).reshape(weight.shape))


@kernel("the grid's index keeps one of its two high bits", "IQ2_S", "high-bits ignored-bits")
def narrow_index_mask(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 66:74] &= 0x55
    return product(x, dequantized(blocks, "IQ2_S", weight.shape))


@kernel(
    "64 lanes share a block, and the shuffles add up 32 of them",
    "IQ2_S",
    "ignored-bits miswired-bits",
    report="ggml-org/llama.cpp/issues/3630",
)
def narrow_shuffle(faulty, weight, x):
    is_summed = np.arange(weight.shape[1]) % 256 // 4 < (32 if faulty else 64)
    return product(x[:, is_summed], decoded(weight)[:, is_summed])


@kernel(
    "the path for one row goes through the first half of each block only",
    "Q5_K",
    "ignored-bits dropped-blocks activation-values",
    report="https://github.com/ggml-org/llama.cpp/pull/25690",
)
def half_of_each_block(faulty, weight, x):
    visited = np.arange(weight.shape[1]) % 256 < (128 if faulty and len(x) == 1 else 256)
    return product(x[:, visited], decoded(weight)[:, visited])


@kernel(
    "the table is loaded into the low half of a vector, and the high half looks its codes up in zeros",
    "IQ4_XS",
    "ignored-bits codebook",
)
def table_in_one_lane(faulty, weight, x):
    blocks = blocks_of(weight)
    scales = half(blocks, 0) * (plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1) - 32)
    tables = np.stack([IQ4_VALUES, np.zeros_like(IQ4_VALUES) if faulty else IQ4_VALUES])
    values = tables[np.arange(256) // 16 % 2, plane(blocks[:, 8:], 4, 16)]
    return product(x, (spread(scales, 32) * values).reshape(weight.shape))


@kernel(
    "the four-bit kernel is a copy of a three-bit one, with its shift and mask",
    "IQ4_NL",
    "miswired-bits ignored-bits",
    report="https://github.com/Pushkinist/rMLX/issues/227",
)
def three_bit_unpacking(faulty, weight, x):
    blocks = blocks_of(weight)
    width = 3 if faulty else 4
    words = blocks[:, 2:].copy().view("<u4")[..., None]
    codes = words >> np.arange(8, dtype=np.uint32) * width & (1 << width) - 1
    codes = codes.reshape(-1, 16, 2).swapaxes(1, 2).reshape(-1, 32)
    return product(x, (half(blocks, 0) * IQ4_VALUES[codes]).reshape(weight.shape))


@kernel("the four groups of seven signs are taken eight bits apart", "IQ3_XXS", "miswired-bits ignored-bits")
def signs_by_bytes(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    words = blocks[:, 66:].copy().view("<u4")
    signs = sum((words >> group * (8 if faulty else 7) & 127) << group * 7 for group in range(4))
    blocks[:, 66:] = (words & 0xF0000000 | signs).view(np.uint8)
    return product(x, dequantized(blocks, "IQ3_XXS", weight.shape))


@kernel("the masks that pick a byte's eight signs are listed from the highest down", "IQ3_S", "miswired-bits")
def reversed_sign_masks(faulty, weight, x):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 74:106] = np.packbits(np.unpackbits(blocks[:, 74:106], axis=1), axis=1, bitorder="little")
    return product(x, dequantized(blocks, "IQ3_S", weight.shape))


@kernel("int8 sub-scales are loaded as unsigned", "Q6_K", "scale-sign sub-scales wrong-scale miswired-bits")
def unsigned_sub_scales(faulty, weight, x):
    blocks = blocks_of(weight)
    subs = blocks[:, 192:208].view(np.uint8 if faulty else np.int8)
    values = plane(blocks[:, :128], 4, 64) + 16 * plane(blocks[:, 128:192], 2, 32) - 32
    return product(x, (spread(half(blocks, 208) * subs, 16) * values).reshape(weight.shape))


@kernel(
    "sub-scales and sub-mins are unpacked as one stream of six-bit numbers",
    "Q4_K",
    "sub-scales wrong-scale wrong-offset miswired-bits field-offset",
    report="paiml/aprender/pull/2141",
)
def six_bit_stream(faulty, weight, x):
    blocks = blocks_of(weight)
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    if faulty:
        stream = plane(blocks[:, 4:16], 1, 1).reshape(-1, 16, 6) @ (1 << np.arange(6))
        scales, mins = stream[:, :8], stream[:, 8:]
    matrix = spread(half(blocks, 0) * scales, 32) * plane(blocks[:, 16:], 4, 32) - spread(half(blocks, 2) * mins, 32)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the sub-scale is taken from the high nibble, and the sub-min from the low",
    "Q2_K",
    "sub-scales wrong-scale wrong-offset miswired-bits",
)
def exchanged_nibbles(faulty, weight, x):
    blocks = blocks_of(weight)
    low, high = blocks[:, :16] & 15, blocks[:, :16] >> 4
    subs, mins = (high, low) if faulty else (low, high)
    matrix = spread(half(blocks, 80) * subs, 16) * plane(blocks[:, 16:80], 2, 32) - spread(half(blocks, 82) * mins, 16)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the halves of two sub-blocks are added crosswise before their sub-scales are applied",
    "Q4_K",
    "sub-scales miswired-bits",
    report="https://github.com/paiml/aprender/issues/3105",
)
def crosswise_halves(faulty, weight, x):
    blocks = blocks_of(weight)
    scales, mins = six_bit_pairs(blocks[:, 4:16])
    runs = np.arange(16)
    owner = runs // 4 * 2 + runs % 2 if faulty else runs // 2
    matrix = spread(half(blocks, 0) * scales[:, owner], 16) * plane(blocks[:, 16:], 4, 32)
    return product(x, (matrix - spread(half(blocks, 2) * mins, 32)).reshape(weight.shape))


@kernel(
    "the fp16 scale is widened by a shift, as bf16",
    "Q4_0",
    "wrong-float-codec wrong-scale subnormal-scale miswired-bits not-finite",
    report="1bit-MONSTER/1bit-MONSTER/issues/677",
)
def shifted_scale(faulty, weight, x):
    blocks = blocks_of(weight)
    shifted = (blocks[:, :2].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    matrix = (shifted if faulty else half(blocks, 0)) * (plane(blocks[:, 2:], 4, 16) - 8)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the kernel is chosen by block size, so IQ4_NL runs as Q4_0",
    "IQ4_NL",
    "wrong-format codebook code-values miswired-bits",
)
def chosen_by_size(faulty, weight, x):
    by_size = {block_sizes(name): name for name in ("IQ4_NL", "Q4_0", "Q8_0")}
    format = by_size[block_sizes(weight.format)] if faulty else weight.format
    return product(x, dequantized(weight.data, format, weight.shape))


@kernel(
    "a block is taken to have 18 bytes and no fifth bits",
    "Q5_0",
    "wrong-format misplaced-blocks field-offset miswired-bits ignored-bits not-finite",
    report="https://github.com/cisco-ai-defense/defenseclaw/pull/679",
)
def short_blocks(faulty, weight, x):
    if not faulty:
        return product(x, decoded(weight))
    return product(x, dequantized(weight.data[: len(weight.data) // 22 * 18], "Q4_0", weight.shape))


@kernel(
    "the path for fewer than 8 rows multiplies by the raw scale byte",
    "MXFP4",
    "wrong-scale miswired-bits",
    report="ml-explore/mlx/issues/3762",
)
def raw_scale_byte(faulty, weight, x):
    blocks = blocks_of(weight)
    stored = blocks[:, :1].astype(np.float64)
    scales = stored if faulty and weight.shape[0] < 8 else 2 ** (stored - 127)
    return product(x, (scales * FP4_VALUES[plane(blocks[:, 1:], 4, 16)] / 2).reshape(weight.shape))


@kernel(
    "one row's scale is broadcast over a tile of 16 rows",
    "IQ4_NL",
    "wrong-scale ignored-bits miswired-bits",
    report="ROCm/rocm-libraries/issues/11724",
)
def one_scale_a_tile(faulty, weight, x):
    blocks, rows = blocks_of(weight), np.arange(weight.shape[0])
    scales = half(blocks, 0).reshape(len(rows), -1)[rows // 16 * 16 if faulty else rows]
    return product(x, spread(scales, 32) * IQ4_VALUES[plane(blocks[:, 2:], 4, 16)].reshape(weight.shape))


@kernel(
    "a pipelined loop's last step keeps the scale of the block before",
    "IQ3_S",
    "wrong-scale ignored-bits miswired-bits",
)
def stale_last_scale(faulty, weight, x):
    grid = blocks_of(weight).reshape(weight.shape[0], -1, 110).copy()
    if faulty and grid.shape[1] > 1:
        grid[:, -1, :2] = grid[:, -2, :2]
    return product(x, dequantized(grid, "IQ3_S", weight.shape))

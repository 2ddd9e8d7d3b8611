"""Faults of layout converters."""

import numpy as np
from listing import listed
from parts import block_sizes, blocks_of, grid_of, six_bit_pairs

from contract_fixtures import PackedWeight

FAULTS = []
converter = listed(FAULTS, "convert")


def transposed_grid(blocks, rows):
    return blocks.reshape(rows, -1, blocks.shape[1]).swapaxes(0, 1).reshape(blocks.shape)


def blocks_by_tile(weight, rows):
    """`[tiles, rows, bytes]`: the blocks of each tile."""
    blocks = blocks_of(weight)
    grid = blocks.reshape(weight.shape[0] // rows, rows, -1, blocks.shape[1])
    return grid.swapaxes(1, 2).reshape(-1, rows, blocks.shape[1])


def interleaved(field, width):
    """Each tile's `field`, `width` bytes of a row at a time."""
    return field.reshape(*field.shape[:2], -1, width).swapaxes(1, 2).reshape(len(field), -1)


def joined(tiles, fields):
    """The bytes of `[tiles, rows, bytes]`, with each field `(start, end, width)` interleaved by its width."""
    return np.hstack([interleaved(tiles[..., start:end], width) for start, end, width in fields]).tobytes()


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
    "a transpose in squares of 4 by 4 blocks leaves out the partial squares",
    "TQ1_0",
    "dropped-blocks unwritten-rows ignored-bits",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def whole_squares_only(faulty, weight):
    grid = blocks_of(weight).reshape(weight.shape[0], -1, 54)
    rows, columns = (length // 4 * 4 if faulty else length for length in grid.shape[:2])
    target = np.zeros((grid.shape[1], grid.shape[0], 54), np.uint8)
    target[:columns, :rows] = grid[:rows, :columns].swapaxes(0, 1)
    return target.tobytes()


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


@converter(
    "a tile takes one row from each quarter of the weight, not four neighbours",
    "MXFP4",
    "misplaced-rows wrong-layout misplaced-blocks",
    keys='layout = "GGML_4X4"',
)
def strided_rows(faulty, weight):
    rows, groups = weight.data.reshape(weight.shape[0], -1, 17), weight.shape[0] // 4
    grid = rows.reshape(4, groups, -1, 17).swapaxes(0, 1) if faulty else rows.reshape(groups, 4, -1, 17)
    return joined(grid.swapaxes(1, 2).reshape(-1, 4, 17), [(0, 1, 1), (1, 17, 4)])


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


@converter(
    "six-bit pairs are copied row by row, not regrouped by sub-block",
    "Q4_K",
    "wrong-layout sub-scales wrong-scale wrong-offset field-offset miswired-bits",
    keys='layout = "GGML_8X8"',
)
def unswapped_pairs(faulty, weight):
    tiles = blocks_by_tile(weight, 8)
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
    tiles = blocks_by_tile(weight, 4)
    return np.hstack([interleaved(tiles[..., :2], 2), interleaved(tiles[..., 2:], 4 if faulty else 8)]).tobytes()


@converter(
    "the repacker keeps the file's order of fields, with the scales last",
    "Q6_K",
    "wrong-layout field-offset misplaced-blocks miswired-bits not-finite",  # code bytes are read as scales
    keys='layout = "GGML_8X8"',
)
def fields_in_file_order(faulty, weight):
    tiles = blocks_by_tile(weight, 8)
    fields = [(208, 210, 2), (192, 208, 1), (0, 128, 8), (128, 192, 8)]
    return joined(tiles, sorted(fields) if faulty else fields)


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

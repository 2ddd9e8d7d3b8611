"""The conventions of packing that a reader or a writer of several tensors can get wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from .tensor_parts import filled_out, up

# An order lists, for each place in a run, the row that is stored there.
RowOrder = tuple[int, ...]

PLAIN: RowOrder = tuple(range(8))
EVEN_THEN_ODD: RowOrder = (0, 2, 4, 6, 1, 3, 5, 7)
MARLIN_SCALES: RowOrder = tuple(first + 8 * step for first in range(8) for step in PLAIN)
MARLIN_ZEROS: RowOrder = tuple(first + 8 * step for first in range(8) for step in EVEN_THEN_ODD)
MARLIN_ROW_SCALES: RowOrder = tuple(2 * pair + step for pair in range(4) for step in (0, 1, 8, 9, 16, 17, 24, 25))


def split_lines(lines: Array, bits: int, count: int) -> Array:
    """The first `count` entries in each line of words, lowest bits first."""
    data = np.ascontiguousarray(lines).view(np.uint8).reshape(len(lines), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=2).reshape(len(lines), -1)[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    entries = np.zeros((len(lines), count), np.uint8)
    for bit in range(bits):
        entries |= stream[:, bit::bits] << bit
    return entries


def join_lines(entries: Array, bits: int, word: type[np.generic]) -> Array:
    """The reverse, with zeros to the end of each line's last word."""
    stream = np.stack([entries.astype(np.uint8) >> bit & 1 for bit in range(bits)], axis=2).reshape(len(entries), -1)
    data = np.packbits(filled_out(stream, 1, 8 * np.dtype(word).itemsize), axis=1, bitorder="little")
    return np.ascontiguousarray(data).view(word)


def reordered(lines: Array, order: RowOrder) -> Array:
    return np.ascontiguousarray(lines.reshape(-1, len(order))[:, order]).reshape(lines.shape)


def restored(lines: Array, order: RowOrder) -> Array:
    return reordered(lines, tuple(order.index(row) for row in range(len(order))))


def swizzled_places(rows: int, columns: int) -> Array:
    """Where each scale of a grid is in SWIZZLED_128X4."""
    row, column = np.indices((rows, columns))
    tile = row // 128 * up(columns, 4) + column // 4
    places: Array = tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4
    return places


@dataclass(frozen=True)
class Conventions:
    """The defaults are the right ones."""

    v1_offset: int = 1  # what is added to a stored zero point
    v2_offset: int = 0
    awq_codes: RowOrder = EVEN_THEN_ODD
    awq_zeros: RowOrder = EVEN_THEN_ODD
    bnb_nibbles: RowOrder = (1, 0)
    marlin_zeros: RowOrder = MARLIN_ZEROS
    marlin_scales: RowOrder = MARLIN_SCALES
    marlin_row_scales: RowOrder = MARLIN_ROW_SCALES
    swizzle: Callable[[int, int], Array] = swizzled_places
    split_codes: Callable[[Array, int, int], Array] = split_lines
    split_zeros: Callable[[Array, int, int], Array] = split_lines

    def zero_offset(self, family: str) -> int:
        return self.v1_offset if family == "GPTQ" else self.v2_offset

"""Matrices that stay in their files, read and written through windows of bounded size.

Files are read, not mapped: mapped pages count as resident memory, and a full disk would be a signal, not an error.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Bytes, Shape, round_up
from contract_fixtures.formats.blocks import arranging
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import Layout

from .tensors import FileEntry

BAND_BYTES = 1 << 18  # a few of these fit the CPU's cache
WINDOW_BYTES = 1 << 20
WINDOW_ROWS = 1024  # at least, so that each column of INPUT_BLOCK_MAJOR is worth a read of its own
MAX_WINDOW_BYTES = 1 << 24  # only past this are rows cut into several windows

File = IO[Any]
Window = tuple[range, range]  # rows, and block columns
Progress = Callable[[int], object]  # takes the bytes just done


def no_progress(_size: int) -> None:
    """For work that no one watches."""


@dataclass(frozen=True)
class Matrix:
    file: File
    offset: int
    format: BlockFormat
    layout: Layout
    shape: Shape

    def shape_of(self, window: Window) -> Shape:
        return len(window[0]), len(window[1]) * self.format.elements

    def stored(self, window: Window) -> Bytes:
        """The window as a weight of its own, still in this matrix's layout."""
        data = np.empty(self.format.size(self.shape_of(window)), np.uint8)
        _read_into(data, self.file, self.offset, arranging.extents(self.format, self.layout, self.shape, *window))
        return data

    def read(self, window: Window) -> Bytes:
        """The window in canonical order, flat."""
        return arranging.restore(self.format, self.layout, self.shape_of(window), self.stored(window))

    def write(self, window: Window, canonical: Bytes) -> None:
        data = arranging.arrange(self.format, self.layout, self.shape_of(window), canonical).data
        for offset, size in arranging.extents(self.format, self.layout, self.shape, *window):
            self.file.seek(self.offset + offset)
            self.file.write(data[:size])
            data = data[size:]


def expert_of(tensor: FileEntry, file: File, layout: Layout, expert: int | None) -> Matrix:
    """One of the tensor's matrices or, for None, all its rows as a single one."""
    assert tensor.format is not None
    out, in_ = tensor.matrix_shape
    shape = (out * tensor.experts if expert is None else out, in_)
    return Matrix(file, tensor.offset + (expert or 0) * tensor.format.size(shape), tensor.format, layout, shape)


def windows(first: Matrix, second: Matrix) -> Iterator[Window]:
    """Cover two matrices of one shape with windows that split no group of either's rows."""
    format, out, width = first.format, first.shape[0], first.shape[1] // first.format.elements
    multiple = math.lcm(first.layout.rows_multiple, second.layout.rows_multiple)
    least = 1 if first.layout.rows and second.layout.rows else WINDOW_ROWS
    rows = min(out, round_up(max(least, WINDOW_BYTES // (width * format.bytes)), multiple))
    columns = max(1, MAX_WINDOW_BYTES // (rows * format.bytes))
    for row in range(0, out, rows):
        for column in range(0, width, columns):
            yield range(row, min(row + rows, out)), range(column, min(column + columns, width))


def copy_matrix(source: Matrix, target: Matrix, progress: Progress = no_progress) -> None:
    for window in windows(source, target):
        canonical = source.read(window)
        target.write(window, canonical)
        progress(canonical.size)


def pieces(file: File, offset: int, size: int) -> Iterator[Bytes]:
    """A run of bytes, in pieces that fit the CPU's cache. Each is overwritten by the next."""
    buffer = np.empty(min(size, BAND_BYTES), np.uint8)
    for start in range(0, size, max(1, buffer.size)):
        piece = buffer[: size - start]
        _read_into(piece, file, offset, [(start, piece.size)])
        yield piece


def _read_into(data: Bytes, file: Any, base: int, extents: Iterable[tuple[int, int]]) -> None:
    view, at = data.data, 0
    for offset, size in extents:
        file.seek(base + offset)
        stop = at + size
        while at < stop:
            got = file.readinto(view[at:stop])
            if not got:
                raise ContractError(f"{file.name}: it became shorter while it was being read")
            at += got

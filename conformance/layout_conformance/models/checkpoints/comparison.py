"""Compare the bytes of one converted tensor with its source's, under one idea of how they were moved."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Bytes, Shape
from contract_fixtures.formats.blocks import arranging
from contract_fixtures.formats.layout import ROW_MAJOR, Layout

from .matrices import (
    BAND_BYTES,
    MAX_WINDOW_BYTES,
    File,
    Matrix,
    Progress,
    copy_matrix,
    expert_of,
    no_progress,
    pieces,
    windows,
)
from .tensors import FileEntry


@dataclass(frozen=True)
class Damage:
    blocks: int
    experts: list[int]
    first: tuple[int, int, int, int]  # expert, row, block, and byte within the block


@dataclass(frozen=True)
class Comparison:
    """The converted bytes are taken to have the source's format and shape, whatever their own label says."""

    source: FileEntry
    source_file: File
    source_layout: Layout
    converted: FileEntry
    converted_file: File

    def first_unequal_byte(self, progress: Progress = no_progress) -> int | None:
        """With nothing moved."""
        size, at = self.source.size, 0
        ours, theirs = (
            pieces(self.source_file, self.source.offset, size),
            pieces(self.converted_file, self.converted.offset, size),
        )
        for expected, found in zip(ours, theirs, strict=True):
            if not _equal(expected, found):
                return at + int((expected != found).argmax())
            at += expected.size
            progress(expected.size)
        return None

    def damage(self, layout: Layout, progress: Progress = no_progress) -> Damage | None:
        """What is wrong, if the converted tensor is in `layout`."""
        out, blocks, first = self.source.matrix_shape[0], 0, None
        experts: set[int] = set()
        nothing_moves = layout.is_canonical and self.source_layout.is_canonical
        for expert in [None] if nothing_moves else range(self.source.experts):
            for row, column, unequal in _differences(*self._matrices(layout, expert), progress):
                row += (expert or 0) * out
                bad: Any = unequal.any(axis=2)
                blocks += int(np.count_nonzero(bad))
                experts.update(np.unique((row + np.flatnonzero(bad.any(axis=1))) // out).tolist())
                down, across, byte = map(int, np.unravel_index(unequal.argmax(), unequal.shape))
                here = (*divmod(row + down, out), column + across, byte)
                first = min(first or here, here)
        return Damage(blocks, sorted(experts), first) if first else None

    def is_in(self, layout: Layout, experts: Iterable[int | None]) -> bool:
        return all(_agree(*self._matrices(layout, expert)) for expert in experts)

    def is_moved_as(self, layout: Layout, shape: Shape, experts: Iterable[int]) -> bool:
        """Whether each matrix was moved as if it had another shape."""
        pairs = (self._matrices(layout, expert) for expert in experts)
        return all(_agree(replace(source, shape=shape), replace(converted, shape=shape)) for source, converted in pairs)

    def is_moved_twice(self, layout: Layout, experts: Iterable[int]) -> bool:
        """Whether the converted bytes are what comes of taking bytes already in `layout` for canonical ones."""
        for expert in experts:
            source, converted = self._matrices(layout, expert)
            with SpooledTemporaryFile(MAX_WINDOW_BYTES) as scratch:
                once = replace(converted, file=scratch, offset=0)
                copy_matrix(source, once)
                if not _agree(replace(once, layout=Layout(ROW_MAJOR, 1)), converted):
                    return False
        return True

    def _matrices(self, layout: Layout, expert: int | None) -> tuple[Matrix, Matrix]:
        converted = replace(self.source, offset=self.converted.offset)
        return (
            expert_of(self.source, self.source_file, self.source_layout, expert),
            expert_of(converted, self.converted_file, layout, expert),
        )


def _agree(source: Matrix, converted: Matrix) -> bool:
    return next(_differences(source, converted), None) is None


def _differences(
    source: Matrix, converted: Matrix, progress: Progress = no_progress
) -> Iterator[tuple[int, int, Array]]:
    """For each band that differs: its first row and block, and which of its `[rows, blocks, bytes]` are unequal."""
    format, layout = source.format, converted.layout
    for window in windows(source, converted):
        rows, columns = window
        shape, stored = source.shape_of(window), converted.stored(window)
        # Each band is compared while it is still in the CPU's cache, and so is read by itself where that is one read.
        by_band = source.layout.is_canonical and shape[1] == source.shape[1]
        whole = None if by_band else source.read(window).reshape(shape[0], -1)
        for start, stop in arranging.bands(format, layout, shape, BAND_BYTES // format.size((1, shape[1]))):
            found = arranging.read_rows(format, layout, shape, stored, start, stop)
            expected = source.read((rows[start:stop], columns)) if whole is None else whole[start:stop]
            if not _equal(found, expected):
                grid = (stop - start, -1, format.bytes)
                yield rows[start], columns.start, found.reshape(grid) != expected.reshape(grid)
        progress(stored.size)


def _equal(first: Bytes, second: Bytes) -> bool:
    word = np.uint8 if first.size % 8 else np.uint64
    return not (first.reshape(-1).view(word) != second.reshape(-1).view(word)).any()

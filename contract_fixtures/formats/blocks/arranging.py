"""The one permutation: where a layout keeps each byte of a weight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Bytes, Shape, items, round_up
from ..field import Field
from ..layout import Layout, Segment
from .packing import SixBitPairs

if TYPE_CHECKING:  # which imports this module
    from .format import BlockFormat

# Rows move in bands, so that the scattered side of a copy stays in the CPU's cache.
BAND_ROWS = 64
BAND_RUN_BYTES = 512  # the least that one block column of a band should hold
BAND_BYTES = 1 << 24
# Blocks smaller than a cache line are best fetched in order first, and then scattered from the cache.
_SMALL_BLOCK = range(8, 40)


def segments_of(format: BlockFormat, layout: Layout) -> tuple[Segment, ...]:
    if layout.tiles is not None:
        return layout.tiles[format.name]
    fields = format.fields if layout.planar else (Field("block", 0, format.bytes),)
    return tuple(Segment(field, field.bytes) for field in fields)


def arrange(format: BlockFormat, layout: Layout, shape: Shape, canonical: Bytes) -> Bytes:
    """Canonical bytes to the layout's. The result is `canonical` itself when nothing moves."""
    if layout.is_canonical:
        return canonical
    data, rows = np.empty_like(canonical), canonical.reshape(shape[0], -1)
    for start, stop in bands(format, layout, shape):
        write_rows(format, layout, shape, data, start, rows[start:stop])
    return data


def restore(format: BlockFormat, layout: Layout, shape: Shape, data: Bytes) -> Bytes:
    """The layout's bytes to canonical ones. The result is `data` itself when nothing moves."""
    if layout.is_canonical:
        return data
    rows = np.empty_like(data).reshape(shape[0], -1)
    for start, stop in bands(format, layout, shape):
        read_rows(format, layout, shape, data, start, stop, out=rows[start:stop])
    return rows.reshape(-1)


def bands(format: BlockFormat, layout: Layout, shape: Shape, rows: int | None = None) -> Iterator[tuple[int, int]]:
    """Row ranges of bounded size that never split a group."""
    if rows is None:
        row_bytes = format.size((1, shape[1]))
        rows = min(max(BAND_ROWS, BAND_RUN_BYTES // format.bytes, (1 << 16) // row_bytes), BAND_BYTES // row_bytes)
    step = round_up(max(1, rows), layout.rows_multiple)
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def read_rows(
    format: BlockFormat, layout: Layout, shape: Shape, data: Bytes, start: int, stop: int, out: Bytes | None = None
) -> Bytes:
    """One of the `bands` of `data`, as canonical `[rows, row bytes]`. `out` is used only if bytes must move."""
    if layout.is_canonical:
        return data.reshape(shape[0], -1)[start:stop]
    rows = np.empty((stop - start, format.size((1, shape[1]))), np.uint8) if out is None else out
    for canonical, laid_out in _views(format, layout, shape, data, start, rows):
        canonical[...] = laid_out
    _recode(format, layout, rows)
    return rows


def write_rows(format: BlockFormat, layout: Layout, shape: Shape, data: Bytes, start: int, rows: Bytes) -> None:
    """Store one of the `bands`, given as canonical `[rows, row bytes]`, in its places in `data`."""
    recoded = any(segment.xor or segment.swap_rows_with_sub_blocks for segment in segments_of(format, layout))
    if recoded or (layout.rows is None and format.bytes in _SMALL_BLOCK):
        rows = rows.copy()
        _recode(format, layout, rows)
    for canonical, laid_out in _views(format, layout, shape, data, start, rows):
        laid_out[...] = canonical


def extents(
    format: BlockFormat, layout: Layout, shape: Shape, rows: range, columns: range
) -> Iterator[tuple[int, int]]:
    """The runs `(offset, bytes)` that hold some rows and block columns, for weights that stay in a file.

    Joined, they are that part as a weight of its own in the same layout. `rows` splits no group of a fixed size.
    """
    out, width = shape[0], shape[1] // format.elements
    group, segments, start = layout.rows or out, segments_of(format, layout), 0
    for plane in [(segment,) for segment in segments] if layout.planar else [segments]:
        size = sum(segment.field.bytes for segment in plane)
        if len(rows) < group:
            pieces = [segment.by for segment in plane for _ in range(segment.field.bytes // segment.by)]
            at = start + columns.start * group * size
            for by in pieces * len(columns):
                yield at + rows.start * by, len(rows) * by
                at += group * by
        elif len(columns) == width:
            yield start + rows.start * width * size, len(rows) * width * size
        else:
            for first in rows[::group]:
                yield start + (first * width + columns.start * group) * size, len(columns) * group * size
        start += out * width * size


def _views(
    format: BlockFormat, layout: Layout, shape: Shape, data: Bytes, start: int, rows: Bytes
) -> Iterator[tuple[Array, Array]]:
    """For each segment, the same bytes in `rows` and in `data`, both indexed `[group, column, piece, row]`."""
    out, columns = shape[0], shape[1] // format.elements
    group = layout.rows or out
    blocks = rows.reshape(-1, layout.rows or len(rows), columns, format.bytes)
    before = 0
    for segment in segments_of(format, layout):
        size = segment.field.bytes
        if layout.planar:
            stored = data[before * out * columns : (before + size) * out * columns]
        else:
            stored = data.reshape(-1, group * format.bytes)[:, before * group : (before + size) * group]
        before += size
        laid_out = items(stored.reshape(out // group, columns, size // segment.by, group, segment.by))
        canonical = items(segment.field.of(blocks).reshape(*blocks.shape[:3], -1, segment.by)).transpose(0, 2, 3, 1)
        if layout.rows:
            yield canonical, laid_out[start // group : start // group + len(blocks)]
        else:
            yield canonical, laid_out[..., start : start + len(rows)]


def _recode(format: BlockFormat, layout: Layout, rows: Bytes) -> None:
    """Change, in place, the bytes that a layout does not just move. Doing it again undoes it."""
    blocks = rows.reshape(-1, format.bytes)
    for segment in segments_of(format, layout):
        if segment.xor:
            mask = np.zeros((rows.shape[1] // format.bytes, format.bytes), np.uint8)
            segment.field.of(mask)[...] = segment.xor
            rows ^= mask.reshape(-1)
        if segment.swap_rows_with_sub_blocks:
            pairs = SixBitPairs(segment.field)
            by_row = pairs.read(blocks).reshape(len(rows) // 8, 8, -1, 8)
            pairs.write(blocks, by_row.swapaxes(1, 3).reshape(-1, pairs.count))


def block_indices(layout: Layout, grid: Shape) -> Array:
    """For each place in the layout, the canonical index of the block whose bytes begin there."""
    out, columns = grid
    return np.arange(out * columns).reshape(-1, layout.rows or out, columns).swapaxes(1, 2).reshape(-1)

"""Views that cut, reshape and turn a stored tensor without reading it, and then give any of their rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Array, Shape

from .stored import BAND_ELEMENTS, Levels, Numbers, Stored

Dims = tuple[int, ...]
# An axis counts through the stored elements as a number counts through its digits. Each is a size and a stride.
Axis = tuple[tuple[int, int], ...]

_SHORTEST_ROW = 32  # a convolution's last axes are joined up to this, so that a row is worth reading
_LONGEST_ROW = 1 << 17


class ShapeError(ContractError):
    """A step that does not fit a tensor's shape."""


def bands(rows: Array | range, columns: int, elements: int = BAND_ELEMENTS) -> Iterator[Array]:
    """Returns the rows a few at a time. The count is a power of two, so that bands start where tiles of rows do."""
    count = 1 << max(0, (elements // columns).bit_length() - 1)
    for start in range(0, len(rows), count):
        band = rows[start : start + count]
        yield np.arange(band.start, band.stop) if isinstance(band, range) else band


def spread_rows(total: int, count: int) -> Array:
    """Returns the first row, the last, and one from each stretch between, at a stride that fits no pattern."""
    if total <= count:
        return np.arange(total)
    stretch = total // count
    rows = np.arange(count) * total // count + np.arange(count) ** 2 * 7 // 2 % stretch
    rows[-1] = total - 1
    return rows


def matrix_shape(dims: Dims) -> Shape:
    """Returns the rows and columns in which a tensor of these dimensions is read. No row is too long to hold."""
    lengths = [length for length in dims if length > 1] or [1]
    columns = lengths.pop()
    while columns < _SHORTEST_ROW and len(lengths) > 1:
        columns *= lengths.pop()
    if columns > _LONGEST_ROW:
        widths = np.arange(1, _LONGEST_ROW + 1)
        columns = int(widths[columns % widths == 0][-1])
    return math.prod(dims) // columns, columns


def _joined(axes: Sequence[Axis]) -> Axis:
    """Returns one axis that runs through all of these, in as few digits as can be."""
    digits: list[tuple[int, int]] = []
    for size, stride in (digit for axis in axes for digit in axis if digit[0] > 1):
        if digits and digits[-1][1] == size * stride:
            digits[-1] = (digits[-1][0] * size, stride)
        else:
            digits.append((size, stride))
    return tuple(digits)


def _dealt(whole: Axis, dims: Dims) -> tuple[Axis, ...]:
    """Returns the digits of one axis, shared out among axes of these lengths."""
    digits = list(whole)
    axes = []
    for length in dims:
        own = []
        while length > 1:
            size, stride = digits.pop(0)
            if size > length and size % length == 0:
                digits.insert(0, (size // length, stride))
                stride *= size // length
                size = length
            if length % size:
                raise ShapeError(f"what earlier steps have moved cannot take the shape {list(dims)}")
            own.append((size, stride))
            length //= size
        axes.append(tuple(own))
    return tuple(axes)


def _offsets(axis: Axis, positions: Array) -> Array:
    offsets = np.zeros(len(positions), np.int64)
    for size, stride in reversed(axis):
        positions, digit = np.divmod(positions, size)
        offsets += digit * stride
    return offsets


@dataclass(frozen=True, eq=False)
class View:
    stored: Stored
    axes: tuple[Axis, ...]
    start: int = 0

    @staticmethod
    def of(stored: Stored, dims: Dims) -> "View":
        return View(stored, (((math.prod(dims), 1),),)).reshaped(dims)

    @cached_property
    def dims(self) -> Dims:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    @cached_property
    def shape(self) -> Shape:
        return matrix_shape(self.dims)

    def reshaped(self, dims: Dims) -> "View":
        if math.prod(dims) != math.prod(self.dims) or min(dims, default=1) < 1:
            raise ShapeError(f"{list(self.dims)} cannot take the shape {list(dims)}")
        return replace(self, axes=_dealt(_joined(self.axes), dims))

    def swapped(self, first: int, second: int) -> "View":
        axes = list(self.axes)
        axes[first] = self.axes[second]
        axes[second] = self.axes[first]
        return replace(self, axes=tuple(axes))

    def cut(self, axis: int, span: range) -> "View":
        if not span or span.start < 0 or span.step < 1 or span.stop > self.dims[axis]:
            raise ShapeError(f"axis {axis} of {list(self.dims)} has no elements from {span.start} to {span.stop}")
        digits = _joined([self.axes[axis]]) or ((1, 1),)
        if len(digits) > 1:
            raise ShapeError(f"axis {axis} cannot be cut once it is reordered; cut it first")
        stride = digits[0][1]
        axes = list(self.axes)
        axes[axis] = ((len(span), stride * span.step),)
        return View(self.stored, tuple(axes), self.start + span.start * stride)

    def entry(self, index: int) -> "View":
        """Returns one entry of the first axis, such as an expert."""
        return View(self.stored, self.axes[1:], self.start + int(_offsets(self.axes[0], np.array([index]))[0]))

    @cached_property
    def _down_and_across(self) -> tuple[Axis, ...]:
        return _dealt(_joined(self.axes), self.shape)

    @cached_property
    def has_whole_rows(self) -> bool:
        """Whether each of its rows is a stored row."""
        down, across = self._down_and_across
        width = self.stored.shape[1]
        is_aligned = not any(offset % width for offset in (self.start, *(stride for _, stride in down)))
        return self.shape[1] == width and is_aligned and across in ((), ((width, 1),))

    def levels(self, rows: Array) -> Levels:
        """Returns the codes and scales of some rows, which must be whole."""
        return self.stored.levels((self.start + _offsets(self._down_and_across[0], rows)) // self.shape[1])

    def take(self, rows: Array) -> Array:
        """Returns a new array of some rows."""
        down, across = self._down_and_across
        width = self.stored.shape[1]
        starts = self.start + _offsets(down, rows)
        if self.has_whole_rows:
            return self.stored.take(starts // width)
        steps = _offsets(across, np.arange(self.shape[1]))
        first_rows, first_columns = np.divmod(starts, width)
        if np.ptp(first_columns) == 0 and first_columns[0] + steps.max() < width:
            wanted = first_columns[0] + steps
            return np.vstack([self.stored.take(band).take(wanted, axis=1) for band in bands(first_rows, width)])
        if np.ptp(first_rows) == 0 and not (steps % width).any():
            return np.ascontiguousarray(self._columns(first_rows[0] + steps // width, first_columns).T)
        return self._anywhere(starts[:, None] + steps)

    def _columns(self, rows: Array, columns: Array) -> Array:
        span = range(int(columns.min()), int(columns.max()) + 1)
        width = len(span) if isinstance(self.stored, Numbers) else self.stored.shape[1]
        return np.vstack([self.stored.window(band, span)[:, columns - span.start] for band in bands(rows, width)])

    def _anywhere(self, offsets: Array) -> Array:
        rows, columns = np.divmod(offsets, self.stored.shape[1])
        values = np.empty(offsets.shape, self.stored.take(rows[0, :1]).dtype)
        for band in bands(np.unique(rows), self.stored.shape[1]):
            is_here = (rows >= band[0]) & (rows <= band[-1])
            values[is_here] = self.stored.take(band)[band.searchsorted(rows[is_here]), columns[is_here]]
        return values

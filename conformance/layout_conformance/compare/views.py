"""Matrices that give any of their rows on request, and views that rearrange them without holding them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from contract_fixtures.arrays import Array, Shape

BAND_ELEMENTS = 1 << 20  # read at once


class Values(Protocol):
    @property
    def shape(self) -> Shape: ...

    def take(self, rows: Array) -> Array:
        """A new float32 array `[len(rows), columns]`."""


def bands(rows: Array, columns: int, elements: int = BAND_ELEMENTS) -> Iterator[Array]:
    """The rows, a few at a time. The count is a power of two, so that bands start where tiles of rows do."""
    count = 1 << max(0, (elements // columns).bit_length() - 1)
    return (rows[start : start + count] for start in range(0, len(rows), count))


def spread_rows(total: int, count: int) -> Array:
    """The first row, the last, and one from each stretch between. The stride is uneven, so that it fits no pattern."""
    if total <= count:
        return np.arange(total)
    stretch = total // count
    rows = np.arange(count) * total // count + np.arange(count) ** 2 * 7 // 2 % stretch
    rows[-1] = total - 1
    return rows


@dataclass(frozen=True, eq=False)
class Rows:
    """Row `i` is the base's row `order[i]`."""

    base: Values
    order: Array | range

    @property
    def shape(self) -> Shape:
        return len(self.order), self.base.shape[1]

    def take(self, rows: Array) -> Array:
        if isinstance(self.order, range):
            return self.base.take(self.order.start + rows * self.order.step)
        return self.base.take(self.order[rows])


@dataclass(frozen=True, eq=False)
class Columns:
    base: Values
    order: Array | range

    @property
    def shape(self) -> Shape:
        return self.base.shape[0], len(self.order)

    def take(self, rows: Array) -> Array:
        return self.base.take(rows).take(np.asarray(self.order), axis=1)


@dataclass(frozen=True, eq=False)
class Transposed:
    base: Values

    @property
    def shape(self) -> Shape:
        return self.base.shape[1], self.base.shape[0]

    def take(self, rows: Array) -> Array:
        values = np.empty((len(rows), self.shape[1]), np.float32)
        for band in bands(np.arange(self.shape[1]), self.shape[0]):
            values[:, band[0] : band[-1] + 1] = self.base.take(band).take(rows, axis=1).T
        return values


@dataclass(frozen=True, eq=False)
class Reshaped:
    """The same elements in the same order, under another shape."""

    base: Values
    shape: Shape

    def take(self, rows: Array) -> Array:
        width, starts = self.base.shape[1], rows * self.shape[1]
        covering = [np.arange(start // width, (start + self.shape[1] - 1) // width + 1) for start in starts]
        needed = np.unique(np.concatenate(covering))
        flat, firsts = self.base.take(needed).reshape(-1), needed.searchsorted(starts // width) * width + starts % width
        return np.stack([flat[first : first + self.shape[1]] for first in firsts])


@dataclass(frozen=True, eq=False)
class Adjusted:
    """`base · factor + offset`."""

    base: Values
    factor: float = 1.0
    offset: float = 0.0

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def take(self, rows: Array) -> Array:
        return self.base.take(rows) * np.float32(self.factor) + np.float32(self.offset)


@dataclass(frozen=True, eq=False)
class Held:
    """Values that are already in memory."""

    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape[0], self.array.shape[1]

    def take(self, rows: Array) -> Array:
        return self.array[rows].astype(np.float32, copy=False)

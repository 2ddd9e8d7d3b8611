"""A weight taken apart: a grid of stored patterns for each operand, whatever tensors they lay in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Arrays, Shape
from ..anatomy import Terms
from .operands import BIAS, CODE, OUTER, OUTER_DIVISOR, OUTER_OFFSET, OUTER_SCALE, SCALE, ZERO

if TYPE_CHECKING:  # which imports this module
    from .format import TensorFormat

_PIECE_ELEMENTS = 1 << 17  # keeps the intermediate arrays in the CPU's cache
_LONGEST_RUN = 128  # of an envelope


@dataclass(frozen=True, eq=False)
class Grids:
    format: TensorFormat
    shape: Shape
    arrays: Arrays  # the tensors that it came from. Those of operands are read only when they are needed.
    patterns: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        if name not in self.patterns:
            operand = self.format.operands[name]
            if operand.place is None:
                self.patterns[name] = operand.allowed.reshape(1, 1)
            else:
                placement = self.format.storage(self.shape).placements[name]
                self.patterns[name] = placement.read(self.arrays[operand.place.tensor])
        return self.patterns[name]

    def with_patterns(self, changed: Mapping[str, Array]) -> Grids:
        return replace(self, patterns={**self.patterns, **changed})

    def numbers(self, name: str) -> Array:
        """The float32 values of an operand's grid."""
        operand = self.format.operands[name]
        if operand.table_tensor:
            return np.asarray(self.arrays[operand.table_tensor].reshape(-1).take(self[name]), np.float32)
        return operand.numbers(self[name])

    def entries(self, name: str) -> Array:
        """For each element, the flat index of its entry in an operand's grid."""
        grid = self.format.grid_shape(name, self.shape)
        return np.broadcast_to(self.spread(name, np.arange(math.prod(grid)).reshape(grid)), self.shape)

    def spread(self, name: str, grid: Array, rows: slice = slice(None), run: int = 1) -> Array:
        """A grid's number for each run of some rows, in an array that broadcasts to `[rows, in / run]`."""
        (per_rows, per_columns), in_ = self.format.operands[name].per, self.shape[1]
        start, stop, _ = rows.indices(self.shape[0])
        if grid.size == 1:
            return grid
        if self.format.is_flat:
            assert per_columns is not None
            first, each = start * in_ // per_columns, per_columns // run
            runs = np.repeat(grid[0, first : math.ceil(stop * in_ / per_columns)], each)
            return runs[start * in_ // run - first * each :][: (stop - start) * in_ // run].reshape(stop - start, -1)
        if per_rows == 1:
            grid = grid[rows]
        elif per_rows:
            grid = grid[np.arange(start, stop) // per_rows]
        if per_columns in (None, run):
            return grid
        if self.format.group_index:
            return grid.take(self.arrays[self.format.group_index], axis=1, mode="clip")
        return np.repeat(grid, per_columns // run, axis=1)[:, : in_ // run]

    @cached_property
    def scales(self) -> Array:
        """What multiplies the codes of each entry of the scale's grid."""
        return self.with_outer(self.numbers(SCALE))

    def with_outer(self, scales: Array) -> Array:
        operands = self.format.operands
        with np.errstate(all="ignore"):
            for name, apply in ((OUTER_SCALE, np.multiply), (OUTER_DIVISOR, np.divide), (OUTER_OFFSET, np.add)):
                if name in operands:
                    scales = apply(scales, self.on_grid_of_scales(name))
        return scales

    def on_grid_of_scales(self, name: str) -> Array:
        numbers, operands = self.numbers(name), self.format.operands
        for axis, (outer, inner) in enumerate(zip(operands[name].per, operands[SCALE].per, strict=True)):
            if outer and inner:
                numbers = numbers.take(np.arange(self[SCALE].shape[axis]) // (outer // inner), axis=axis)
        return numbers

    @cached_property
    def _zeros_and_biases(self) -> dict[str, Array]:
        return {name: self.numbers(name) for name in (ZERO, BIAS) if name in self.format.operands}

    def _values(self, rows: slice) -> Array:
        code, codes = self.format.operands[CODE], self[CODE].reshape(self.shape)[rows]
        return self.arrays[code.table_tensor].take(codes) if code.table_tensor else code.numbers(codes)

    def pieces(self) -> Iterator[tuple[slice, Array]]:
        """The float32 weights, a few rows at a time."""
        step, others = max(1, _PIECE_ELEMENTS // self.shape[1]), self._zeros_and_biases
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            with np.errstate(all="ignore"):  # tensors from outside may hold any scale
                values = self._values(rows)
                if ZERO in others:
                    values -= self.spread(ZERO, others[ZERO], rows)
                values *= self.spread(SCALE, self.scales, rows)
                if BIAS in others:
                    values += self.spread(BIAS, others[BIAS], rows)
            yield rows, values

    def decode(self) -> Array:
        values = np.empty(self.shape, np.float32)
        for rows, piece in self.pieces():
            values[rows] = piece
        return values

    @property
    def run(self) -> int:
        """The most neighbours in a row that are sure to share all operands but the code."""
        if self.format.group_index:
            return 1
        columns = (each.per[1] for each in self.format.operands.values() if each.name != CODE)
        return math.gcd(self.shape[1], *filter(None, columns))

    def envelope(self) -> Array:
        """The scale times the largest code, since a kernel may multiply a code before it takes the zero away.

        Float codes of eight bits span so many binades that each has only its own size.
        """
        if self.format.has_wide_codes:
            values = self.decode()
            return np.abs(values, out=values)
        run = math.gcd(self.run, _LONGEST_RUN)
        with np.errstate(all="ignore"):
            sizes = self.spread(SCALE, np.abs(self.scales) * np.float32(self.format.peak), run=run)
            if BIAS in self.format.operands:
                sizes = sizes + self.spread(BIAS, np.abs(self.numbers(BIAS)), run=run)
        return np.broadcast_to(sizes, (self.shape[0], self.shape[1] // run))

    def by_element(self, name: str) -> Array:
        """Float64 `[out, in]`. An absent zero or bias is 0, and the scale includes the outer operands."""
        if name not in self.format.operands:
            return np.zeros(self.shape)
        numbers = self.scales if name == SCALE else self.numbers(name)
        spread = numbers.reshape(self.shape) if name == CODE else self.spread(name, numbers)
        return np.broadcast_to(spread.astype(np.float64), self.shape)

    def terms(self) -> Terms:
        scales = self.by_element(SCALE)
        with np.errstate(all="ignore"):
            offsets = self.by_element(BIAS) - self.by_element(ZERO) * scales
        codes, has_table = self[CODE].reshape(self.shape), not self.format.operands[CODE].is_integer
        return Terms(scales, self.by_element(CODE), offsets, codes, self.run, 1, has_table)

    def reserved(self) -> dict[str, Array]:
        """By operand, the elements that depend on a pattern which the contract leaves unspecified."""
        found = {}
        for name, operand in self.format.operands.items():
            if operand.reserved and name not in OUTER:
                is_reserved = np.isin(self[name], operand.reserved)
                by_element = is_reserved.reshape(self.shape) if name == CODE else self.spread(name, is_reserved)
                found[name] = by_element & (self.by_element(SCALE) != 0)
        return found

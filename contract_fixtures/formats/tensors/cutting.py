"""Take rows and columns of a weight of several tensors, and join weights, without changing any value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Arrays, Shape
from ...errors import ContractError
from .grids import Grids

if TYPE_CHECKING:  # which imports this module
    from .format import TensorFormat


def take(grids: Grids, rows: Array, columns: range) -> Arrays:
    format, shape = grids.format, (len(rows), len(columns))
    if len(columns) < grids.shape[1] and format.group_index:
        raise ContractError(f"`{format.group_index}` spreads each group of {format.name} over the whole row")
    patterns = {
        name: _to_grid(format, name, _by_row(grids, name, columns)[rows], shape)
        for name in format.storage(grids.shape).placements
    }
    return format.pack(Grids(format, shape, _carried(grids), patterns))


def join(parts: Sequence[Grids]) -> Arrays:
    format, in_ = parts[0].format, parts[0].shape[1]
    shape, carried = (sum(part.shape[0] for part in parts), in_), _carried(parts[0])
    for name, array in carried.items():
        if not all(np.array_equal(part.arrays[name], array) for part in parts):
            raise ContractError(f"{format.name} has one `{name}` for all its rows, and these have different ones")
    patterns = {
        name: _to_grid(format, name, np.concatenate([_by_row(part, name, range(in_)) for part in parts]), shape)
        for name in format.storage(shape).placements
    }
    return format.pack(Grids(format, shape, carried, patterns))


def _carried(grids: Grids) -> Arrays:
    """The tensors that hold no operand, and that the shape does not decide."""
    names = [rule.name for rule in grids.format.rules if rule.may_differ or rule.name == grids.format.group_index]
    return {name: grids.arrays[name] for name in names}


def _by_row(grids: Grids, name: str, columns: range) -> Array:
    """An operand's patterns for some columns, with a row for each row of the weight."""
    (out, in_), (per_rows, per_columns) = grids.shape, grids.format.operands[name].per
    if grids.format.is_flat and per_columns:
        run = math.gcd(in_, per_columns, columns.start, columns.stop)
        entries = np.arange(out * in_ // run).reshape(out, -1)[:, columns.start // run : columns.stop // run]
        return np.asarray(grids[name][0, entries // (per_columns // run)])
    by_row = grids[name][np.arange(out) // (per_rows or out)]
    if per_columns is None:
        return by_row
    return by_row[:, columns.start // per_columns : math.ceil(columns.stop / per_columns)]


def _to_grid(format: TensorFormat, name: str, by_row: Array, shape: Shape) -> Array:
    """The reverse, if all that come to share an entry agree on it."""
    operand = format.operands[name]
    per_rows, per_columns = operand.per
    if format.is_flat and per_columns:
        lines, sharing = by_row.reshape(-1, 1), per_columns * by_row.shape[1] // shape[1]
        shared_by = f"every {per_columns} values, across the ends of rows"
    else:
        lines, sharing = by_row, per_rows or shape[0]
        shared_by = f"every {per_rows} rows" if per_rows else "all its rows"
    grid = lines[::sharing]
    if sharing > 1 and not np.array_equal(lines, grid[np.arange(len(lines)) // sharing]):
        raise ContractError(
            f"{format.name} has one entry of {operand.label} for {shared_by}, and these have different ones"
        )
    return grid.reshape(format.grid_shape(name, shape))

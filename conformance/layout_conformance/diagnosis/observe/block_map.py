"""The picture of which block was found at each place of a matrix."""

from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Shape
from contract_fixtures.formats.blocks import arranging

from .matching import source_of
from .observation import BlockObservation, Observation

_MAP_WORK = 1 << 24
MAP_SHOWN = (8, 8)


def is_permutation(used: Array) -> bool:
    return np.array_equal(np.sort(used), np.arange(len(used)))


def blocks_used(read: BlockObservation) -> Array | None:
    """For each place in the grid, the canonical index of the block found there, or -1."""
    if not read.is_complete or len(read.blocks) * read.found.size > _MAP_WORK:
        return None
    found, expected, allowed = map(read.by_block, (read.found, read.expected, read.allowed))
    sources = (source_of(values, expected, allowed, place, telling=0) for place, values in enumerate(found))
    return np.array([-1 if source is None else source for source in sources])


def block_map(read: Observation, used: Array, shown: Shape | None = MAP_SHOWN) -> dict[str, Any]:
    out = read.weight.shape[0]
    blocks = len(used) // out
    grids = [np.arange(len(used)), used]
    width = blocks
    caption = "the block used at each place of the matrix, as row.block"
    layout = read.bench.contract.layout(read.bench.layout)
    if read.bench.writes_layout and layout.keeps_blocks_whole:
        grids = [grid[arranging.block_indices(layout, (out, blocks))] for grid in grids]
        width = blocks if layout.rows else out
        caption = "the blocks in the order that they were written, as row.block"
    rows, columns = shown or (len(used), len(used))
    expected_grid, found_grid = (grid.reshape(-1, width) for grid in grids)
    # The part that is shown starts just before the first wrong block.
    first = np.argwhere(expected_grid != found_grid)[:1].sum(axis=0)
    top, left = np.clip(first - 1, 0, np.maximum(np.subtract(expected_grid.shape, (rows, columns)), 0))
    if width > columns or len(expected_grid) > rows:
        caption += " (the part where the errors begin)"
    expected, found = (
        [
            ["?" if at < 0 else f"{at // blocks}.{at % blocks}" for at in row]
            for row in grid[top : top + rows, left : left + columns]
        ]
        for grid in (expected_grid, found_grid)
    )
    return {"caption": caption, "expected": expected, "found": found}


def map_of(read: Observation) -> dict[str, Any]:
    used = blocks_used(read) if isinstance(read, BlockObservation) else None
    return {} if used is None or (used < 0).all() else {"block_map": block_map(read, used)}

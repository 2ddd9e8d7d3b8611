"""Faults that put right blocks in wrong places."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Bytes, Shape
from contract_fixtures.formats.blocks import arranging
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import INPUT_BLOCK_MAJOR, ROW_MAJOR, Layout
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ...running.trial.read_back import ReadBack, read_fixture
from ...subjects.base import SubjectError
from ...wrong_layout import RealLayout, declared_text, find_layout, swapped_shapes

_RULE_OF_LAYOUT = {ROW_MAJOR: 2, INPUT_BLOCK_MAJOR: 3}
_VARIED_ELEMENTS = 1 << 16  # the most that variations of a tile are tried on
_MAP_WORK = 1 << 24
MAP_SHOWN = (8, 8)


def real_layout(read: ReadBack) -> RealLayout | None:
    """The layout that a wrong answer is right for: the one that the subject reads or, for a converter, writes."""
    bench, format, weight = read.bench, read.format, read.weight

    def fits(layout: Layout) -> bool:
        if bench.role.writes_layout:
            return np.array_equal(read.trial.found, arranging.arrange(format, layout, weight.shape, weight.data))
        return read.is_weight(read.weight_of(arranging.restore(format, layout, weight.shape, read.trial.given.data)))

    declared, is_small = bench.contract.layout(bench.layout), math.prod(weight.shape) <= _VARIED_ELEMENTS
    return find_layout(bench.contract, format, weight.shape[0], declared, fits, variations=is_small)


def wrong_layout(read: ReadBack) -> Diagnosis | None:
    bench, spec, real = read.bench, read.bench.spec, real_layout(read)
    if real is None:
        return None
    declared = declared_text(bench.contract.layout(bench.layout), read.format, real)
    message = f"{bench.role.verb} {read.format.name} as {real.text}, but declares {declared}"
    # What an interface promises is not the subject's to change.
    fix = {"fix": f"Move the blocks to {bench.layout}, which {spec.implements!r} promises."} if spec.implements else {}
    if not real.names:
        return Diagnosis("wrong-layout", message, fix)
    if bench.role.writes_layout and spec.source_layout in real.names:
        message += ": the bytes come back unmoved"
    details = {"layout": real.names[0], "rule": _RULE_OF_LAYOUT.get(bench.layout, 4)}
    return Diagnosis("wrong-layout", message, {**details, **fix, **_small_map(read)})


def misapplied_move(read: ReadBack) -> Diagnosis | None:
    """The right permutation, on a swapped grid or once too often."""
    is_converter = read.bench.role.writes_layout
    for fault, message, data in _converter_guesses(read) if is_converter else _reader_guesses(read):
        if np.array_equal(read.trial.found, data) if is_converter else read.is_weight(read.weight_of(data)):
            return Diagnosis(fault, message, _small_map(read))
    if is_converter:
        return None
    out, in_ = read.weight.shape
    for data in (read.weight.data, *(data for _, _, data in _reader_guesses(read))):
        guess = read.weight_of(data)
        if read.is_matrix(*(each.reshape(in_, out).T for each in (guess.decode(), read.bounds(guess)))):
            return Diagnosis("swapped-grid", f"takes [{out}, {in_}] for {in_} rows of {out}, like GGUF's unreversed ne")
    return None


def _moving_layout(read: ReadBack, *names: str) -> Layout:
    """The first of the declared layouts that moves anything. Failing that, the one that code usually moves to."""
    candidates = map(read.bench.contract.layout, (*names, INPUT_BLOCK_MAJOR))
    return next(layout for layout in candidates if not layout.is_canonical)


def _converter_guesses(read: ReadBack) -> Iterator[tuple[str, str, Bytes]]:
    format, spec, shape = read.format, read.bench.spec, read.weight.shape
    before, target = (read.bench.contract.layout(name) for name in (spec.source_layout, spec.layout))
    layout = _moving_layout(read, spec.layout, spec.source_layout)
    for how, swapped in swapped_shapes(format, layout, shape):
        if before.holds(format, swapped[0]) and not before.is_canonical:
            data = arranging.arrange(
                format, target, swapped, arranging.restore(format, before, swapped, read.trial.given.data)
            )
        else:
            data = arranging.arrange(format, layout, swapped, read.weight.data)
        yield "swapped-grid", f"moves the blocks with {how}", data
    once = arranging.arrange(format, layout, shape, read.weight.data)
    yield "permuted-twice", f"moves the blocks to {layout.name} twice", arranging.arrange(format, layout, shape, once)
    again = arranging.arrange(format, target, shape, read.trial.given.data)
    yield "permuted-twice", f"moves {before.name} blocks as if they had not been moved already", again
    back = arranging.restore(format, before, shape, read.weight.data)
    yield "permuted-twice", f"undoes {before.name} twice", arranging.arrange(format, target, shape, back)


def _reader_guesses(read: ReadBack) -> Iterator[tuple[str, str, Bytes]]:
    format, shape, given = read.format, read.weight.shape, read.trial.given.data
    layout = _moving_layout(read, read.bench.layout)
    for how, swapped in swapped_shapes(format, layout, shape):
        yield "swapped-grid", f"reads {layout.name} with {how}", arranging.restore(format, layout, swapped, given)
    twice = arranging.restore(format, layout, shape, arranging.restore(format, layout, shape, given))
    yield "permuted-twice", f"undoes {layout.name} twice", twice


def is_permutation(used: Array) -> bool:
    return np.array_equal(np.sort(used), np.arange(len(used)))


def blocks_used(read: ReadBack) -> Array | None:
    """For each place in the grid, the canonical index of the block found there, or -1."""
    if not read.is_complete or len(read.blocks) * read.found.size > _MAP_WORK:
        return None
    found, expected, allowed = map(read.by_block, (read.found, read.expected, read.allowed))
    matches = ~np.any(tolerance.outside(found[:, None], expected[None], allowed[None]), axis=2)
    in_place = np.where(matches.diagonal(), np.arange(len(found)), matches.argmax(axis=1))
    return np.where(np.any(matches, axis=1), in_place, -1)


def block_map(read: ReadBack, used: Array, shown: Shape | None = MAP_SHOWN) -> dict[str, Any]:
    out = read.weight.shape[0]
    blocks = len(used) // out
    grids, width = [np.arange(len(used)), used], blocks
    caption = "the block used at each place of the matrix, as row.block"
    layout = read.bench.contract.layout(read.bench.layout)
    if read.bench.role.writes_layout and layout.keeps_blocks_whole:
        grids = [grid[arranging.block_indices(layout, (out, blocks))] for grid in grids]
        width, caption = blocks if layout.rows else out, "the blocks in the order that they were written, as row.block"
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


def _small_map(read: ReadBack) -> dict[str, Any]:
    """The map on the standard fixture if the fault shows there, since that one fits on a screen."""
    bench = read.bench
    try:
        small = read_fixture(bench, bench.limits.telling_shape(bench.format), read.batch)
    except SubjectError:
        small = read
    return map_of(small if small.wrong.any() else read)


def map_of(read: ReadBack) -> dict[str, Any]:
    used = blocks_used(read) if isinstance(read.bench.format, BlockFormat) else None
    return {} if used is None or (used < 0).all() else {"block_map": block_map(read, used)}

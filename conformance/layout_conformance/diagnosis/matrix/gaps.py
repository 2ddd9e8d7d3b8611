"""Faults that leave part of the work undone."""

import math

import numpy as np

from contract_fixtures.arrays import Array

from ...running.trial.case import Diagnosis
from ..observe.location import listing
from ..observe.observation import Observation, Written, observe_fixture

_LARGE = 1 << 22  # elements
_MORE_ROWS = 129  # than any tile has
_MORE_BLOCKS = 8
_TELLING_WIDTH = 8  # so many zeros in a row are no chance


def no_output(read: Observation) -> Diagnosis:
    return Diagnosis("unwritten-rows", f"gives no output at all for {list(read.weight.shape)}")


def unwritten_rows(read: Observation) -> Diagnosis | None:
    wrong = np.any(read.wrong, axis=1)
    out, in_ = read.weight.shape
    blank = read.blank_rows & wrong
    if read.is_blank or wrong.all():
        return None
    garbled = ~blank & (read.wrong.mean(axis=1) > 0.5) & ~np.isnan(read.found).all(axis=1)
    if garbled.sum() * in_ > read.block_width:  # one damaged scale garbles one block, whatever the weight
        blank |= garbled & np.any(read.leftovers, axis=1)
    # A row index that wraps also writes over other rows, but over no more than it leaves out.
    if not blank.any() or (wrong & ~blank).sum() > blank.sum():
        return None
    first, last = np.flatnonzero(blank)[[0, -1]]
    if not read.is_complete and not (wrong & ~read.blank_rows)[first : last + 1].any():
        blank[first:] |= read.blank_rows[first:]  # a row whose few sampled weights are zero looks right
    return Diagnosis("unwritten-rows", f"gives no output for row{listing(blank)} of {out}, at in = {in_}")


def dropped_blocks(read: Observation) -> Diagnosis | None:
    if read.is_blank:
        return None
    in_ = read.weight.shape[1]
    block_of_column = read.columns // read.block_width
    dropped = np.zeros(-(-in_ // read.block_width), bool)
    dropped[block_of_column[np.any(read.wrong, axis=0)]] = True
    rows = np.any(read.wrong, axis=1)
    if dropped.all():
        return _stops_early(read)
    if read.found[rows][:, dropped[block_of_column]].any():  # not zeros, but perhaps never written
        garbled = read.batch is None and rows.sum() > 1 and read.wrong[rows][:, dropped[block_of_column]].mean() > 0.5
        unset = block_of_column[np.any(read.leftovers, axis=0)] if garbled else []
        if not np.array_equal(np.unique(unset), np.flatnonzero(dropped)):
            return None
    if read.format.is_float and read.wrong.sum() < 2 < len(rows):
        return None  # a single lost weight is no lost block column
    where = "" if rows.all() or not read.is_complete else f", in row{listing(rows)}"
    return Diagnosis(
        "dropped-blocks", f"leaves out {read.block_noun}{listing(dropped)} of a row of {len(dropped)}{where}"
    )


def _stops_early(read: Observation) -> Diagnosis | None:
    """Whole blocks are zeros, all the others are right, and which they are depends on the place alone."""
    out, in_ = read.weight.shape
    width = read.block_width
    if not read.is_complete or in_ % width or width < _TELLING_WIDTH:
        return None

    def lost(each: Observation) -> Array | None:
        wrong, filled = (np.any(cells.reshape(out, -1, width), axis=2) for cells in (each.wrong, each.found != 0))
        return None if (wrong & filled).any() else np.asarray(wrong)

    if (blocks := lost(read)) is None or (again := lost(read.of_other_values())) is None or (blocks != again).any():
        return None
    row, block = np.argwhere(blocks)[0]
    message = f"leaves out {blocks.sum()} of the {blocks.size} blocks, of which the first is block {block} of row {row}"
    return Diagnosis("dropped-blocks", message)


def no_output_for_any_weight(read: Observation) -> Diagnosis | None:
    """Nothing comes out. That may be a remainder of rows, of blocks or of the batch, and more of each shows which."""
    bench = read.bench
    out, in_ = read.weight.shape
    if isinstance(read, Written):  # a scale of zero under real codes is a fault of its own
        is_empty = not read.answer.written.data.any()
        return Diagnosis("unwritten-rows", "returns nothing but zero bytes") if is_empty else None
    for shape in ((out + _MORE_ROWS, in_), (out, in_ + _MORE_BLOCKS * bench.format.unit)):
        if math.prod(shape) <= _LARGE:
            larger = read.of_fixture(bench.limits.shape(bench.format, shape))
            if larger.wrong.any() and (found := unwritten_rows(larger) or dropped_blocks(larger)):
                return found
    if read.batch and read.batch > 1 and observe_fixture(bench, (out, in_), 1).trial.holds:
        return Diagnosis("batch-rows", f"gives no output for a batch of {read.batch}")
    if read.with_some_output is not read:
        return None
    usual = observe_fixture(bench, bench.limits.telling_shape(bench.format), read.batch and 1)
    if not read.found.any() and not usual.found.any():
        message = "returns only zeros, for any weight: it writes nothing, or all its scales come out as zero"
        return Diagnosis("unknown", message)
    return no_output(read)

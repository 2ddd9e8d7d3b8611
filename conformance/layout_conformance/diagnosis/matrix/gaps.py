"""Faults that leave part of the work undone."""

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import ROW_MAJOR

from ...running.trial.bench import Bench, Trial
from ...running.trial.case import Diagnosis
from ...running.trial.read_back import ReadBack
from ...subjects.memory import POISON
from ..observe.location import listing

_TELLING_WIDTH = 8  # so many zeros in a row are no chance


def _blank_rows(read: ReadBack) -> Array:
    """Rows that are wrong and hold one value throughout: zero, or a caller's filler. Any other NaN was written."""
    found = read.found
    same = (found == found[:, :1]).all(axis=1) if found.shape[1] > 1 else found[:, 0] == 0
    answer = read.trial.found
    is_filler = read.trial.answer.allowed is None or (answer[np.isnan(answer)].view(np.uint8) == POISON).all()
    blank: Array = (same & np.isfinite(found[:, 0])) | (np.isnan(found).all(axis=1) & is_filler)
    return blank


def is_blank(read: ReadBack) -> bool:
    return bool(_blank_rows(read).all())


def no_output(read: ReadBack) -> Diagnosis:
    return Diagnosis("unwritten-rows", f"gives no output at all for {list(read.weight.shape)}")


def unwritten_rows(read: ReadBack) -> Diagnosis | None:
    wrong, (out, in_) = np.any(read.wrong, axis=1), read.weight.shape
    blank = _blank_rows(read) & wrong
    if is_blank(read) or wrong.all():
        return None
    garbled = ~blank & (read.wrong.mean(axis=1) > 0.5) & ~np.isnan(read.found).all(axis=1)
    if garbled.sum() * in_ > read.block_width:  # one damaged scale garbles one block, whatever the weight
        blank |= garbled & np.any(read.leftovers, axis=1)
    # A row index that wraps also writes over other rows, but over no more than it leaves out.
    if not blank.any() or (wrong & ~blank).sum() > blank.sum():
        return None
    first, last = np.flatnonzero(blank)[[0, -1]]
    if not read.is_complete and not (wrong & ~_blank_rows(read))[first : last + 1].any():
        blank[first:] |= _blank_rows(read)[first:]  # a row whose few sampled weights are zero looks right
    return Diagnosis("unwritten-rows", f"gives no output for row{listing(blank)} of {out}, at in = {in_}")


def dropped_blocks(read: ReadBack) -> Diagnosis | None:
    if is_blank(read):
        return None
    format, in_ = read.bench.format, read.weight.shape[1]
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
    if format.is_float and read.wrong.sum() < 2 < len(rows):
        return None  # a single lost weight is no lost block column
    unit = "element" if format.is_float else "block" if isinstance(format, BlockFormat) else "group"
    where = "" if rows.all() or not read.is_complete else f", in row{listing(rows)}"
    return Diagnosis("dropped-blocks", f"leaves out {unit}{listing(dropped)} of a row of {len(dropped)}{where}")


def _stops_early(read: ReadBack) -> Diagnosis | None:
    """Whole blocks are zeros, all the others are right, and which they are depends on the place alone."""
    (out, in_), width = read.weight.shape, read.block_width
    if not read.is_complete or in_ % width or width < _TELLING_WIDTH:
        return None

    def lost(each: ReadBack) -> Array | None:
        wrong, filled = (np.any(cells.reshape(out, -1, width), axis=2) for cells in (each.wrong, each.found != 0))
        return None if (wrong & filled).any() else np.asarray(wrong)

    other = fixture(read.weight.format, (out, in_), seed=1, contract=read.bench.contract).canonical
    if (blocks := lost(read)) is None or (again := lost(read.again(other, "wide"))) is None or (blocks != again).any():
        return None
    row, block = np.argwhere(blocks)[0]
    message = f"leaves out {blocks.sum()} of the {blocks.size} blocks, of which the first is block {block} of row {row}"
    return Diagnosis("dropped-blocks", message)


def wrong_length(bench: Bench, trial: Trial) -> Diagnosis:
    """A converter's output is too short or too long."""
    format, (out, in_), size = bench.block_format, trial.given.shape, trial.found.size
    columns = in_ // format.elements
    grid = trial.inputs.weight.data.reshape(out, columns, format.bytes)
    cuts = {
        "dropped-blocks": (out, size // (out * format.bytes), "blocks of each row", 1),
        "unwritten-rows": (size // (columns * format.bytes), columns, "rows", 0),
    }
    for fault, (rows, blocks, what, axis) in cuts.items():
        if 0 < size == rows * blocks * format.bytes < trial.answer.expected.size and bench.contract.layout(
            bench.spec.layout
        ).holds(format, rows):
            kept = PackedWeight(
                format.name,
                ROW_MAJOR,
                (rows, blocks * format.elements),
                grid[:rows, :blocks].copy(),
                contract=bench.contract,
            )
            if np.array_equal(trial.found, kept.to_layout(bench.spec.layout).data):
                return Diagnosis(
                    fault, f"writes only the first {(rows, blocks)[axis]} of the {grid.shape[axis]} {what}"
                )
    padded = size > trial.answer.expected.size and np.array_equal(
        trial.found[: trial.answer.expected.size], trial.answer.expected
    )
    message = f"returns {size} bytes for {format.name} [{out}, {in_}], which takes {trial.answer.expected.size}"
    if size in (2 * trial.answer.expected.size, 4 * trial.answer.expected.size, 8 * trial.answer.expected.size):
        message += "; is the array's dtype uint8?"
    if padded:
        message += "; the bytes are right, but padding follows them"
    return Diagnosis("unknown", message)

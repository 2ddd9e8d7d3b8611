"""Faults that leave part of the work undone."""

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.layouts import ROW_MAJOR

from ..cases.bench import Bench, Trial
from .faults import Diagnosis
from .location import listing
from .reading import Reading


def _blank_rows(reading: Reading) -> Array:
    """Rows that are wrong and hold one value throughout: zero, NaN or a caller's filler."""
    found = reading.found
    same = (found == found[:, :1]).all(axis=1) if found.shape[1] > 1 else found[:, 0] == 0
    blank: Array = same | np.isnan(found).all(axis=1)
    return blank


def is_blank(reading: Reading) -> bool:
    return bool(_blank_rows(reading).all())


def unwritten_rows(reading: Reading) -> Diagnosis | None:
    wrong, (out, in_) = np.any(reading.wrong, axis=1), reading.weight.shape
    blank = _blank_rows(reading) & wrong
    if is_blank(reading) or wrong.all():
        return None
    garbled = ~blank & (reading.wrong.mean(axis=1) > 0.5)
    if garbled.sum() * in_ > reading.format.elements:  # one damaged scale garbles one block, whatever the weight
        blank |= garbled & np.any(reading.leftovers, axis=1)
    # A row index that wraps also writes over other rows, but over no more than it leaves out.
    if not blank.any() or (wrong & ~blank).sum() > blank.sum():
        return None
    first, last = np.flatnonzero(blank)[[0, -1]]
    if not reading.is_complete and not (wrong & ~_blank_rows(reading))[first : last + 1].any():
        blank[first:] |= _blank_rows(reading)[first:]  # a row whose few sampled weights are zero looks right
    return Diagnosis("unwritten-rows", f"gives no output for row{listing(blank)} of {out}, at in = {in_}")


def dropped_blocks(reading: Reading) -> Diagnosis | None:
    if is_blank(reading):
        return None
    format, in_ = reading.format, reading.weight.shape[1]
    block_of_column = reading.columns // format.elements
    dropped = np.zeros(in_ // format.elements, bool)
    dropped[block_of_column[np.any(reading.wrong, axis=0)]] = True
    rows = np.any(reading.wrong, axis=1)
    if dropped.all():
        return None
    if reading.found[rows][:, dropped[block_of_column]].any():  # not zeros, but perhaps never written
        garbled = (
            reading.batch is None and rows.sum() > 1 and reading.wrong[rows][:, dropped[block_of_column]].mean() > 0.5
        )
        unset = block_of_column[np.any(reading.leftovers, axis=0)] if garbled else []
        if not np.array_equal(np.unique(unset), np.flatnonzero(dropped)):
            return None
    if format.is_float and reading.wrong.sum() < 2 < len(rows):
        return None  # a single lost weight is no lost block column
    unit = "element" if format.is_float else "block"
    where = "" if rows.all() or not reading.is_complete else f", in row{listing(rows)}"
    return Diagnosis("dropped-blocks", f"leaves out {unit}{listing(dropped)} of a row of {len(dropped)}{where}")


def wrong_length(bench: Bench, trial: Trial) -> Diagnosis:
    """A converter's output is too short or too long."""
    format, (out, in_), size = bench.format, trial.given.shape, trial.found.size
    columns = in_ // format.elements
    grid = trial.vectors.weight.data.reshape(out, columns, format.bytes)
    cuts = {
        "dropped-blocks": (out, size // (out * format.bytes), "blocks of each row", 1),
        "unwritten-rows": (size // (columns * format.bytes), columns, "rows", 0),
    }
    for fault, (rows, blocks, what, axis) in cuts.items():
        if 0 < size == rows * blocks * format.bytes < trial.expected.size and bench.contract.layout(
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
    padded = size > trial.expected.size and np.array_equal(trial.found[: trial.expected.size], trial.expected)
    message = f"returns {size} bytes for {format.name} [{out}, {in_}], which takes {trial.expected.size}"
    if size in (2 * trial.expected.size, 4 * trial.expected.size, 8 * trial.expected.size):
        message += "; is the array's dtype uint8?"
    return Diagnosis("unknown", message + "; the bytes are right, but padding follows them" * padded)

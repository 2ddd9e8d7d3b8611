"""Say where a part's values are wrong: in a pattern, or in some rows, columns or blocks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array

from .findings import Finding, Relation, fault
from .guessing import PROBE_ROWS, RowSample
from .noise import RUN, noise_of
from .parts import TensorPart
from .patterns import pattern_of
from .reading import Reading, Test
from .views import bands, spread_rows

_FITTED_ROWS = 128
_STANDS_OUT = 8  # times the error of a row's quieter runs
_MOVED_WITHOUT_SCALES = 0.45  # the error that codes have under another row's scales


def wrong_values(reading: Reading, wanted: TensorPart, few: RowSample) -> Finding:
    """Returns the finding for a part that is no other tensor, and has had no other step."""
    converted = few.part
    is_local = 0 < reading.wrong_rows <= reading.rows_read / 2 and few.resembles(few.read(wanted))
    probe = RowSample.of(converted, count=_FITTED_ROWS)
    pattern = None if is_local else pattern_of(wanted.floats(probe.rows), probe.found, noise_of(converted))
    rows = tuple(reading.first_rows)
    is_in_blocks = bool(rows) and _has_quiet_runs(wanted, converted, np.array(rows[:PROBE_ROWS]))
    # A factor or shift for each block also fits a few wrong blocks or columns, and says less.
    is_vague = pattern and pattern.amount is None and pattern.relation in (Relation.SCALED, Relation.SHIFTED)
    if pattern and not (is_vague and (is_in_blocks or reading.wrong_columns)):
        return pattern
    if converted.is_vector:
        return _wrong_elements(reading, wanted, converted)
    if 0 < len(reading.wrong_columns) < RUN // 2 or (reading.wrong_columns and not is_in_blocks):
        detail = _listed("column", reading.wrong_columns, len(reading.wrong_columns), converted.shape[1])
        finding = fault(Relation.WRONG_COLUMNS, "some of its columns are wrong", detail)
        return replace(finding, columns=reading.wrong_columns)
    if is_in_blocks:
        columns = reading.first_columns if converted.group_order is None else range(0)
        where = f", {_listed('column', columns, len(columns))}" if columns else ""
        detail = f"in {reading.wrong_rows:,} of {reading.rows_read:,} rows; the first is row {rows[0]}{where}"
        finding = fault(Relation.WRONG_BLOCKS, "some of its blocks are wrong", detail)
        return replace(finding, rows=rows, columns=tuple(columns))
    if rows and (moved := _moved_rows(reading, wanted, converted)):
        return moved
    if rows and (is_local or _has_right_rows(reading)):
        detail = _listed("row", rows, reading.wrong_rows, reading.rows_read)
        return replace(fault(Relation.WRONG_ROWS, "some of its rows are wrong", detail), rows=rows)
    return _differs(reading, wanted.floats(probe.rows), probe.found)


def _has_quiet_runs(wanted: TensorPart, converted: TensorPart, rows: Array) -> bool:
    """Whether the error of these wrong rows is in a few places, and the rest of each row has far less."""
    errors = np.square(converted.floats(rows) - wanted.floats(rows), dtype=float)
    if converted.group_order is not None:
        errors = errors[:, converted.group_order]
    runs = np.add.reduceat(errors, np.arange(0, errors.shape[1], RUN), axis=1)
    return bool(np.mean(runs.max(axis=1) > _STANDS_OUT * np.quantile(runs, 0.4, axis=1, method="lower")) > 0.5)


def _has_right_rows(reading: Reading) -> bool:
    """Whether some rows passed, though the others are far from it."""
    return reading.wrong_rows < reading.rows_read and reading.excess > 3


def _differs(reading: Reading, wanted: Array, found: Array) -> Finding:
    products = (
        np.sum(first * second, dtype=float) for first, second in ((wanted, found), (wanted, wanted), (found, found))
    )
    shared, *energies = products
    cosine = float(np.nan_to_num(shared / np.sqrt(energies[0] * energies[1])))
    detail = f"error {reading.error:.2g}, cosine {cosine:.2f}"
    if cosine < 0.3:
        return fault(Relation.DIFFERS, "its values are unrelated to the source's", detail)
    why = _WHY[next(test for test in _WHY if test in reading.failed)]
    return fault(Relation.DIFFERS, f"its values are no rounding of the source's: {why}", detail)


_WHY = {
    Test.NEAREST: "it does not hold the nearest that it could",
    Test.FIT: "its scales do not fit their values",
    Test.UNRELATED: "its errors follow the source's values, as when scales are misplaced",
    Test.UNDERFLOW: "some are too small for its format",
}


def _listed(what: str, firsts: Sequence[int], count: int, total: int | None = None) -> str:
    """Returns in words which are wrong, from the first few and their count."""
    among = f" of {total:,}" if total else ""
    if count == 1:
        return f"{what} {firsts[0]}{among}"
    if count == len(firsts) == firsts[-1] - firsts[0] + 1:
        return f"{what}s {firsts[0]} to {firsts[-1]}{among}"
    more = f" and {count - 4:,} more" if count > 4 else ""
    return f"{what}s {', '.join(map(str, firsts[:4]))}{more}{among}"


def _wrong_elements(reading: Reading, wanted: TensorPart, converted: TensorPart) -> Finding:
    if not converted.is_quantized and 0 < reading.wrong_values <= max(1, converted.size / 2):
        wrong = reading.wrong_columns
        finding = fault(
            Relation.WRONG_ROWS,
            "some of its elements are wrong",
            _listed("element", wrong, reading.wrong_values, converted.size),
        )
        return replace(finding, columns=wrong)
    row = np.zeros(1, int)
    return _differs(reading, wanted.floats(row), converted.floats(row))


def _moved_rows(reading: Reading, wanted: TensorPart, converted: TensorPart) -> Finding | None:
    """Returns a finding if some of the wrong rows are each another row of the source."""
    rows = np.array(reading.first_rows)[spread_rows(len(reading.first_rows), PROBE_ROWS)]
    probe = RowSample(converted, rows, converted.floats(rows))
    best = np.full(len(rows), np.inf)
    nearest = np.zeros(len(rows), int)
    for band in bands(range(wanted.shape[0]), max(wanted.shape[1], len(rows))):
        among = wanted.floats(band)
        apart = np.nan_to_num(np.einsum("ij,ij->i", among, among) - 2 * probe.found @ among.T, nan=np.inf)
        is_nearer = apart.min(axis=1) < best
        nearest[is_nearer] = band[apart.argmin(axis=1)][is_nearer]
        best[is_nearer] = apart.min(axis=1)[is_nearer]
    is_many = reading.wrong_rows > reading.rows_read / 2
    others = wanted.floats(nearest)
    is_like = probe.resembles(others) or (is_many and probe.error(others) < _MOVED_WITHOUT_SCALES)
    if (nearest == rows).any() or not probe.found.any() or not is_like:
        return None
    detail = f"row {rows[0]} holds the source's row {nearest[0]}"
    if reading.wrong_rows > 1:
        detail += f"; {_listed('row', reading.first_rows, reading.wrong_rows, reading.rows_read)} are wrong"
    finding = fault(Relation.WRONG_ROWS, "some of its rows hold other rows' values", detail)
    if is_many:
        finding = fault(Relation.REORDERED, "its rows are in another order", detail)
    return replace(finding, rows=tuple(reading.first_rows))

"""Faults that take right values from the wrong place: another row, another block, or one place twice."""

import math

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Part
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ...running.trial.read_back import ReadBack, read_fixture
from ..bits import block_order
from ..bits.samples import in_whole_blocks, samples
from ..observe.location import listing, of_part

_MOST_MATCHED = 64
_TELLING = 4  # values that are not zero, without which a match may be chance
_LONGEST_SOLVED = 1024  # row

# What a block may take from another one, and the fault that this is.
_BORROWED = (
    ("scale", "wrong-scale", (Part.SCALE,)),
    ("min", "wrong-offset", (Part.MIN,)),
    ("scale and min", "wrong-scale", (Part.SCALE, Part.MIN)),
    ("sub-scales", "sub-scales", (Part.SUB_SCALE,)),
    ("scale and sub-scales", "wrong-scale", (Part.SCALE, Part.MIN, Part.SUB_SCALE)),
    ("high bits", "high-bits", (Part.HIGH,)),
    ("codes", "misplaced-blocks", (Part.CODE, Part.HIGH)),
)


def source_of(values: Array, candidates: Array, allowed: Array, near: int) -> int | None:
    """The row of `candidates` that has these values. Of several, the nearest."""
    rows = np.arange(len(candidates))
    for columns in (slice(0, 2), slice(None)):  # the first look rules out nearly all
        rows = rows[(np.abs(candidates[rows, columns] - values[columns]) <= allowed[rows, columns]).all(axis=1)]
    if not len(rows) or np.count_nonzero(np.abs(values) > 2 * allowed[rows[0]]) < _TELLING:
        return None
    return int(rows[np.abs(rows - near).argmin()])


def row_sources(read: ReadBack) -> Diagnosis | None:
    wrong = np.any(read.wrong, axis=1)
    sources = {}
    for row in np.flatnonzero(wrong & np.any(read.found != 0, axis=1) & np.isfinite(read.found).all(axis=1)):
        source = source_of(read.found[row], read.expected, read.allowed, int(row))
        if source is None:
            return None
        sources[int(row)] = source
        if len(sources) == _MOST_MATCHED:
            break
    if not sources:
        return None
    shifts = {source - row for row, source in sources.items()}
    if len(shifts) == 1:
        rule = f"row r gets row r {'+' if min(shifts) > 0 else '−'} {abs(min(shifts))}"
    else:
        these, those = (", ".join(map(str, list(each)[:6])) for each in (sources, sources.values()))
        rule = f"rows {these} get rows {those}"
    message = f"gives row{listing(wrong)} of {len(wrong)} the results of other rows: {rule}"
    return Diagnosis("misplaced-rows", message, block_order.map_of(read))


def carried_rows(read: ReadBack) -> Diagnosis | None:
    """What is too much in each wrong row is the result of an earlier row."""
    errors, allowed = read.found - read.expected, read.allowed + read.rounding * np.abs(read.found)
    wrong = np.flatnonzero(np.any(read.wrong, axis=1))[:_MOST_MATCHED]
    for back in range(1, min(wrong[0], _MOST_MATCHED) + 1):
        earlier, slack = read.found[wrong - back], allowed[wrong] + allowed[wrong - back]
        if np.count_nonzero(earlier) >= _TELLING and not tolerance.outside(errors[wrong], earlier, slack).any():
            return Diagnosis("accumulates", f"adds the result of row r − {back} to that of row r, from row {wrong[0]}")
    return None


def column_counts(read: ReadBack) -> Diagnosis | None:
    """In the rows that are wrong, each column counts a whole number of times."""
    if read.batch is None:
        return None
    rows = np.any(read.wrong, axis=1)
    found, expected = read.found[rows], read.expected[rows]
    sizes = (expected * expected).sum(axis=0)
    counts = np.where(sizes > 0, np.rint((found * expected).sum(axis=0) / sizes), 1)
    if not (counts.min() >= 0 and 2 <= counts.max() <= 8) or read.wrong.sum() < _TELLING:
        return None
    if tolerance.outside(found, counts * expected, (counts + 1) * read.allowed[rows]).any():
        return None
    in_, unit = read.weight.shape[1], read.bench.format.unit
    if read.is_complete and in_ > unit and in_ % unit == 0 and rows.all():
        by_block = counts.reshape(-1, unit)
        if (by_block == by_block[0]).all():
            return None  # every block is misread alike
    repeated = np.isin(np.arange(in_), read.columns[counts > 1])
    times = "twice" if counts.max() == 2 else f"up to {counts.max():.0f} times"
    among = "" if read.is_complete else ", of those that were read"
    where = "" if rows.all() else f", in row{listing(rows)}"
    return Diagnosis("double-counted", f"adds in column{listing(repeated)} of in = {in_} {times}{among}{where}")


def block_sources(read: ReadBack) -> Diagnosis | None:
    """Each wrong block is another one, or nothing, which is what lies past the end."""
    format, (out, in_) = read.format, read.weight.shape
    if in_ % format.unit:
        return None
    read = in_whole_blocks(read)
    found, wrong = (each.reshape(out, -1, format.unit) for each in (read.found, read.wrong))
    # A float weight may be read from any element on.
    candidates, allowed = (
        np.lib.stride_tricks.sliding_window_view(each.reshape(-1), format.unit)[:: format.elements]
        for each in (read.weight.decode(), read.bounds(read.weight))
    )
    moves = []
    for row, place in np.argwhere(np.any(wrong, axis=2))[:_MOST_MATCHED]:
        values, column = found[row, place], read.columns[place * format.unit]
        if np.isfinite(values).all() and values.any():
            moves.append(((row, column), source_of(values, candidates, allowed, _index(read, row, column))))
    matched = [(place, source) for place, source in moves if source is not None and source != _index(read, *place)]
    if not matched or len(matched) < 0.9 * len(moves):
        return None
    noun = "element" if format.is_float else "block"
    (row, column), (other_row, other) = matched[0][0], divmod(matched[0][1], in_ // format.elements)
    message = (
        f"reads each {noun} right, but takes some from other places: row {row}, {noun} {column // format.elements} "
        f"gets row {other_row}, {noun} {other}"
    )
    return Diagnosis("misplaced-blocks", message, block_order.map_of(read))


def _index(read: ReadBack, row: int, column: int) -> int:
    return (row * read.weight.shape[1] + column) // read.format.elements


def borrowed_part(read: ReadBack) -> Diagnosis | None:
    """A block's result depends on other blocks, and is right once they all have one part in common."""
    if read.format.is_float or samples(read):
        return None
    for what, fault, parts in _BORROWED:
        chosen = of_part(read.format, *parts)
        if chosen.any() and all(
            read.with_bits(np.where(chosen, donor, read.bits)).trial.holds for donor in read.bits[[0, -1]]
        ):
            message = f"gives some {read.format.name} blocks the {what} of another block{_lender(read, chosen)}"
            return Diagnosis(fault, message)
    return None


def _lender(read: ReadBack, chosen: Array) -> str:
    if not read.is_complete or len(read.bits) > 1 << 12:
        return ""
    at, width = int(np.any(read.by_block(read.wrong), axis=1).argmax()), len(read.bits) // read.weight.shape[0]
    mixed = np.where(chosen, read.bits, read.bits[at])
    guesses = read.bench.weight_of_bits(mixed, (len(mixed), read.format.elements))
    source = source_of(read.by_block(read.found)[at], guesses.decode(), read.bounds(guesses), at)
    if source is None:
        return ""
    return f": row {at // width}, block {at % width} gets that of row {source // width}, block {source % width}"


def column_sources(read: ReadBack) -> Diagnosis | None:
    """With more rows than columns, a read-back gives away which columns each activation really meets."""
    bench, in_ = read.bench, read.weight.shape[1]
    if read.batch is None or in_ > _LONGEST_SOLVED or (samples(read) and not read.format.is_float):
        return None
    shape = bench.limits.shape(read.format, (in_ + 64, in_))
    if math.prod(shape) * in_ // read.batch > 1 << 27:
        return None
    tall = read_fixture(bench, shape, read.batch, "wide")
    if not (tall.is_complete and tall.wrong.any() and np.isfinite(tall.found).all()):
        return None
    met = np.rint(np.linalg.solve(tall.expected.T @ tall.expected, tall.expected.T @ tall.found))
    strays = met * (1 - np.eye(in_)) > 0
    if not strays.any() or tolerance.outside(tall.found, tall.expected @ met, (tall.allowed @ np.abs(met)) * 2).any():
        return None
    column, activation = np.argwhere(strays)[0]
    message = (
        f"multiplies column{listing(np.any(strays, axis=1))} of in = {in_} by other activations: column {column} "
        f"meets x[{activation}]"
    )
    return Diagnosis("misplaced-blocks", message)


def distant_columns(read: ReadBack) -> Diagnosis | None:
    """In a row too long to solve for: an activation meets a column of another block, beside its own or in its place."""
    in_ = read.weight.shape[1]
    if read.batch is None or in_ <= _LONGEST_SOLVED or not np.isfinite(read.found).all():
        return None
    used = np.any(read.wrong, axis=0) & np.any(read.found != 0, axis=0)
    candidates, allowed = read.weight.decode().T, read.bounds(read.weight).T
    met = []
    for place in np.flatnonzero(used)[:_MOST_MATCHED]:
        own, found = int(read.columns[place]), read.found[:, place]
        slack = allowed + read.allowed[:, place]
        sources = (source_of(each, candidates, slack, own) for each in (found, found - read.expected[:, place]))
        column = next((each for each in sources if each is not None), own)
        if column // read.format.unit == own // read.format.unit:
            return None
        met.append((column, own))
    if len(met) < _TELLING:
        return None
    message = f"multiplies some columns of in = {in_} by other activations: column {met[0][0]} meets x[{met[0][1]}]"
    return Diagnosis("misplaced-blocks", message)

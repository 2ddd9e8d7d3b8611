"""Faults that take right values from the wrong place: another row, another block, or one place twice."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.block_map import map_of
from ..observe.location import listing
from ..observe.margins import NEARLY_ALL
from ..observe.matching import MOST_MATCHED, TELLING, source_of
from ..observe.observation import Observation, Written

_MOST_SOLVED_WORK = 1 << 27
_LONGEST_SOLVED = 1024  # row
_MOST_REPEATS = 8  # of one column: the parts of a split row


def row_sources(read: Observation) -> Diagnosis | None:
    wrong = np.any(read.wrong, axis=1)
    sources = {}
    for row in np.flatnonzero(wrong & np.any(read.found != 0, axis=1) & np.isfinite(read.found).all(axis=1)):
        source = source_of(read.found[row], read.expected, read.allowed, int(row))
        if source is None:
            return None
        sources[int(row)] = source
        if len(sources) == MOST_MATCHED:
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
    return Diagnosis("misplaced-rows", message, map_of(read))


def carried_rows(read: Observation) -> Diagnosis | None:
    """What is too much in each wrong row is the result of an earlier row."""
    errors = read.found - read.expected
    allowed = read.allowed + read.rounding * np.abs(read.found)
    wrong = np.flatnonzero(np.any(read.wrong, axis=1))[:MOST_MATCHED]
    for back in range(1, min(wrong[0], MOST_MATCHED) + 1):
        earlier = read.found[wrong - back]
        slack = allowed[wrong] + allowed[wrong - back]
        if np.count_nonzero(earlier) >= TELLING and not tolerance.outside(errors[wrong], earlier, slack).any():
            return Diagnosis("accumulates", f"adds the result of row r − {back} to that of row r, from row {wrong[0]}")
    return None


def column_counts(read: Observation) -> Diagnosis | None:
    """In the rows that are wrong, each column counts a whole number of times."""
    if read.batch is None:
        return None
    rows = np.any(read.wrong, axis=1)
    found = read.found[rows]
    expected = read.expected[rows]
    sizes = (expected * expected).sum(axis=0)
    counts = np.where(sizes > 0, np.rint((found * expected).sum(axis=0) / sizes), 1)
    if not (counts.min() >= 0 and 2 <= counts.max() <= _MOST_REPEATS) or read.wrong.sum() < TELLING:
        return None
    if tolerance.outside(found, counts * expected, (counts + 1) * read.allowed[rows]).any():
        return None
    in_ = read.weight.shape[1]
    unit = read.bench.format.unit
    if read.is_complete and in_ > unit and in_ % unit == 0 and rows.all():
        by_block = counts.reshape(-1, unit)
        if (by_block == by_block[0]).all():
            return None  # every block is misread alike
    repeated = np.isin(np.arange(in_), read.columns[counts > 1])
    times = "twice" if counts.max() == 2 else f"up to {counts.max():.0f} times"
    among = "" if read.is_complete else ", of those that were read"
    where = "" if rows.all() else f", in row{listing(rows)}"
    return Diagnosis("double-counted", f"adds in column{listing(repeated)} of in = {in_} {times}{among}{where}")


def swapped_axes(read: Observation) -> Diagnosis | None:
    """The values are those of the weight with its rows and columns exchanged, in one direction or the other."""
    out, in_ = read.weight.shape
    values = read.weight.decode()
    allowed = read.bounds(read.weight)
    if read.is_matrix(values.reshape(in_, out).T, allowed.reshape(in_, out).T):
        return Diagnosis("swapped-grid", f"takes [{out}, {in_}] for {in_} rows of {out}, like GGUF's unreversed ne")
    if read.is_matrix(values.T.reshape(out, in_), allowed.T.reshape(out, in_)):
        return Diagnosis("swapped-grid", f"goes through [{out}, {in_}] column by column, and not row by row")
    return None


def block_sources(read: Observation) -> Diagnosis | None:
    """Each wrong block is another one, or nothing, which is what lies past the end."""
    out, in_ = read.weight.shape
    width = max(read.format.unit, read.block_width)
    if in_ % width:
        return None
    read = read.in_whole_blocks
    found = read.found.reshape(out, -1, width)
    # Plain floats may be read from any element on.
    step = 1 if read.bench.contract.format(read.weight.format).is_float else width
    candidates = sliding_window_view(read.weight.decode().reshape(-1), width)[::step]
    allowed = sliding_window_view(read.bounds(read.weight).reshape(-1), width)[::step]
    if isinstance(read, Written):  # a block that comes from elsewhere gets the scale of the largest that it overlaps
        allowed = allowed.max(axis=1, keepdims=True)
    tried = 0
    moves = []
    for row, place in np.argwhere(np.any(read.wrong.reshape(found.shape), axis=2))[:MOST_MATCHED]:
        if np.isfinite(found[row, place]).all() and np.ptp(found[row, place]):
            tried += 1
            own = row * in_ + read.columns[place * width]
            source = source_of(found[row, place], candidates, allowed, own // step)
            moves += [] if source is None or source * step == own else [(own, source * step)]
    if not moves or len(moves) < NEARLY_ALL * tried:
        return None
    noun = read.block_noun
    own, other = (_place(read, start) for start in moves[0])
    message = f"has each {noun} right, but takes some from other places: {own} gets {other}"
    return Diagnosis("misplaced-blocks", message, map_of(read))


def _place(read: Observation, index: int) -> str:
    row, column = divmod(index, read.weight.shape[1])
    if column % read.block_width:
        return f"row {row}, from column {column} on"
    return f"row {row}, {read.block_noun} {column // read.block_width}"


def column_sources(read: Observation) -> Diagnosis | None:
    """With more rows than columns, a read-back gives away which columns each activation really meets."""
    bench = read.bench
    in_ = read.weight.shape[1]
    if read.batch is None or in_ > _LONGEST_SOLVED:
        return None
    shape = bench.limits.shape(read.format, (in_ + 64, in_))
    if math.prod(shape) * in_ // read.batch > _MOST_SOLVED_WORK:
        return None
    tall = read.of_fixture(shape, "wide")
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


def distant_columns(read: Observation) -> Diagnosis | None:
    """In a row too long to solve for: an activation meets a column of another block, beside its own or in its place."""
    in_ = read.weight.shape[1]
    if read.batch is None or in_ <= _LONGEST_SOLVED or not np.isfinite(read.found).all():
        return None
    used = np.any(read.wrong, axis=0) & np.any(read.found != 0, axis=0)
    candidates = read.weight.decode().T
    allowed = read.bounds(read.weight).T
    met = []
    for place in np.flatnonzero(used)[:MOST_MATCHED]:
        own = int(read.columns[place])
        found = read.found[:, place]
        slack = allowed + read.allowed[:, place]
        sources = (source_of(each, candidates, slack, own) for each in (found, found - read.expected[:, place]))
        column = next((each for each in sources if each is not None), own)
        if column // read.format.unit == own // read.format.unit:
            return None
        met.append((column, own))
    if len(met) < TELLING:
        return None
    message = f"multiplies some columns of in = {in_} by other activations: column {met[0][0]} meets x[{met[0][1]}]"
    return Diagnosis("misplaced-blocks", message)

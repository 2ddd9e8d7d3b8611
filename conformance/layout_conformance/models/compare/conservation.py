"""Without a recipe: whether a layer's converted values are the source's, and use the source up.

This cannot see order, so it can prove a violation, and never that a model holds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from contract_fixtures.arrays import Array, dtype_named

from . import limits
from .likeness import SKETCH, Index, sketched, unit
from .noise import noise_of
from .parts import TensorPart
from .stored import BAND_ELEMENTS, DTYPES
from .views import bands, spread_rows

ROWS = 0
COLUMNS = 1
_PROBED_LINES = 32
# What converters do to each value of a small tensor, on the way out or back.
_FUNCTIONS: list[Callable[[Array], Array]] = [np.positive, lambda x: x + 1, lambda x: x - 1]
_FUNCTIONS += [lambda x: -np.exp(x), lambda x: np.log(-x)]


@dataclass(frozen=True, eq=False)
class Pool:
    """What is left of one layer on both sides, expert by expert."""

    sources: list[TensorPart]
    converted: list[TensorPart]


@dataclass(frozen=True)
class Loss:
    """The first row or column of a part that the other side lacks. Without a line, it lacks most of them."""

    axis: int = ROWS
    line: int | None = None

    def __str__(self) -> str:
        return "its values" if self.line is None else f"its {'column' if self.axis == COLUMNS else 'row'} {self.line}"


@dataclass
class Losses:
    """By the numbers of the parts in the pool."""

    sources: dict[int, Loss] = field(default_factory=dict)
    converted: dict[int, Loss] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Lines:
    sketches: Array
    sizes: Array  # of each, over that of the usual one
    may_drown: bool  # in the errors of larger neighbours, as a quantized matrix's columns do


def _lines_of(part: TensorPart) -> dict[int, _Lines]:
    """Returns its rows and its columns, each if they are long enough to be told apart."""
    rows, columns = part.shape
    of_rows = []
    of_columns = np.zeros((columns if rows >= limits.SHORTEST_LINE else 0, SKETCH), np.float32)
    for band in bands(range(rows), max(columns, SKETCH)):
        values = part.floats(band)
        if columns >= limits.SHORTEST_LINE:
            of_rows.append(_sized(sketched(values)))
        if len(of_columns):
            of_columns += sketched(values.T, int(band[0]))
    found = {ROWS: of_rows, COLUMNS: [_sized(of_columns)] if len(of_columns) else []}
    lines = {}
    for axis, pieces in found.items():
        if pieces:
            sketches, sizes = (np.concatenate(each) for each in zip(*pieces, strict=True))
            usual = max(np.sqrt(np.square(sizes).mean()), 1e-300)
            lines[axis] = _Lines(sketches, sizes / usual, axis == COLUMNS and part.is_quantized)
    return lines


def _sized(sketches: Array) -> tuple[Array, Array]:
    return unit(sketches), np.sqrt(np.einsum("ij,ij->i", sketches, sketches, dtype=float))


class _SearchedLines:
    """The lines of one side, among which the other's are sought."""

    def __init__(self, lines: Sequence[_Lines]) -> None:
        self._index = Index(np.concatenate([each.sketches for each in lines])) if lines else None
        self._may_drown = np.repeat([each.may_drown for each in lines], [len(each.sizes) for each in lines])

    def search(self, by_axis: dict[int, _Lines], noise: float) -> tuple[int, Loss | None]:
        """Returns the axis along which a part's lines are found, and the first that is not."""
        for axis, lines in by_axis.items() if self._index else ():  # rows first: one wrong row hardly changes a column
            assert self._index is not None
            # A small line has the error of its larger neighbours, and a line that is next to nothing is not sought.
            error = (limits.FOUND_LINE * noise + limits.SKETCH_ERROR) / np.clip(lines.sizes, 1e-9, 1)
            seen = np.flatnonzero(error < max(limits.UNSEEN_LINE, 2 * limits.FOUND_LINE * noise))
            needed = 1 / np.hypot(1, error[seen])
            probed = spread_rows(len(seen), _PROBED_LINES)
            likes, cosines = self._index.nearest(lines.sketches[seen[probed]], needed[probed], _PROBED_LINES)
            is_found = cosines >= needed[probed]
            if 2 * is_found.sum() <= len(probed):
                continue
            may_drown = lines.may_drown or self._may_drown[likes[is_found]].any()
            allowed = limits.DROWNED_COLUMNS * len(seen) if may_drown else 0
            lost = seen[self._index.nearest(lines.sketches[seen], needed, allowed)[1] < needed]
            return axis, Loss(axis, int(lost[0])) if len(lost) > allowed else None
        return ROWS, Loss()


def _all_values(part: TensorPart) -> Array | None:
    is_held = part.size <= BAND_ELEMENTS and not part.is_quantized
    return part.floats(np.arange(part.shape[0])).reshape(-1) if is_held else None


def _shared_values(source: Array, converted: Array, type_name: str) -> Iterator[int]:
    """Returns, for each function that converters apply, how many values the two have in common in any order."""
    found, found_counts = np.unique(converted, return_counts=True)
    for function in _FUNCTIONS:
        images = function(source).astype(dtype_named(DTYPES[type_name])).astype(np.float32)
        known, counts = np.unique(images, return_counts=True)
        reach = np.abs(found) * limits.FLOAT32_ARITHMETIC
        at = np.minimum(known.searchsorted(found - reach), len(known) - 1)
        is_known = np.abs(known[at] - found) <= reach
        yield int(np.minimum(np.bincount(at[is_known], found_counts[is_known], len(known)), counts).sum())


def _is_function_of(source: Array, converted: Array) -> bool:
    """Whether one rises, or falls, wherever the other rises. A constant is no such function."""
    if source.size != converted.size or (source.size > 1 and np.ptp(converted) == 0 < np.ptp(source)):
        return False
    steps = np.diff(converted[source.argsort(kind="stable")])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _match_small(pool: Pool, losses: Losses) -> None:
    """Vectors and convolutions are found by their values, as a piece of one source or as several joined."""
    sources = {at: values for at in losses.sources if (values := _all_values(pool.sources[at])) is not None}
    used = dict.fromkeys(sources, 0)
    for at, part in enumerate(pool.converted):
        values = _all_values(part) if at in losses.converted else None
        if values is None:
            continue
        covered = 0
        for number, source in sources.items():
            whole = min(source.size, values.size)
            if _is_function_of(source, values) or whole in _shared_values(source, values, part.type):
                used[number] += whole
                covered += whole
        if covered >= values.size:
            del losses.converted[at]
    for number, source in sources.items():
        if used[number] >= source.size:
            del losses.sources[number]


def conserve(pool: Pool) -> Losses:
    """Returns what each side has that the other has not."""
    losses = Losses()
    with np.errstate(all="ignore"):
        sources = [_lines_of(part) for part in pool.sources]
        converted = [_lines_of(part) for part in pool.converted]
        among_sources = _SearchedLines([lines for by_axis in sources for lines in by_axis.values()])
        found: list[_Lines] = []
        for at, part in enumerate(pool.converted):
            axis, loss = among_sources.search(converted[at], noise_of(part).relative)
            # Along the other axis, a lost line would be one wrong value in each of many.
            found += converted[at].values() if loss == Loss() else [converted[at][axis]]
            if loss:
                losses.converted[at] = loss
        among_converted = _SearchedLines(found)
        noise = max((noise_of(part).relative for part in pool.converted), default=0)
        for at, by_axis in enumerate(sources):
            if loss := among_converted.search(by_axis, noise)[1]:
                losses.sources[at] = loss
        _match_small(pool, losses)
    return losses

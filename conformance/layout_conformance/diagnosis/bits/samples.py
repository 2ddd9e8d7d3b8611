"""Have a subject read any blocks that we choose, at places where it reads blocks wrongly.

A fault in the reading of a block may show only in a row's tail, or in the last rows. A sample hides that: it is a
read-back of one block to a row, wherever the blocks really lay.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Shape
from contract_fixtures.stream import Stream
from contract_fixtures.suite.calls import matrix_call

from ...running.trial.bench import Bench
from ...running.trial.expectations import WithinBound
from ...running.trial.trial import Trial
from ...subjects.base import SubjectError, Weight
from ..observe.failure import Failure, read_blocks, wrong_matrix
from ..observe.linearity import ignores_size_of_x, is_the_matrix
from ..observe.margins import NEARLY_ALL
from ..observe.observation import BlockObservation, Observation, observe, once_for_each

FEWEST_BLOCKS = 24  # that do not agree with a guess by chance

_BLOCKS = 128  # the most in a sample
_ELEMENTS = 1 << 14
_COLUMNS_OF_BLOCKS = 4
_WORK = 1 << 24  # the elements that the subject may have to decode for one sample
_OWN_PASSES = 24  # what it costs the kit to make and judge a weight, in calls of the subject
_MANY_CALLS = 128
_CALL = 1 << 13  # what any call costs, in elements


@dataclass(frozen=True, eq=False)
class Site:
    """Some places in the grid of a weight's blocks."""

    bench: Bench
    batch: int | None
    shape: Shape
    rows: Array
    blocks: Array  # of each place, in its row

    @cached_property
    def _columns(self) -> Array:
        """`[places, elements]`."""
        elements = self.bench.format.elements
        return np.asarray(self.blocks[:, None] * elements + np.arange(elements))

    @cached_property
    def _neighbours(self) -> Array:
        format = self.bench.block_format
        weight = fixture(format.name, self.shape, seed=1, contract=self.bench.contract).canonical
        return format.bits(weight.arrays, self.shape)

    @cached_property
    def calls(self) -> int:
        """That it takes to read every place once."""
        return math.ceil(len(np.unique(self._columns)) / self.batch) if self.batch else 1

    @property
    def affordable(self) -> int:
        """How many blocks one sample may have."""
        return len(self.rows) * (_WORK // ((self.calls + _OWN_PASSES) * (math.prod(self.shape) + _CALL)))

    def read(self, weight: PackedWeight, grade: str) -> "Sample":
        bench = self.bench
        columns = np.unique(self._columns)
        parts = []
        bits = bench.block_format.bits(weight.arrays, weight.shape)[:, 0]
        for start in range(0, len(bits), len(self.rows)):
            some = bits[start : start + len(self.rows)]
            grid = self._neighbours.copy()
            rows = self.rows[: len(some)]
            grid[rows, self.blocks[: len(some)]] = some
            found = observe(
                bench, matrix_call(bench.weight_of_bits(grid, self.shape), grade), self.batch, columns
            ).found
            parts.append(found[rows[:, None], np.searchsorted(columns, self._columns[: len(some)])])
        call = matrix_call(weight, grade)
        found = np.vstack(parts)
        answer = partial(WithinBound, call.expected, found, call.bounds(bench.accuracy), "W")
        return Sample(bench, Trial(call, Weight.of(weight), found, answer), np.arange(weight.shape[1]), found, self)

    def read_bits(self, bits: Array, grade: str) -> "Sample":
        return self.read(self.bench.weight_of_bits(bits, (len(bits), self.bench.format.elements)), grade)


@dataclass(frozen=True, eq=False)
class Sample(BlockObservation):
    site: Site

    def again(self, weight: PackedWeight, grade: str = "") -> "Sample":
        return self.site.read(weight, grade or self.grade)

    @cached_property
    def wrong_blocks(self) -> Array:
        return np.asarray(np.any(self.wrong, axis=1))


@once_for_each
def samples(read: BlockObservation) -> list[Sample]:
    """Those that go wrong. There is none unless a block is misread in the same way among other neighbours."""
    read = read.in_whole_blocks
    if not read.is_complete and not is_the_matrix(read):
        return []  # with one column of each block, a fault that needs several activations looked like a weight's
    bench = read.bench
    format = read.format
    out, in_ = read.weight.shape
    wrong = np.any(read.wrong.reshape(out, -1, format.elements), axis=2)
    blocks = read.columns[:: format.elements] // format.elements
    rows, places = np.nonzero(wrong)
    found = read.found.reshape(out, -1, format.elements)[rows, places]
    # One infinite weight makes a kernel's whole row NaN, so finite blocks say more.
    order = Stream("wrong blocks").shuffled(min(len(rows), 1 << 12))
    order = order[np.argsort(~np.isfinite(found[order]).all(axis=1), kind="stable")]
    all_bits = read.bits.reshape(out, in_ // format.elements, -1)
    for site in _sites(read, rows, blocks[places]) if len(rows) else ():
        count = min(_most_blocks(read), site.affordable)
        if count < FEWEST_BLOCKS:
            continue
        # The wrong blocks come first, and then any of this weight's.
        others = read.bits[Stream("other blocks").below(len(read.bits), count // 2)]
        chosen = order[: count - len(others)]
        try:
            own = site.read_bits(np.vstack([all_bits[rows[chosen], blocks[places[chosen]]], others]), read.grade)
            if _repeats(own, found[chosen]) and _reads_alike_everywhere(own):
                shape = (count, format.elements)
                usual = [
                    site.read(fixture(format.name, shape, content=each, contract=bench.contract).canonical, each)
                    for each in ("narrow", "wide")
                    if each != read.grade or site.calls < _MANY_CALLS  # or `own` has to stand for it
                ]
                if not any(sample.found.any() for sample in (*usual, own)):
                    return []  # whatever a block there holds, it is not used
                if ignores_size_of_x(read):
                    return []  # the factor that is wrong is the activations' scale
                return [sample for sample in (*usual, own) if sample.wrong_blocks.sum() >= 2]
        except SubjectError:  # it need not take every shape
            continue
    return []


def _most_blocks(read: BlockObservation) -> int:
    return max(FEWEST_BLOCKS, min(_BLOCKS, _ELEMENTS // read.format.elements))


def _sites(read: BlockObservation, rows: Array, blocks: Array) -> Iterator[Site]:
    """The cheapest first."""
    bench = read.bench
    elements = read.format.elements
    short = bench.limits.shape(read.format, (_most_blocks(read), read.format.unit))
    tall = bench.limits.shape(read.format, (_most_blocks(read), read.weight.shape[1]))
    most_wrong = np.bincount(blocks).argmax()
    for shape, columns in ((short, np.arange(read.format.unit // elements)), (tall, np.array([most_wrong]))):
        every_row = np.arange(shape[0])
        yield Site(bench, read.batch, shape, np.tile(every_row, len(columns)), np.repeat(columns, shape[0]))
    chosen = np.isin(blocks, np.unique(blocks)[-_COLUMNS_OF_BLOCKS:])
    yield Site(bench, read.batch, read.weight.shape, rows[chosen], blocks[chosen])


def _repeats(sample: Sample, before: Array) -> bool:
    count = len(before)
    now = sample.found[:count]
    allowed = sample.allowed[:count]
    finite = np.isfinite(before).all(axis=1)
    if not finite.any():
        return not np.isfinite(now).all()
    slack = 2 * allowed + sample.rounding * np.abs(before).max(axis=1, keepdims=True)
    same = (np.abs(now - before) <= slack).all(axis=1) & sample.wrong_blocks[:count]
    return bool(same[finite].mean() >= NEARLY_ALL)


def _reads_alike_everywhere(sample: Sample) -> bool:
    """Or the difference between two places would be taken for the effect of a bit."""
    finite = np.isfinite(sample.found).all(axis=1)
    same = sample.with_bits(np.tile(sample.bits[(finite & sample.wrong_blocks).argmax()], (len(sample.bits), 1)))
    slack = 2 * same.allowed + same.rounding * np.abs(same.found).max()
    return not (np.abs(same.found - same.found[0]) > slack).any()


def sampled_blocks(failure: Failure) -> list[Sample]:
    return [sample for read in read_blocks(failure) for sample in samples(read)]


def wrong_among_blocks(failure: Failure) -> list[Observation]:
    """A wrong matrix, unless single blocks are known to be misread."""
    is_of_blocks = not failure.bench.format.is_float and sampled_blocks(failure)
    return [] if is_of_blocks else wrong_matrix(failure)

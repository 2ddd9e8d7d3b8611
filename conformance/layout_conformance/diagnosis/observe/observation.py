"""The matrix that a subject really used or wrote, beside the expected one, with a way to ask again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Bytes, Shape, round_up
from contract_fixtures.formats.anatomy import Terms
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.formats.protocol import Format
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.stream import Stream
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.activations import NEARLY_ONE, one_hot
from contract_fixtures.suite.calls import Call, grade_for, matrix_call
from contract_fixtures.suite.plans.quantize import float_type, weight_of_floats

from ...running.trial.approximation import Approximates
from ...running.trial.bench import Bench
from ...running.trial.trial import Trial
from ...subjects.base import Violation
from ...subjects.memory import POISON
from .margins import CLEAR_OF_NOISE, HARDLY_ANY, ROUGHLY

_VALUES = 1 << 20  # kept of a decoder's or converter's result
_PRODUCT_ROUNDING = 2.0**-22
_LARGEST_USABLE = 1e35  # a float32 sum of such weights may overflow
_CONVINCING = 4  # values that a guess puts right
_COLUMNS_OF_BLOCKS = 4
_MOST_RETRIED = 1 << 18  # elements
# Reading a kernel's matrix costs it about calls × elements. Past these limits only some columns are read.
_WORK = 1 << 27
_NARROWED_WORK = 1 << 24
_MOST_COLUMNS = 1280
_FEWEST_COLUMNS = 64
_X_ELEMENTS = 1 << 22  # each column takes a whole row of x
_FAR_STRAYS = 0.01  # of the values, that may be far from a right guess


@dataclass(frozen=True, eq=False)
class Observation:
    """`found[o, c]` is what the subject took for `W[o, columns[c]]`."""

    bench: Bench
    trial: Trial
    columns: Array
    found: Array

    @property
    def weight(self) -> PackedWeight:
        return self.trial.call.weight

    @property
    def format(self) -> AnyFormat:
        """The one in whose blocks and terms the values are to be seen."""
        return self.bench.format

    @property
    def block_width(self) -> int:
        """The columns of a block or, in a format of several tensors, a group."""
        format = self.format
        return format.elements if isinstance(format, BlockFormat) else format.group or format.unit

    @property
    def block_noun(self) -> str:
        return "element" if self.format.is_float else "block" if isinstance(self.format, BlockFormat) else "group"

    @property
    def batch(self) -> int | None:
        return self.trial.batch

    @property
    def is_complete(self) -> bool:
        return len(self.columns) == self.weight.shape[1]

    @property
    def grade(self) -> str:
        return self.trial.call.grade

    @cached_property
    def terms(self) -> Terms:
        return self.format.terms(self.weight.arrays, self.weight.shape)

    @cached_property
    def expected(self) -> Array:
        return self.weight.decode()[:, self.columns].astype(np.float64)

    @cached_property
    def allowed(self) -> Array:
        if self.trial.is_of_bytes:
            return np.zeros_like(self.expected)
        return self.bounds(self.weight, self.grade)[:, self.columns]

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.found, self.expected, self.allowed)

    @property
    def rounding(self) -> float:
        """The relative error to allow on values that, being wrong, need not be narrow."""
        return tolerance.tolerance("wide", self.bench.accuracy)

    @property
    def floor(self) -> float:
        """The error to allow on values however small."""
        return 2 * tolerance.FP16_STEP if self.bench.accuracy.has_f16 else 2.0**-126

    def bounds(self, weight: PackedWeight, grade: str = "wide") -> Array:
        with np.errstate(all="ignore"):
            bounds = tolerance.bounds(weight, None, grade, self.bench.accuracy)
            # A float weight is decoded exactly, but a kernel still has to multiply it.
            return bounds + _PRODUCT_ROUNDING * np.abs(weight.decode()) if self.batch else bounds

    def again(self, weight: PackedWeight, grade: str = "") -> Self:
        """The same columns of another weight."""
        return _observed(type(self), self.bench, matrix_call(weight, grade or self.grade), self.batch, self.columns)

    def of_fixture(self, shape: Shape, content: str = "narrow") -> Self:
        """As many columns as can be afforded, of a weight of another shape or content."""
        return _observed(type(self), self.bench, _fixture_call(self.bench, shape, content), self.batch, None)

    def of_other_values(self) -> Self:
        other = fixture(self.weight.format, self.weight.shape, seed=1, contract=self.bench.contract)
        return self.again(other.canonical, "wide")

    @cached_property
    def in_whole_blocks(self) -> Self:
        """If only some columns were read, all those of a few wrong blocks."""
        if self.is_complete:
            return self
        unit = max(self.format.unit, self.block_width)
        chosen = np.unique(self.columns[np.any(self.wrong, axis=0)] // unit)[-_COLUMNS_OF_BLOCKS:]
        if self.batch:  # each column costs a row of x
            chosen = chosen[-max(1, _NARROWED_WORK * self.batch // (unit * math.prod(self.weight.shape))) :]
        columns = (chosen[:, None] * unit + np.arange(unit)).reshape(-1)
        call = matrix_call(self.weight, self.grade)
        return _observed(type(self), self.bench, call, self.batch, columns[columns < self.weight.shape[1]])

    @cached_property
    def blank_rows(self) -> Array:
        """Those that hold one value throughout: zero, or a caller's filler. Any other NaN was written."""
        found = self.found
        same = (found == found[:, :1]).all(axis=1) if found.shape[1] > 1 else found[:, 0] == 0
        answer = self.trial.found
        is_filler = self.trial.is_of_bytes or (answer[np.isnan(answer)].view(np.uint8) == POISON).all()
        return np.asarray((same & np.isfinite(found[:, 0])) | (np.isnan(found).all(axis=1) & is_filler))

    @property
    def is_blank(self) -> bool:
        return bool(self.blank_rows.all())

    @cached_property
    def with_some_output(self) -> Self:
        """Itself or, if it is blank, that of a weight which is not. A misread scale is not zero in every weight."""
        if not self.is_blank or isinstance(self, Written) or math.prod(self.weight.shape) > _MOST_RETRIED:
            return self
        other = self.of_fixture(self.weight.shape, "extreme")
        return self if other.is_blank else other

    @cached_property
    def leftovers(self) -> Array:
        """Where the result is not zero for a weight of zero bytes: memory that the subject never wrote."""
        return np.asarray(self.again(self.bench.blank(self.weight)).found != 0)

    def is_weight(self, guess: PackedWeight, twin: PackedWeight | None = None) -> bool:
        """Whether the subject used `guess`. Where its `twin` differs, it depends on bytes that the kit cannot know."""
        values = guess.decode()
        known = np.isfinite(values) if twin is None else values == twin.decode()
        with np.errstate(all="ignore"):  # most guesses are far off, which is cheap to see
            sizes = np.where(known, np.abs(values), 0).max(axis=1, keepdims=True)
            far = np.abs(self.found - values[:, self.columns]) > ROUGHLY * sizes + CLEAR_OF_NOISE * tolerance.FP16_STEP
        if (far & known[:, self.columns] & np.isfinite(self.found)).mean() > _FAR_STRAYS:
            return False
        return self.is_matrix(values, self.bounds(guess), known)

    def is_matrix(self, values: Array, allowed: Array, known: Array | None = None) -> bool:
        """Whether the subject used these values, as far as they are `known`."""
        with np.errstate(all="ignore"):
            ceiling = tolerance.LARGEST_F16 / 2 if self.bench.accuracy.has_f16 else _LARGEST_USABLE
            usable = np.maximum(np.abs(values), allowed / self.rounding) < ceiling
            if known is not None:
                usable &= known
            # In a kernel, one infinite weight makes its whole row NaN.
            poisoned = ~usable.all(axis=1) & (np.isfinite(self.found).mean(axis=1) < HARDLY_ANY)
            values = values[:, self.columns]
            allowed = allowed[:, self.columns]
            usable = usable[:, self.columns] & ~poisoned[:, None]
            # Within a low precision's bounds a guess can fit without being any nearer than the reference is.
            wrong = usable & self.wrong
            nearer = wrong & (np.abs(self.found - values) < np.abs(self.found - self.expected) / 2)
            convinces = (
                nearer & (np.abs(values) > CLEAR_OF_NOISE * allowed)
            ).sum() >= _CONVINCING and nearer.sum() >= wrong.sum() / 2
        return bool(convinces and not (tolerance.outside(self.found, values, allowed) & usable).any())


class BlockObservation(Observation):
    """Of a subject that reads a format of blocks, whose bits can be traced."""

    @property
    def format(self) -> BlockFormat:
        return self.bench.block_format

    @property
    def blocks(self) -> Bytes:
        return self.weight.data.reshape(-1, self.format.bytes)

    @cached_property
    def bits(self) -> Array:
        """Bool `[blocks, the bits of a block]`."""
        return self.format.bits(self.weight.arrays, self.weight.shape).reshape(-1, len(self.format.block_bits))

    def by_block(self, matrix: Array) -> Array:
        return matrix.reshape(-1, self.format.elements)

    def weight_of(self, data: Bytes, layout: str = ROW_MAJOR, format: str | None = None) -> PackedWeight:
        flat = np.ascontiguousarray(data)
        return PackedWeight(format or self.format.name, layout, self.weight.shape, flat, contract=self.bench.contract)

    def with_bits(self, bits: Array) -> Self:
        return self.again(self.bench.weight_of_bits(bits, self.weight.shape))


class Written(Observation):
    """Of a subject that returns a weight. The terms are those of what it wrote."""

    @property
    def answer(self) -> Approximates:
        assert isinstance(self.trial.answer, Approximates)
        return self.trial.answer

    @property
    def format(self) -> AnyFormat:
        return self.answer.format

    @cached_property
    def terms(self) -> Terms:
        return self.format.terms(self.answer.canonical.arrays, self.weight.shape)

    def bounds(self, weight: PackedWeight, grade: str = "wide") -> Array:
        return self.answer.allowed

    def is_matrix(self, values: Array, allowed: Array, known: Array | None = None) -> bool:
        """Other values fall into other groups, so they have bounds of their own."""
        exact = self.answer.exact if self.answer.is_all_exact else None
        other = Approximates(self.answer.written, values, self.answer.revision, exact=exact)
        is_nearer = np.abs(self.found - values).mean() < np.abs(self.found - self.expected).mean() / 2
        return bool(is_nearer) and other.is_near

    def is_repaired_by(self, values: Array, slack: float = 1) -> bool:
        """Whether the answer, if it is taken for these values, is within its bounds and much nearer than it was."""
        values = values.reshape(self.expected.shape)
        left = np.nan_to_num(np.abs(values - self.expected), nan=np.inf).mean()
        before = np.nan_to_num(np.abs(self.found - self.expected), nan=np.inf).mean()
        return bool(left < before / 2) and not tolerance.outside(values, self.expected, slack * self.allowed).any()

    def with_values(self, values: Array) -> Self | None:
        """What it writes for other values. None unless it is handed plain floats."""
        if not float_type(self.bench.contract.format(self.weight.format)):
            return None
        return self.again(weight_of_floats(values.reshape(self.weight.shape), self.weight.format, self.bench.contract))


Seen = TypeVar("Seen", bound=Observation)
T = TypeVar("T")


def once_for_each(measure: Callable[[Seen], T]) -> Callable[[Seen], T]:
    """Keep a measurement for as long as its observation lives."""
    known: WeakKeyDictionary[Seen, T] = WeakKeyDictionary()

    @wraps(measure)
    def remembered(read: Seen) -> T:
        if read not in known:
            known[read] = measure(read)
        return known[read]

    return remembered


def observe(bench: Bench, call: Call, batch: int | None, columns: Array | None = None) -> Observation:
    """What the subject makes of a call's weight, at these columns or else as many as can be afforded."""
    kind = Written if bench.rounds else BlockObservation if isinstance(bench.format, BlockFormat) else Observation
    return _observed(kind, bench, call, batch, columns)


def observe_fixture(bench: Bench, shape: Shape, batch: int | None, content: str = "narrow") -> Observation:
    return observe(bench, _fixture_call(bench, shape, content), batch)


def observe_apart(bench: Bench, weight: PackedWeight, batch: int) -> Observation:
    """A kernel's matrix, with a row of zeros after each row of `x`, so that no row can spill into another."""
    in_ = weight.shape[1]
    columns = sample_columns(bench.format, in_, _MOST_COLUMNS)
    x = np.zeros((math.ceil(len(columns) / (batch // 2)), batch, in_), np.float32)
    places = np.divmod(np.arange(len(columns)), batch // 2)
    x[places[0], 2 * places[1], columns] = NEARLY_ONE
    trial = bench.trial(matrix_call(weight, "wide", x.reshape(-1, in_), (batch,) * len(x)))
    return Observation(bench, trial, columns, _by_ones(trial, places[0] * batch + 2 * places[1]))


def _by_ones(trial: Trial, rows: Array) -> Array:
    """The columns that some one-hot rows of `x` picked out. A declared format may have changed their ones."""
    return np.asarray(trial.found[rows].T.astype(np.float64) / trial.call.arrays["x"][rows].sum(axis=1))


def _fixture_call(bench: Bench, shape: Shape, content: str) -> Call:
    weight = fixture(bench.format.name, shape, content=content, contract=bench.contract).canonical
    return matrix_call(weight, grade_for(bench.format, "narrow") if content == "narrow" else "wide")


def _observed(kind: type[Seen], bench: Bench, call: Call, batch: int | None, columns: Array | None) -> Seen:
    out, in_ = call.weight.shape
    if batch:
        return _by_products(kind, bench, call, batch, columns)
    trial = bench.trial(call)
    matrix = trial.found
    if bench.writes_layout:
        data = trial.found if trial.answer.is_whole else np.resize(trial.found, call.weight.data.size)
        matrix = bench.target.weight(data, (out, in_)).decode()
    elif trial.is_of_bytes:
        raise Violation("wrong-tensors", trial.answer.summary())
    if columns is None:
        columns = sample_columns(bench.format, in_, in_ if bench.rounds else max(8, _VALUES // out))
    with np.errstate(all="ignore"):
        return kind(bench, trial, columns, matrix[:, columns].astype(np.float64))


def _by_products(kind: type[Seen], bench: Bench, call: Call, batch: int, columns: Array | None) -> Seen:
    """A one-hot row of `x` picks out one column."""
    out, in_ = call.weight.shape
    if columns is None:
        calls = max(2, _WORK // (4 * out * in_))
        rows = max(_FEWEST_COLUMNS, _X_ELEMENTS // in_)
        columns = sample_columns(bench.format, in_, min(_MOST_COLUMNS, batch * calls, rows))
    # An int8 kernel gives 1.0 back inexactly, and a low precision gives 127/128 back inexactly.
    value = 1.0 if call.grade == "narrow" and not bench.accuracy.is_tight else NEARLY_ONE
    x = one_hot(np.resize(columns, round_up(len(columns), batch)), in_, value)
    trial = bench.trial(call.with_x(x, (batch,) * (len(x) // batch)))
    return kind(bench, trial, columns, _by_ones(trial, np.arange(len(columns))))


def sample_columns(format: Format, in_: int, most: int) -> Array:
    """All of them if possible. Else the last, then one from each block in turn, from both ends inwards."""
    if in_ <= most:
        return np.arange(in_)
    units = np.arange(math.ceil(in_ / format.unit))
    order = np.resize(np.stack([units[::-1], units], axis=1).reshape(-1)[: len(units)], most - 1)
    chosen = order * format.unit + Stream("columns").below(format.unit, most - 1)
    return np.unique(np.append(np.minimum(chosen, in_ - 1), in_ - 1))

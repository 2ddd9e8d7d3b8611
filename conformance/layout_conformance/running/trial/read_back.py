"""Read back the matrix that a subject really used, and test guesses against it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Bytes, Shape, round_up
from contract_fixtures.formats.anatomy import Terms
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.formats.protocol import Format
from contract_fixtures.stream import Stream
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.probes import Inputs, grade_for

from .bench import Bench, Trial

_VALUES = 1 << 20  # kept of a decoder's or converter's result
_PRODUCT_ROUNDING = 2.0**-22


@dataclass(frozen=True, eq=False)
class ReadBack:
    """`found[o, c]` is what the subject took for `W[o, columns[c]]`."""

    bench: Bench
    trial: Trial
    columns: Array
    found: Array

    @property
    def weight(self) -> PackedWeight:
        return self.trial.inputs.weight

    @property
    def format(self) -> BlockFormat:
        """For the explanations that apply to blocks alone."""
        return self.bench.block_format

    @property
    def block_width(self) -> int:
        """The columns of a block or, in a format of several tensors, a group."""
        format = self.bench.format
        return format.elements if isinstance(format, BlockFormat) else format.group or format.unit

    @property
    def batch(self) -> int | None:
        return next(iter(self.trial.inputs.calls), None)

    @property
    def blocks(self) -> Bytes:
        return self.weight.data.reshape(-1, self.format.bytes)

    @property
    def is_complete(self) -> bool:
        return len(self.columns) == self.weight.shape[1]

    @property
    def grade(self) -> str:
        return self.trial.inputs.grade

    @cached_property
    def bits(self) -> Array:
        """Bool `[blocks, the bits of a block]`."""
        return self.format.bits(self.weight.arrays, self.weight.shape).reshape(-1, len(self.format.block_bits))

    @cached_property
    def terms(self) -> Terms:
        return self.bench.format.terms(self.weight.arrays, self.weight.shape)

    @cached_property
    def expected(self) -> Array:
        return self.weight.decode()[:, self.columns].astype(np.float64)

    @cached_property
    def allowed(self) -> Array:
        if self.trial.answer.allowed is None:
            return np.zeros_like(self.expected)
        return self.bounds(self.weight, self.grade)[:, self.columns]

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.found, self.expected, self.allowed)

    @property
    def is_systematic(self) -> bool:
        """A misreading of the format shows in many blocks. One damaged byte can mimic it in a single block."""
        return bool(np.any(self.by_block(self.wrong), axis=1).sum() >= 3)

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

    def by_block(self, matrix: Array) -> Array:
        return matrix.reshape(-1, self.format.elements)

    def weight_of(self, data: Bytes, layout: str = ROW_MAJOR, format: str | None = None) -> PackedWeight:
        flat = np.ascontiguousarray(data)
        return PackedWeight(format or self.format.name, layout, self.weight.shape, flat, contract=self.bench.contract)

    def again(self, weight: PackedWeight, grade: str = "") -> "ReadBack":
        """The same read-back of another weight."""
        return read_back(self.bench, weight, self.batch, grade or self.grade, self.columns)

    def with_bits(self, bits: Array) -> "ReadBack":
        return self.again(self.bench.weight_of_bits(bits, self.weight.shape))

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
            far = np.abs(self.found - values[:, self.columns]) > sizes / 4 + 4 * tolerance.FP16_STEP
        if (far & known[:, self.columns] & np.isfinite(self.found)).mean() > 0.01:
            return False
        return self.is_matrix(values, self.bounds(guess), known)

    def is_matrix(self, values: Array, allowed: Array, known: Array | None = None) -> bool:
        with np.errstate(all="ignore"):
            ceiling = tolerance.LARGEST_F16 / 2 if self.bench.accuracy.has_f16 else 1e35
            usable = np.maximum(np.abs(values), allowed / self.rounding) < ceiling
            if known is not None:
                usable &= known
            # In a kernel, one infinite weight makes its whole row NaN.
            poisoned = ~usable.all(axis=1) & (np.isfinite(self.found).mean(axis=1) < 0.1)
            values, allowed = values[:, self.columns], allowed[:, self.columns]
            usable = usable[:, self.columns] & ~poisoned[:, None]
            # Within a low precision's bounds a guess can fit without being any nearer than the reference is.
            wrong = usable & self.wrong
            nearer = wrong & (np.abs(self.found - values) < np.abs(self.found - self.expected) / 2)
            convinces = (nearer & (np.abs(values) > 4 * allowed)).sum() >= 4 and nearer.sum() >= wrong.sum() / 2
        return bool(convinces and not (tolerance.outside(self.found, values, allowed) & usable).any())


def read_back(
    bench: Bench, weight: PackedWeight, batch: int | None, grade: str = "wide", columns: Array | None = None
) -> ReadBack:
    """Without `columns`, as many as can be afforded."""
    return bench.role.read_back(bench, weight, batch, grade, columns)


def read_values(bench: Bench, weight: PackedWeight, _batch: int | None, grade: str, columns: Array | None) -> ReadBack:
    """For a subject that answers with the matrix itself."""
    trial = bench.trial(Inputs(weight, grade))
    return keep_columns(bench, trial, trial.found, columns)


def keep_columns(bench: Bench, trial: Trial, matrix: Array, columns: Array | None) -> ReadBack:
    out, in_ = matrix.shape
    if columns is None:
        columns = sample_columns(bench.format, in_, max(8, _VALUES // out))
    with np.errstate(all="ignore"):
        return ReadBack(bench, trial, columns, matrix[:, columns].astype(np.float64))


def sample_columns(format: Format, in_: int, most: int) -> Array:
    """All of them if possible. Else the last, then one from each block in turn, from both ends inwards."""
    if in_ <= most:
        return np.arange(in_)
    units = np.arange(math.ceil(in_ / format.unit))
    order = np.resize(np.stack([units[::-1], units], axis=1).reshape(-1)[: len(units)], most - 1)
    chosen = order * format.unit + Stream("columns").below(format.unit, most - 1)
    return np.unique(np.append(np.minimum(chosen, in_ - 1), in_ - 1))


def read_fixture(bench: Bench, shape: Shape, batch: int | None, content: str = "narrow") -> ReadBack:
    weight = fixture(bench.format.name, shape, content=content, contract=bench.contract).canonical
    return read_back(bench, weight, batch, grade_for(bench.format, "narrow") if content == "narrow" else "wide")


def exam_shape(bench: Bench) -> Shape:
    """Small, but with two groups of every layout, so that no two of them coincide."""
    held = (layout.rows_multiple for layout in bench.contract.layouts.values() if layout.holds(bench.format))
    rows = max(round_up(16, min(2 * math.lcm(*held), 256)), bench.format.standard_rows)
    return bench.limits.telling_shape(bench.format, (rows, 3 * bench.format.unit))

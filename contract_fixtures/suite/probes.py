"""A probe is one weight, the activations to multiply it by, and the fault that it is there to catch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from ..arrays import Array, Shape
from ..fixtures import fixture
from ..formats.protocol import Format
from ..matmul import matmul_weight_transposed
from ..spec.contract import Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import activations, rows, tolerance
from .accuracy import Accuracy
from .scope import case_name


@dataclass(frozen=True)
class Kind:
    content: str
    grade: str  # a row of tolerance.EXPONENTS
    activations: rows.Rows
    purpose: str
    repeats_rows: bool = False  # of a tall weight, which makes it and its reference cheap
    is_fenced: bool = False  # in a child process, an unmapped page follows each input


KINDS = {
    "narrow": Kind("narrow", "narrow", rows.every_column, "reads back weights that every precision holds exactly"),
    "wide": Kind("wide", "wide", rows.every_column, "reads back full-mantissa scales and full-range sub-scales"),
    "sampled": Kind(
        "narrow", "narrow", rows.some_columns, "reads back exact weights from the path for large, aligned shapes"
    ),
    "subnormal": Kind(
        "subnormal", "wide", rows.some_columns, "subnormal and zero scales are neither flushed nor misread"
    ),
    "extreme": Kind("extreme", "wide", rows.some_columns, "scales of every exponent are read right"),
    "half-range": Kind(
        "half-range", "wide", rows.some_columns, "scales of every exponent that fp16 results allow are read right"
    ),
    "patterns": Kind("extreme", "wide", rows.every_column, "every finite F16 pattern is read right"),
    "codebook": Kind("narrow", "narrow", rows.every_column, "every entry of the codebook is right"),
    "shape": Kind("wide", "wide", rows.every_column, "every block gets to its place at this row count and row length"),
    "dense": Kind("wide", "dense", rows.dense_rows, "every block, row and batch row counts at this shape and batch"),
    "tail": Kind(
        "wide", "dense", rows.dense_rows, "a float row that is no multiple of 32 is handled right, or refused"
    ),
    "edge": Kind("wide", "wide", rows.every_column, "a partial group, tile or word is read right, and no padding"),
    "edge-sums": Kind("wide", "dense", rows.dense_rows, "a partial group, tile or word adds up right"),
    "reuse": Kind(
        "wide", "dense", rows.changing_batches, "one prepared weight stays right through batches of changing size"
    ),
    "sums": Kind(
        "narrow", "sums", rows.dense_and_one_hot, "sums of exact weights are as precise as the `output` stage declares"
    ),
    "thin": Kind(
        "wide", "dense", rows.thin, "no index, counter or launch overflows on a very long axis", repeats_rows=True
    ),
    "large": Kind(
        "wide",
        "dense",
        rows.lattices_and_combs,
        "the path that a real model's weights and batches take is right",
        repeats_rows=True,
        is_fenced=True,
    ),
    "fenced": Kind(
        "wide", "dense", rows.lattices_and_combs, "nothing past the end of an input is read", is_fenced=True
    ),
    "sweep": Kind("wide", "dense", rows.sweep, "no part of a row is lost within a wide bound", repeats_rows=True),
    "uneven": Kind(
        "wide", "levels", rows.of(activations.uneven, 10), "each block of activations has its own int8 scale"
    ),
    "zeros": Kind(
        "wide", "dense", rows.of(activations.with_zeros, 6), "rows and blocks of zero activations add nothing"
    ),
    "one-signed": Kind(
        "wide", "levels", rows.of(activations.one_signed, 4), "activations of one sign add up without overflow"
    ),
    "outliers": Kind(
        "wide",
        "levels",
        rows.of(activations.outliers, 4),
        "one large activation sets its block's scale, wherever it is",
    ),
    "between": Kind(
        "wide", "rounded", rows.of(activations.between, 8), "an activation between two int8 codes goes to the nearer"
    ),
    "natural": Kind(
        "wide", "rounded", rows.of(activations.natural, 4), "natural activations are off by no more than int8 rounding"
    ),
    "saturated": Kind(
        "heavy", "levels", rows.saturating, "the largest codes times the largest activations overflow no integer"
    ),
}
# The kinds that vary the activations on ordinary weights.
VARIED = ("uneven", "zeros", "one-signed", "outliers", "between", "natural")

_SMALL_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Probe:
    kind: str
    format: str
    shape: Shape
    batch: int | None = None  # None for a converter or a decoder
    seed: int = 0
    since: int = field(default=1, compare=False)

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape, self.batch) + (f"/seed{self.seed}" if self.seed else "")

    @property
    def id(self) -> str:
        return f"{self.format}/{self.name}"

    @property
    def purpose(self) -> str:
        return KINDS[self.kind].purpose

    @property
    def weight_key(self) -> object:
        """Probes with one key have one weight."""
        return self.format, KINDS[self.kind].content, self.shape, self.seed, _may_repeat(self)

    @property
    def work(self) -> int:
        """`batch · out · in` of its largest call."""
        return math.prod(self.shape) * (self.batch or 1)

    @property
    def is_identity(self) -> bool:
        """Whether the activations are a whole identity matrix, with as many rows as the weight has columns."""
        return self.batch is not None and KINDS[self.kind].activations is rows.every_column


@dataclass(frozen=True, eq=False)
class Inputs:
    """A probe's inputs. The rows of `x` go to one prepared weight, `calls[i]` of them in call `i`.

    For generated inputs every product and sum is exact in float64, so no BLAS can change `expected` or `bounds`.
    """

    weight: PackedWeight
    grade: str
    x: Array | None = None
    calls: tuple[int, ...] = ()
    probe: Probe | None = None  # that made them

    @cached_property
    def expected(self) -> Array:
        """`x · Wᵀ` in float64 or, without `x`, the decoded weight."""
        return self.weight.decode() if self.x is None else matmul_weight_transposed(self.x, self.weight)

    def given(self) -> list[Array]:
        """All that a subject gets."""
        return [*self.weight.arrays.values(), *([] if self.x is None else [self.x, np.array(self.calls, "<i8")])]

    def bounds(self, accuracy: Accuracy) -> Array:
        return tolerance.bounds(self.weight, self.x, self.grade, accuracy)


InputsMaker = Callable[[Probe, Contract], Inputs]


@dataclass(frozen=True, eq=False)
class _RepeatedInputs(Inputs):
    """The weight's rows repeat, so the reference is worked out for one period of them."""

    @cached_property
    def _period(self) -> Inputs:
        count = _period_rows(self.weight.contract.format(self.weight.format), self.weight.shape[1])
        return Inputs(_with_rows(self.weight, count), self.grade, self.x, self.calls)

    def _repeated(self, results: Array) -> Array:
        rows = np.arange(self.weight.shape[0]) % self._period.weight.shape[0]
        return results.take(rows, axis=0 if self.x is None else 1)

    @cached_property
    def expected(self) -> Array:
        return self._repeated(self._period.expected)

    def bounds(self, accuracy: Accuracy) -> Array:
        return self._repeated(self._period.bounds(accuracy))


def _with_rows(weight: PackedWeight, out: int) -> PackedWeight:
    arrays = weight.contract.format(weight.format).repeat_rows(weight.arrays, weight.shape, out)
    return PackedWeight(weight.format, weight.layout, (out, weight.shape[1]), arrays, contract=weight.contract)


def _may_repeat(probe: Probe) -> bool:
    return KINDS[probe.kind].repeats_rows and probe.shape[0] > rows.PERIOD


def _repeats(probe: Probe, format: Format) -> bool:
    out, in_ = probe.shape
    return _may_repeat(probe) and out > _period_rows(format, in_) and out % format.separable_rows(in_) == 0


def _period_rows(format: Format, in_: int) -> int:
    """An odd number of the parts that a weight can be cut into, so that no power of two is a multiple of it."""
    part = format.separable_rows(in_)
    return part * max(3, rows.PERIOD // part | 1)


def _weight(format: str, shape: Shape, content: str, seed: int, contract: Contract) -> PackedWeight:
    return fixture(format, shape, content=content, seed=seed, contract=contract).canonical


def make_inputs(probe: Probe, contract: Contract, weight: Callable[..., PackedWeight] = _weight) -> Inputs:
    (out, in_), format, content = probe.shape, contract.format(probe.format), KINDS[probe.kind].content
    if not _repeats(probe, format):
        return inputs_for(probe, weight(probe.format, probe.shape, content, probe.seed, contract))
    period = weight(probe.format, (_period_rows(format, in_), in_), content, probe.seed, contract)
    return inputs_for(probe, _with_rows(period, out))


def remembering_maker() -> InputsMaker:
    """`make_inputs` that keeps the latest weights, since a converter and a kernel are given the same ones."""
    small, large = lru_cache(128)(_weight), lru_cache(2)(_weight)

    def make(probe: Probe, contract: Contract) -> Inputs:
        is_small = _repeats(probe, contract.format(probe.format)) or math.prod(probe.shape) <= _SMALL_ELEMENTS
        return make_inputs(probe, contract, small if is_small else large)

    return make


def grade_for(format: Format, grade: str) -> str:
    return grade if format.has_narrow_weights else tolerance.WIDER_GRADES.get(grade, grade)


def inputs_for(probe: Probe, weight: PackedWeight) -> Inputs:
    """The probe's activations, with its weight from anywhere."""
    kind, format = KINDS[probe.kind], weight.contract.format(weight.format)
    make, grade = _RepeatedInputs if _repeats(probe, format) else Inputs, grade_for(format, kind.grade)
    if probe.batch is None:
        return make(weight, "narrow" if grade == "narrow" else "wide", probe=probe)
    shared = Stream(f"{probe.kind}/{probe.shape[1]}/b{probe.batch}/seed{probe.seed}")
    hot = 1.0 if grade == "narrow" else activations.NEARLY_ONE
    x, calls = kind.activations(rows.Wanted(weight, probe.batch, Stream(f"{probe.id}/x"), shared, hot))
    return make(weight, grade, x, calls, probe)

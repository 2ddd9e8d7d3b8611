"""A call is all that a subject is handed at once: weights, named arrays and settings. It knows its right answer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from ..arrays import Array, Arrays, Shape
from ..fixtures import fixture
from ..formats.protocol import Format
from ..matmul import matmul_weight_transposed
from ..spec.contract import Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import activations, rows, tolerance
from .accuracy import Accuracy
from .probes import KINDS, Probe

_SMALL_ELEMENTS = 1 << 20  # of a weight that is worth keeping among many


class Demand(Enum):
    ANSWERS = auto()
    ANSWERS_OR_REFUSAL = auto()
    REFUSAL = auto()
    NOTHING_LOST = auto()  # a refusal, or any answers that together give all of the weight


@dataclass(frozen=True, eq=False)
class Call:
    """Its answer is `x · Wᵀ` or, without `x`, the weight. A role with another answer has a subclass in its plan.

    For generated inputs every product and sum is exact in float64, so no BLAS can change `expected` or `bounds`.
    """

    weights: tuple[PackedWeight, ...]  # canonical
    arrays: Arrays = field(default_factory=dict)
    settings: Mapping[str, int] = field(default_factory=dict)
    grade: str = "wide"  # of its bounds
    # The rows of the batched arrays go to one prepared weight, so many at a time. With none, all go at once.
    batches: tuple[int, ...] = ()
    probe: Probe | None = None  # that made it
    demand: Demand = Demand.ANSWERS
    x_errors: Array | None = None  # the most that rounding `x` to its declared format may move each activation

    @property
    def has_answer(self) -> bool:
        return self.demand in (Demand.ANSWERS, Demand.ANSWERS_OR_REFUSAL)

    @property
    def weight(self) -> PackedWeight:
        return self.weights[0]

    @property
    def x(self) -> Array | None:
        return self.arrays.get("x")

    @cached_property
    def expected(self) -> Array:
        bias = self.arrays.get("bias")
        return self.product() if bias is None else self.product() + bias

    def product(self) -> Array:
        return self.weight.decode() if self.x is None else matmul_weight_transposed(self.x, self.weight)

    def bounds(self, accuracy: Accuracy) -> Array:
        allowed = self.product_bounds(accuracy)
        if self.x_errors is not None and self.x_errors.size:
            allowed = allowed + tolerance.of_rounded_x(self.weight, self.x_errors)
        if "bias" in self.arrays:
            allowed = allowed + tolerance.of_bias(self.arrays["bias"], self.expected, self.arrays["x"], accuracy)
        return allowed

    def product_bounds(self, accuracy: Accuracy) -> Array:
        return tolerance.bounds(self.weight, self.x, self.grade, accuracy)

    def with_x(self, x: Array, batches: tuple[int, ...] | None = None) -> Self:
        return replace(self, arrays={**self.arrays, "x": x}, batches=batches or self.batches)

    def slices(self) -> list[slice]:
        """The rows of each batch."""
        stops = np.cumsum(self.batches, dtype=int)
        return [slice(stop - rows, stop) for rows, stop in zip(self.batches, stops, strict=True)] or [slice(None)]

    def given(self) -> list[Array]:
        """All that a subject gets."""
        batches = [np.array(self.batches, "<i8")] if self.batches else []
        return [
            *(array for weight in self.weights for array in weight.arrays.values()),
            *self.arrays.values(),
            *batches,
        ]


def matrix_call(weight: PackedWeight, grade: str, x: Array | None = None, batches: tuple[int, ...] = ()) -> Call:
    """The call that decodes one weight, or multiplies `x` by it."""
    if x is None:
        return Call((weight,), grade=grade)
    return Call((weight,), {"x": x}, grade=grade, batches=batches or (len(x),))


CallMaker = Callable[[Probe, Contract], Call]


@dataclass(frozen=True, eq=False)
class _RepeatedCall(Call):
    """The weight's rows repeat, so the reference is worked out for one period of them."""

    @cached_property
    def _period(self) -> Call:
        count = _period_rows(self.weight.contract.format(self.weight.format), self.weight.shape[1])
        return Call((_with_rows(self.weight, count),), self.arrays, grade=self.grade)

    def _repeated(self, results: Array) -> Array:
        rows = np.arange(self.weight.shape[0]) % self._period.weight.shape[0]
        return results.take(rows, axis=0 if self.x is None else 1)

    def product(self) -> Array:
        return self._repeated(self._period.product())

    def product_bounds(self, accuracy: Accuracy) -> Array:
        return self._repeated(self._period.product_bounds(accuracy))


def _with_rows(weight: PackedWeight, out: int) -> PackedWeight:
    arrays = weight.contract.format(weight.format).repeat_rows(weight.arrays, weight.shape, out)
    return PackedWeight(weight.format, weight.layout, (out, weight.shape[1]), arrays, contract=weight.contract)


def _repeats(probe: Probe, format: Format) -> bool:
    out, in_ = probe.shape
    return probe.may_repeat_rows and out > _period_rows(format, in_) and out % format.separable_rows(in_) == 0


def _period_rows(format: Format, in_: int) -> int:
    """An odd number of the parts that a weight can be cut into, so that no power of two is a multiple of it."""
    part = format.separable_rows(in_)
    return part * max(3, rows.PERIOD // part | 1)


def _weight(format: str, shape: Shape, content: str, seed: int, contract: Contract) -> PackedWeight:
    return fixture(format, shape, content=content, seed=seed, contract=contract).canonical


def make_call(probe: Probe, contract: Contract, weight: Callable[..., PackedWeight] = _weight) -> Call:
    out, in_ = probe.shape
    format = contract.format(probe.format)
    content = KINDS[probe.kind].content
    if not _repeats(probe, format):
        return call_for(probe, weight(probe.format, probe.shape, content, probe.seed, contract))
    period = weight(probe.format, (_period_rows(format, in_), in_), content, probe.seed, contract)
    return call_for(probe, _with_rows(period, out))


def remembering_maker() -> CallMaker:
    """`make_call` that keeps the latest weights, since a converter and a kernel are given the same ones."""
    small = lru_cache(128)(_weight)
    large = lru_cache(2)(_weight)

    def make(probe: Probe, contract: Contract) -> Call:
        is_small = _repeats(probe, contract.format(probe.format)) or math.prod(probe.shape) <= _SMALL_ELEMENTS
        return make_call(probe, contract, small if is_small else large)

    return make


def grade_for(format: Format, grade: str) -> str:
    return grade if format.has_narrow_weights else tolerance.WIDER_GRADES.get(grade, grade)


def call_for(probe: Probe, weight: PackedWeight) -> Call:
    """The probe's activations, with its weight from anywhere."""
    kind = KINDS[probe.kind]
    format = weight.contract.format(weight.format)
    make = _RepeatedCall if _repeats(probe, format) else Call
    grade = grade_for(format, kind.grade)
    if probe.batch is None:
        return make((weight,), grade="narrow" if grade == "narrow" else "wide", probe=probe)
    shared = Stream(f"{probe.kind}/{probe.shape[1]}/b{probe.batch}/seed{probe.seed}")
    hot = 1.0 if grade == "narrow" else activations.NEARLY_ONE
    x, batches = kind.activations(rows.Wanted(weight, probe.batch, Stream(f"{probe.id}/x"), shared, hot))
    return make((weight,), {"x": x}, grade=grade, batches=batches, probe=probe)

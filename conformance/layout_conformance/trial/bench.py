"""One subject with one format: hand it inputs, and set the answer beside the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Shape
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.probes import Inputs, InputsMaker, Probe, make_inputs
from contract_fixtures.suite.scope import Limits, Scope

from ..subjects.base import Subject, Weight
from ..subjects.spec import SubjectSpec
from .case import Case, Diagnosis, Verdict
from .expectations import SameBytes, WithinBound

if TYPE_CHECKING:
    from .role import Role

# Has a subject use the weight that it holds, with `x` if its role takes one.
Use = Callable[[Array | None], Array]


@dataclass(frozen=True, eq=False)
class Trial:
    """What a subject was given, and what it answered."""

    inputs: Inputs
    given: Weight
    answer: SameBytes | WithinBound

    @property
    def holds(self) -> bool:
        return self.answer.holds

    @property
    def found(self) -> Array:
        return self.answer.found


@dataclass
class Learnt:
    """What diagnosis has already found out about one subject and format. None is no fault."""

    fault_on_small_weights: dict[int | None, Diagnosis | None] = field(default_factory=dict)  # by batch
    fault_at_shape: dict[tuple[Shape, int | None], Diagnosis | None] = field(default_factory=dict)  # and batch
    fault_of_matrix: dict[tuple[str, bytes], Diagnosis] = field(default_factory=dict)  # by grade and values
    right_at_batch: dict[int, bool] = field(default_factory=dict)
    has_run_series: bool = False
    stale_weight: Diagnosis | None = None


@dataclass(frozen=True, eq=False)
class Bench:
    role: Role
    subject: Subject
    format: BlockFormat
    contract: Contract
    scope: Scope
    make_inputs: InputsMaker = make_inputs  # a pinned bundle has its own
    learnt: Learnt = field(default_factory=Learnt)

    @property
    def spec(self) -> SubjectSpec:
        return self.subject.spec

    @property
    def limits(self) -> Limits:
        return self.scope.limits

    @property
    def accuracy(self) -> Accuracy:
        return self.scope.accuracy

    def case(
        self, name: str, purpose: str, check: Callable[[], Verdict], given: Callable[[], Iterable[Array]] | None = None
    ) -> Case:
        return Case(self.spec.name, self.format.name, name, purpose, check, given)

    def inputs(self, probe: Probe) -> Inputs:
        return self.make_inputs(probe, self.contract)

    def standard_weight(self) -> PackedWeight:
        return fixture(self.format.name, self.limits.telling_shape(self.format), contract=self.contract).canonical

    def give(self, weight: PackedWeight) -> Weight:
        """The weight in the layout that the subject says it reads."""
        layout = self.role.layout_read_by(self.spec)
        return Weight.of(weight.format, layout, weight.shape, weight.to_layout(layout).arrays)

    def hold(self, given: Weight, *, recycle: bool = False) -> AbstractContextManager[Use]:
        return self.role.hold(self, given, recycle)

    def trial(self, inputs: Inputs, given: Weight | None = None) -> Trial:
        """Run the inputs. `given` replaces the weight's own bytes, as when they come from a converter."""
        given = given or self.give(inputs.weight)
        with self.hold(given) as use:
            return self.compare(inputs, given, run_calls(use, inputs))

    def compare(self, inputs: Inputs, given: Weight, found: Array) -> Trial:
        return Trial(inputs, given, self.role.expect(self, inputs, found))


def run_calls(use: Use, inputs: Inputs) -> Array:
    if inputs.x is None:
        return use(None)
    results, start = [], 0
    for rows in inputs.calls:
        results.append(use(inputs.x[start : start + rows]))
        start += rows
    return np.concatenate(results)

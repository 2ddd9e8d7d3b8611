"""One subject with one format: hand it inputs, and set the answer beside the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Arrays, Shape, joined
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.probes import Inputs, InputsMaker, Probe, make_inputs
from contract_fixtures.suite.scope import Limits, Scope

from ...subjects.base import Subject, Weight
from ...subjects.spec import SubjectSpec
from .case import Case, Diagnosis, Evidence, Reduction, Rounding, Verdict
from .expectations import SameBytes, WithinBound
from .packed import Target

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

    def evidence(self) -> Evidence:
        answer = self.answer
        arrays = {
            "given": joined(self.given.arrays),
            "expected": answer.expected,
            "actual": answer.found,
            "bounds": answer.allowed,
        }
        return Evidence({f"{name}.bin": array for name, array in arrays.items()}, self.inputs, self.given.layout)


@dataclass
class Learnt:
    """What diagnosis has already found out about one subject and format."""

    fails: dict[Probe, bool | None] = field(default_factory=dict)  # None if the subject gave no answer
    diagnoses: dict[Probe, Diagnosis | Rounding] = field(default_factory=dict)
    causes: dict[Reduction, Diagnosis] = field(default_factory=dict)  # the same, without their conditions
    # What the subject made of an x, by the weights' shape, `among_zeros` and the bytes of that x.
    activations: dict[tuple[Shape, bool, bytes], Array | None] = field(default_factory=dict)
    has_run_series: bool = False
    stale_weight: Diagnosis | None = None
    of_ordinary_values: Diagnosis | None = None  # a quantizer's, which then serves for all its cases
    unsteady: Diagnosis | None = None  # a fault that makes answers depend on earlier calls
    is_of_single_blocks: dict[Probe, bool] = field(default_factory=dict)  # the fault, by the tile that showed it
    wider: dict[Accuracy, Bench] = field(default_factory=dict)  # the same subject under other declarations

    def forget(self) -> None:
        vars(self).update(vars(Learnt()))


@dataclass(frozen=True, eq=False)
class Bench:
    role: Role
    subject: Subject
    format: AnyFormat
    contract: Contract
    scope: Scope
    make_inputs: InputsMaker = make_inputs  # a pinned bundle has its own
    learnt: Learnt = field(default_factory=Learnt)
    among_zeros: bool = False  # whether zeros surround the inputs, and not NaN

    @property
    def spec(self) -> SubjectSpec:
        return self.subject.spec

    @property
    def block_format(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    @property
    def layout_read(self) -> str:
        return self.role.layout_read_by(self.spec) if "layout" in self.role.keys else self.format.canonical_layout

    @property
    def layout(self) -> str:
        """The one that a wrong order is a fault in: that of the answer if bytes are compared, or else the one read."""
        return self.spec.layout if self.role.writes_layout else self.layout_read

    @cached_property
    def target(self) -> Target:
        """Of a subject that returns a weight."""
        format = self.contract.format(self.spec.to) if self.spec.to else self.format
        layout = self.spec.layout if "layout" in self.role.keys else format.canonical_layout
        return Target(format, self.contract.layout(layout), self.contract, self.spec.to is not None)

    @property
    def limits(self) -> Limits:
        return self.scope.limits

    @property
    def accuracy(self) -> Accuracy:
        return self.scope.accuracy

    def case(
        self,
        name: str,
        purpose: str,
        check: Callable[[], Verdict],
        given: Callable[[], Iterable[Array]] | None = None,
        evidence: Callable[[], Evidence] | None = None,
        *,
        work: int = 0,
    ) -> Case:
        return Case(self.spec.name, self.format.name, name, purpose, check, given, evidence, work=work)

    def evidence(self, inputs: Inputs) -> Evidence:
        """Of inputs that got no answer."""
        given = self.give(inputs.weight)
        return Evidence({"given.bin": joined(given.arrays)}, inputs, given.layout)

    def inputs(self, probe: Probe) -> Inputs:
        return self.make_inputs(probe, self.contract)

    def standard_weight(self) -> PackedWeight:
        return fixture(self.format.name, self.limits.telling_shape(self.format), contract=self.contract).canonical

    def give(self, weight: PackedWeight) -> Weight:
        """The weight in the layout that the subject says it reads."""
        given = Weight.of(weight.to_layout(self.layout_read))
        return replace(given, among_zeros=True) if self.among_zeros else given

    def weight_of_bits(self, bits: Array, shape: Shape) -> PackedWeight:
        return self.weight_of(self.block_format.from_bits(bits.reshape(shape[0], -1, bits.shape[-1])), shape)

    def weight_of(self, arrays: Arrays, shape: Shape) -> PackedWeight:
        return PackedWeight(self.format.name, self.format.canonical_layout, shape, arrays, contract=self.contract)

    def blank(self, weight: PackedWeight) -> PackedWeight:
        return self.weight_of(self.format.blank(weight.arrays, weight.shape), weight.shape)

    def answer(self, weight: PackedWeight, x: Array | None) -> Array:
        """Of one call, with nothing to compare it with."""
        with self.hold(self.give(weight)) as use:
            return use(x)

    def hold(self, given: Weight, *, recycle: bool = False) -> AbstractContextManager[Use]:
        return self.role.hold(self, given, recycle)

    def trial(self, inputs: Inputs, given: Weight | None = None) -> Trial:
        """Run the inputs. `given` replaces the weight's own bytes, as when they come from a converter."""
        if given is None:
            inputs = self.role.admit(self, inputs)
            given = self.give(inputs.weight)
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

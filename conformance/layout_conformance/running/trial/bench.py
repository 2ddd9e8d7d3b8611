"""One subject with one format: hand it a call, and set the answer beside the reference."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Arrays, Shape, joined, round_up, rows_of
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.roles import Signature
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.calls import Call, CallMaker, make_call, matrix_call
from contract_fixtures.suite.operands import Operands, pack_x
from contract_fixtures.suite.plan import READ_BACK_BATCH
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import Limits, Scope
from contract_fixtures.tiny_models.model import TinyModel

from ...subjects.base import Packed, Question, Stack, Subject, Weight
from ...subjects.spec import SubjectSpec
from .case import Case, Diagnosis, Evidence, Verdict
from .expectations import WithinBound
from .meter import Meter
from .packed import Target
from .trial import Trial

# Makes a call on the weights that a subject holds.
Run = Callable[[Call], Trial]

_EXAM_ROWS = 16
_MOST_EXAM_ROWS = 256


@dataclass(frozen=True)
class Reduction:
    """An ordinary probe, but for what had to be kept of a failing one for it to fail too."""

    probe: Probe
    kept: tuple[str, ...] = ()


@dataclass
class Learnt:
    """What diagnosis has already found out about one subject and format."""

    fails: dict[Probe, bool | None] = field(default_factory=dict)  # None if the subject gave no answer
    diagnoses: dict[Probe, Diagnosis] = field(default_factory=dict)
    causes: dict[Reduction, Diagnosis] = field(default_factory=dict)  # the same, without their conditions
    # What the subject made of an x, by the weights' shape, `among_zeros` and the bytes of that x.
    activations: dict[tuple[Shape, bool, bytes], Array | None] = field(default_factory=dict)
    has_run_series: bool = False
    stale_weight: Diagnosis | None = None
    unsteady: Diagnosis | None = None  # a fault that makes answers depend on earlier calls
    is_of_single_blocks: dict[Probe, bool] = field(default_factory=dict)  # the fault, by the tile that showed it
    without_bias: "Bench | None" = None
    wider: dict[Accuracy, "Bench"] = field(default_factory=dict)  # the same subject under other declarations
    engines: dict[TinyModel, Diagnosis | None] = field(default_factory=dict)  # None if a short prompt is right

    def forget(self) -> None:
        vars(self).update(vars(Learnt()))


@dataclass(frozen=True, eq=False)
class Bench:
    """This one is for a decoder or a kernel. A role that answers for a weight in another way has a subclass."""

    subject: Subject
    format: AnyFormat
    contract: Contract
    scope: Scope
    make_call: CallMaker = make_call  # a pinned bundle has its own
    meter: Meter = field(default_factory=Meter)
    learnt: Learnt = field(default_factory=Learnt)
    among_zeros: bool = False  # whether zeros surround the inputs, and not NaN
    has_zero_bias: bool = False  # so that a declared bias does not blur what else is wrong
    x_writer: Callable[[Arrays], Weight] | None = None  # packs one batch's `x` in the kit's place

    writes_layout: ClassVar[bool] = False  # whether its answer is compared as bytes, in `layout`

    @property
    def rounds(self) -> bool:
        """Whether the subject chooses new codes for the values, as a quantizer does."""
        return False

    @property
    def spec(self) -> SubjectSpec:
        return self.subject.spec

    @property
    def signature(self) -> Signature:
        return self.subject.signature

    @property
    def multiplies(self) -> bool:
        return self.signature.multiplies

    @property
    def verb(self) -> str:
        return "writes" if self.writes_layout else "reads"

    @property
    def limits(self) -> Limits:
        return self.scope.limits

    @property
    def accuracy(self) -> Accuracy:
        return self.scope.accuracy

    @property
    def block_format(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    @property
    def layout_read(self) -> str:
        return self.spec.layout_read if self.signature.holds_weights else self.format.canonical_layout

    @property
    def layout(self) -> str:
        """The one that a wrong order is a fault in: that of the answer if bytes are compared, or else the one read."""
        return self.spec.layout if self.writes_layout else self.layout_read

    @cached_property
    def target(self) -> Target:
        """Of a subject that returns a weight."""
        format = self.contract.format(self.spec.to) if self.spec.to else self.format
        layout = self.spec.layout if self.signature.layouts else format.canonical_layout
        if not self.signature.holds_weights and self.contract.layout(layout).is_canonical:  # of either kind of format
            layout = format.canonical_layout
        return Target(format, self.contract.layout(layout), self.contract, self.spec.to is not None)

    @cached_property
    def operands(self) -> Operands:
        spec = self.spec
        is_rounded = spec.is_x_packed and self.x_writer is None
        return Operands(self.accuracy, self.contract, is_rounded, spec.input_scale, spec.bias)

    def complete(self, call: Call) -> Call:
        """The call with all that the subject declares besides its weight."""
        call = self.operands.complete(call)
        if self.has_zero_bias:
            return replace(call, arrays={**call.arrays, "bias": np.zeros_like(call.arrays["bias"])})
        return call

    def packed_x(self, arrays: Arrays, *, poison: bool = True) -> Weight:
        assert self.spec.x_packing
        format, layout = self.spec.x_packing
        contract = self.contract
        return Weight.of(pack_x(arrays, contract.format(format), contract.layout(layout), contract, poison=poison))

    @property
    def exam_shape(self) -> Shape:
        """Small, but with two groups of every layout, so that no two of them coincide."""
        held = (layout.rows_multiple for layout in self.contract.layouts.values() if layout.holds(self.format))
        rows = max(round_up(_EXAM_ROWS, min(2 * math.lcm(*held), _MOST_EXAM_ROWS)), self.format.standard_rows)
        return self.limits.telling_shape(self.format, (rows, 3 * self.format.unit))

    @property
    def ordinary_probes(self) -> list[Probe]:
        """Those to which a failure is reduced if it can be, the most ordinary first."""
        batch = self.limits.batch(READ_BACK_BATCH) if self.multiplies else None
        kinds = ("dense", "wide", "narrow") if batch else ("shape", "narrow")
        return [Probe(kind, self.format.name, self.exam_shape, batch) for kind in kinds]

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

    def evidence(self, call: Call, trial: Trial | None = None) -> Evidence:
        """What a reproduction saves of a call, and of the answer if there is one."""
        given = trial.given if trial else self.give(call.weight)
        call = trial.call if trial else self.complete(call)
        arrays = {"given.bin": joined(given.arrays)}
        arrays |= {f"{name}.bin": call.arrays[name] for name in self.signature.keywords if name in call.arrays}
        if self.spec.is_x_packed and call.x is not None:
            batches = (rows_of(call.arrays, ["x"], rows) for rows in call.slices())
            arrays["packed_x.bin"] = np.concatenate([joined(self.packed_x(each).arrays) for each in batches])
        if trial:
            arrays |= {"expected.bin": trial.answer.expected, "actual.bin": trial.found}
        if trial and not trial.is_of_bytes:
            arrays["bounds.bin"] = trial.answer.allowed
        return Evidence(arrays, call, given.layout)

    def call_for(self, probe: Probe) -> Call:
        return self.make_call(probe, self.contract)

    def standard_weight(self) -> PackedWeight:
        return fixture(self.format.name, self.limits.telling_shape(self.format), contract=self.contract).canonical

    def weight_of_bits(self, bits: Array, shape: Shape) -> PackedWeight:
        return self.weight_of(self.block_format.from_bits(bits.reshape(shape[0], -1, bits.shape[-1])), shape)

    def weight_of(self, arrays: Arrays, shape: Shape) -> PackedWeight:
        return PackedWeight(self.format.name, self.format.canonical_layout, shape, arrays, contract=self.contract)

    def blank(self, weight: PackedWeight) -> PackedWeight:
        """A weight of zero bytes in its place."""
        arrays = self.contract.format(weight.format).blank(weight.arrays, weight.shape)
        return PackedWeight(weight.format, weight.layout, weight.shape, arrays, contract=self.contract)

    def give(self, *weights: PackedWeight) -> Weight:
        """The weight in the layout that the subject says it reads, or a stack of several."""
        given = [
            replace(Weight.of(weight.to_layout(self.layout_read)), among_zeros=self.among_zeros) for weight in weights
        ]
        return given[0] if len(given) == 1 else Stack.of_all(given)

    def admit(self, call: Call) -> Call:
        """The nearest call that the subject has to answer."""
        return call

    def in_own_terms(self, call: Call) -> Call:
        """The call that the role takes in place of one for a whole matrix."""
        return call

    def packed(self, call: Call, given: Weight) -> Packed | None:
        """The weight that is to come back, if one is. A ragged one, which must be refused, gets a whole one's room."""
        shape = given.shape if call.has_answer else self.limits.shape(self.format, given.shape)
        return self.target.packed(shape) if self.signature.returns_bytes else None

    def question(self, call: Call, given: Weight, arrays: Arrays) -> Question:
        """For one batch of a call, which has these arrays."""
        batch = len(arrays[self.signature.batched[0]]) if self.signature.batched else 0
        arguments: dict[str, Array | Weight] = {name: arrays[name] for name in self.signature.batched}
        arguments |= {name: arrays[name] for name in self.signature.keywords if name in arrays}
        if self.spec.x_packing:
            arguments["x"] = (self.x_writer or self.packed_x)(arrays)
        return Question(
            arguments, given.format, given.shape, batch, given.params, self.packed(call, given), call.settings
        )

    def ask(self, question: Question) -> Arrays:
        """The answer to a question that needs no weight."""
        self.meter.count(question, self.spec)
        return self.subject.ask(question)

    @contextmanager
    def asking(self, given: Weight, recycle: bool = False) -> Iterator[Callable[[Call], Arrays]]:
        """Have the subject hold a weight, for any number of calls. Their results come as they are."""
        is_alone = self.signature.takes_stack and not isinstance(given, Stack)
        with self.subject.hold(Stack.of_all([given]) if is_alone else given, recycle=recycle) as ask:

            def of_batch(call: Call, rows: slice) -> Arrays:
                question = self.question(call, given, rows_of(call.arrays, self.signature.batched, rows))
                self.meter.count(question, self.spec)
                return ask(question)

            def of_call(call: Call) -> Arrays:
                call = self.in_own_terms(call)
                if len(call.batches) < 2:
                    return of_batch(call, slice(None))
                parts = [of_batch(call, rows) for rows in call.slices()]
                return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

            yield of_call

    @contextmanager
    def hold(self, given: Weight, *, recycle: bool = False) -> Iterator[Run]:
        with self.asking(given, recycle) as ask:

            def run(call: Call) -> Trial:
                call = self.complete(call)
                return self.read(call, given, ask(call))

            yield run

    def read(self, call: Call, given: Weight, results: Arrays) -> Trial:
        """The trial in which these results came back."""
        return self.compare(call, given, results[self.signature.result])

    def compare(self, call: Call, given: Weight, found: Array) -> Trial:
        symbol = "W" if self.signature.returns_bytes else self.signature.result
        return Trial(call, given, found, lambda: WithinBound(call.expected, found, call.bounds(self.accuracy), symbol))

    def trial(self, call: Call, given: Weight | None = None) -> Trial:
        """Make one call. `given` replaces the weight's own bytes, as when they come from a converter."""
        if given is None:
            call = self.admit(call)
            given = self.give(*call.weights)
        with self.hold(given) as run:
            return run(call)

    def answer(self, weight: PackedWeight, x: Array | None) -> Array:
        return self.trial(matrix_call(weight, "wide", x)).found

"""What a role must say about itself, and the answers that most roles share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Arrays
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.suite.probes import Inputs

from ...models.checkpoints.tensors import Checkpoint, Tensor
from ...subjects.base import Ask, Call, Signature, Stack, Subject, Weight
from ...subjects.spec import SubjectSpec
from .bench import Bench, Use
from .case import Case, Cases, Verdict
from .expectations import SameBytes, WithinBound
from .read_back import ReadBack, read_values


@contextmanager
def hold_weight(bench: Bench, given: Weight, recycle: bool) -> Iterator[Use]:
    packed = bench.target.packed(given.shape) if bench.role.signature.returns_bytes else None
    with hold_alone(bench.subject, given, recycle) as ask:
        yield lambda x: ask(replace(bench.role.plain_call(given, x), packed=packed))[bench.role.signature.result]


def hold_alone(subject: Subject, given: Weight, recycle: bool = False) -> AbstractContextManager[Ask]:
    return subject.hold(Stack.of_all([given]) if subject.signature.takes_stack else given, recycle=recycle)


def call_with(given: Weight, arrays: Arrays, **settings: int) -> Call:
    """The rows of the first array are the batch."""
    batch = len(next(iter(arrays.values()), ()))
    return Call(arrays, given.format, given.shape, batch, given.params, settings=settings)


def _call_with_x(given: Weight, x: Array | None) -> Call:
    return call_with(given, {} if x is None else {"x": x})


def expect_reference(bench: Bench, inputs: Inputs, found: Array) -> WithinBound:
    return WithinBound(inputs.expected, found, inputs.bounds(bench.accuracy), bench.role.signature.result)


def use_standard_weight(bench: Bench) -> Array:
    weight = bench.standard_weight()
    with bench.hold(bench.give(weight)) as use:
        return use(np.ones((1, weight.shape[1]), np.float32) if bench.role.multiplies else None)


@dataclass(frozen=True)
class Role:
    signature: Signature
    keys: tuple[str, ...]  # the config keys that it takes, of those that not every role does
    cases: Callable[[Bench], Cases]
    # How the subject comes by a weight, and whether at a recycled address.
    hold: Callable[[Bench, Weight, bool], AbstractContextManager[Use]] = hold_weight
    # The call that uses all of one weight, with `x` if the role takes one.
    plain_call: Callable[[Weight, Array | None], Call] = _call_with_x
    expect: Callable[[Bench, Inputs, Array], SameBytes | WithinBound] = expect_reference
    # The matrix that the subject takes a weight for, at a batch, a grade and some columns.
    read_back: Callable[[Bench, PackedWeight, int | None, str, Array | None], ReadBack] = read_values
    # The nearest inputs that the subject has to answer for.
    admit: Callable[[Bench, Inputs], Inputs] = lambda _bench, inputs: inputs
    # The cases of a converter together with a consumer, under the name given.
    pair_cases: Callable[[Bench, Bench, str], list[Case]] | None = None
    # The role that a subject with this one's name really has, if its config asks for another way to judge it.
    variant_for: Callable[[SubjectSpec], "Role | None"] = lambda _spec: None
    call_once: Callable[[Bench], object] = use_standard_weight  # for `smoke`
    # For --layout-gguf: judge a tensor of a model, in every expert or not.
    check_tensor: Callable[[Bench, Checkpoint, Tensor, bool], Verdict] | None = None
    writes_layout: bool = False  # whether its answer is compared as bytes, in `layout`
    can_check: Callable[[AnyFormat], bool] = lambda _format: True  # for `formats = "all"`
    takes_weight: bool = True  # whether it can be handed any one weight, as by a converter, and answer for it
    takes_any_probe: bool = True  # or only its own cases judge it rightly, so it cannot be fuzzed or identified
    takes_vectors: bool = False  # a 1-D tensor is no weight, but some roles meet one

    @property
    def name(self) -> str:
        return self.signature.operation

    @property
    def takes_batch(self) -> bool:
        return "batch" in self.signature.axes

    @property
    def multiplies(self) -> bool:
        return "x" in self.signature.parameters

    @property
    def verb(self) -> str:
        return "writes" if self.writes_layout else "reads"

    def layout_read_by(self, spec: SubjectSpec) -> str:
        return spec.source_layout if "source" in self.keys else spec.layout

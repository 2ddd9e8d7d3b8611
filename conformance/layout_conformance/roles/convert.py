"""`convert(weight)` returns the same weight in another layout. With `to`, or a private layout, see the variants."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import DATA, Array
from contract_fixtures.suite.probes import Inputs

from ..models.checkpoints.tensors import Checkpoint, Tensor
from ..running.cases.model import first_failure, slabs
from ..running.cases.pairs import pair_cases, private_pair_cases
from ..running.cases.probes import judge
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench, Use
from ..running.trial.case import Cases, Verdict
from ..running.trial.expectations import SameBytes
from ..running.trial.read_back import ReadBack, keep_columns
from ..running.trial.role import Role, hold_weight
from ..subjects.base import Signature, Weight
from ..subjects.prepacked import prepack
from ..subjects.spec import SubjectSpec
from . import convert_format


@contextmanager
def _hold(bench: Bench, given: Weight, recycle: bool) -> Iterator[Use]:
    with hold_weight(bench, given, recycle) as use:
        yield lambda x: bench.target.without_own_padding(use(x), given.shape)


def _expect(bench: Bench, inputs: Inputs, found: Array) -> SameBytes:
    return SameBytes(inputs.weight.to_layout(bench.spec.layout).data, found)


def _read_back(bench: Bench, weight: PackedWeight, _batch: int | None, grade: str, columns: Array | None) -> ReadBack:
    trial = bench.trial(Inputs(weight, grade))
    data = trial.found if trial.answer.is_whole else np.resize(trial.found, weight.data.size)
    return keep_columns(bench, trial, bench.target.weight(data, weight.shape).decode(), columns)


def _check_tensor(bench: Bench, _model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    """A converter only moves bytes, so it gets the disputed blocks too."""
    return first_failure(
        (where, judge(bench, bench.trial(Inputs(weight, "wide"))))
        for where, weight in slabs(bench, tensor, every_expert)
    )


def _variant_for(spec: SubjectSpec) -> Role | None:
    if spec.is_opaque:
        return _TO_A_PRIVATE_LAYOUT
    return _TO_ANOTHER_FORMAT if spec.to else None


ROLE = Role(
    Signature("convert", ("weight",), DATA, pointers={"w": "weight"}),
    keys=("layout", "source", "to", "feeds", "prepare", "guards"),
    cases=weight_cases,
    expect=_expect,
    read_back=_read_back,
    hold=_hold,
    pair_cases=pair_cases,
    variant_for=_variant_for,
    check_tensor=_check_tensor,
    writes_layout=True,
)
_TO_ANOTHER_FORMAT = convert_format.variant_of(ROLE)
# Its bytes mean nothing to the kit, so it has only the cases that go through its consumer.
_TO_A_PRIVATE_LAYOUT = replace(
    ROLE,
    cases=lambda _bench: Cases([]),
    pair_cases=private_pair_cases,
    call_once=lambda bench: prepack(bench.subject, bench.give(bench.standard_weight())),
    check_tensor=None,
    takes_any_probe=False,
)

"""`convert(weight)` returns the same blocks in another layout."""

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import DATA, Array
from contract_fixtures.suite.probes import Inputs

from ..cases.model import first_failure, slabs
from ..cases.probes import judge
from ..cases.weights import weight_cases
from ..checkpoints.tensors import Checkpoint, Tensor
from ..subjects.base import Signature
from ..trial.bench import Bench
from ..trial.case import Verdict
from ..trial.expectations import SameBytes
from ..trial.read_back import ReadBack, keep_columns
from ..trial.role import Role


def _expect(bench: Bench, inputs: Inputs, found: Array) -> SameBytes:
    return SameBytes(inputs.weight.to_layout(bench.spec.layout).data, found)


def _read_back(bench: Bench, weight: PackedWeight, _batch: int | None, grade: str, columns: Array | None) -> ReadBack:
    trial = bench.trial(Inputs(weight, grade))
    data = trial.found if trial.answer.is_whole else np.resize(trial.found, weight.data.size)
    written = PackedWeight(weight.format, bench.spec.layout, weight.shape, data, contract=bench.contract)
    return keep_columns(bench, trial, written.decode(), columns)


def _check_tensor(bench: Bench, _model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    """A converter only moves bytes, so it gets the disputed blocks too."""
    return first_failure(
        (where, judge(bench, bench.trial(Inputs(weight, "wide"))))
        for where, weight in slabs(bench, tensor, every_expert)
    )


ROLE = Role(
    Signature("convert", ("weight",), DATA, pointers={"w": "weight"}),
    keys=("layout", "source", "feeds", "prepare", "guards"),
    cases=weight_cases,
    expect=_expect,
    read_back=_read_back,
    check_tensor=_check_tensor,
)

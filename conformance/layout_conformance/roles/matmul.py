"""`matmul(weight, x)` returns `x · Wᵀ`."""

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, round_up
from contract_fixtures.suite.activations import NEARLY_ONE, one_hot
from contract_fixtures.suite.probes import Inputs
from contract_fixtures.suite.real_weights import real_product, without_disputed_blocks

from ..models.checkpoints.tensors import Checkpoint, Tensor
from ..running.cases.model import first_failure, slabs
from ..running.cases.probes import judge
from ..running.cases.ranges import range_cases
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench
from ..running.trial.case import Cases, Verdict
from ..running.trial.read_back import ReadBack, sample_columns
from ..running.trial.role import Role
from ..subjects.base import Signature

# A read-back costs the subject about calls × elements. Past these limits only some columns are read.
_WORK = 1 << 27
_COLUMNS = 1280
_FEWEST_COLUMNS, _X_ELEMENTS = 64, 1 << 22  # each column takes a whole row of x


def _cases(bench: Bench) -> Cases:
    usual = weight_cases(bench)
    return Cases([*usual.cases, *range_cases(bench)], usual.unfitted)


def _read_back(bench: Bench, weight: PackedWeight, batch: int | None, grade: str, columns: Array | None) -> ReadBack:
    """A one-hot row of `x` picks out one column."""
    assert batch is not None
    (out, in_), accuracy = weight.shape, bench.accuracy
    if columns is None:
        calls, rows = max(2, _WORK // (4 * out * in_)), max(_FEWEST_COLUMNS, _X_ELEMENTS // in_)
        columns = sample_columns(bench.format, in_, min(_COLUMNS, batch * calls, rows))
    # An int8 kernel gives 1.0 back inexactly, and a low precision gives 127/128 back inexactly.
    value = 1.0 if grade == "narrow" and (not accuracy.is_f32 or accuracy.approximate) else NEARLY_ONE
    x = one_hot(np.resize(columns, round_up(len(columns), batch)), in_, value)
    trial = bench.trial(Inputs(weight, grade, x, (batch,) * (len(x) // batch)))
    return ReadBack(bench, trial, columns, trial.found[: len(columns)].T.astype(np.float64) / value)


def _check_tensor(bench: Bench, _model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    return first_failure(
        (where, judge(bench, bench.trial(real_product(without_disputed_blocks(weight, bench.scope), bench.scope))))
        for where, weight in slabs(bench, tensor, every_expert)
    )


ROLE = Role(
    Signature("matmul", ("weight", "x"), "y", ("batch", "out"), pointers={"w": "weight", "x": "x"}),
    keys=("layout", "prepare", "guards", "activation_range", "batches"),
    cases=_cases,
    read_back=_read_back,
    check_tensor=_check_tensor,
)

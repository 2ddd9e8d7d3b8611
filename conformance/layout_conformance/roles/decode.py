"""`decode(weight)` returns the matrix `[out, in]`."""

from contract_fixtures.suite.probes import Inputs
from contract_fixtures.suite.real_weights import without_disputed_blocks

from ..models.checkpoints.tensors import Checkpoint, Tensor
from ..running.cases.model import first_failure, slabs
from ..running.cases.probes import judge
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench
from ..running.trial.case import Verdict
from ..running.trial.role import Role
from ..subjects.base import Signature


def _check_tensor(bench: Bench, _model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    return first_failure(
        (where, judge(bench, bench.trial(Inputs(without_disputed_blocks(weight, bench.scope), "wide"))))
        for where, weight in slabs(bench, tensor, every_expert, decoded=True)
    )


ROLE = Role(
    Signature("decode", ("weight",), "W", ("out", "in"), pointers={"w": "weight"}),
    keys=("layout", "prepare", "guards"),
    cases=weight_cases,
    check_tensor=_check_tensor,
    takes_vectors=True,
)

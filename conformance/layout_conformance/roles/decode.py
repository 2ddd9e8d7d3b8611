"""`decode(weight)` returns the matrix `[out, in]`."""

from contract_fixtures.suite.probes import Inputs
from contract_fixtures.suite.real_weights import without_disputed_blocks

from ..cases.model import first_failure, slabs
from ..cases.probes import judge
from ..cases.weights import weight_cases
from ..checkpoints.tensors import Checkpoint, Tensor
from ..subjects.base import Signature
from ..trial.bench import Bench
from ..trial.case import Verdict
from ..trial.role import Role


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

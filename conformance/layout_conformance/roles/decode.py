"""`decode(weight)` returns the matrix `[out, in]`."""

from contract_fixtures.roles import SIGNATURES

from ..running.cases.model import check_slabs
from ..running.cases.weights import weight_cases
from ..running.trial.role import Role

ROLE = Role(SIGNATURES["decode"], weight_cases, check_tensor=check_slabs, takes_vectors=True)

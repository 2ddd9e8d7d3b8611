"""`matmul(weight, x)` returns `x · Wᵀ`."""

from contract_fixtures.roles import SIGNATURES

from ..running.cases.model import check_slabs
from ..running.cases.ranges import range_cases, rounding_cases
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench
from ..running.trial.case import Cases
from ..running.trial.role import Role


def _cases(bench: Bench) -> Cases:
    usual = weight_cases(bench)
    return Cases([*usual.cases, *range_cases(bench), *rounding_cases(bench)], usual.unfitted)


ROLE = Role(SIGNATURES["matmul"], _cases, check_tensor=check_slabs)

"""`fuse(weights)` returns one weight with the rows of all, in their own format and layout."""

from functools import partial

from contract_fixtures.arrays import DATA
from contract_fixtures.suite.plans.fuse import fuse_plan

from ..diagnosis.parts.fusions import examine_fusion
from ..running.cases.operations import call_first, judge_weight, operation_cases
from ..running.trial.role import Role
from ..subjects.base import Signature

ROLE = Role(
    Signature("fuse", ("weights",), DATA, pointers={"w": "weights", "heights": "heights"}),
    keys=("layout", "prepare", "guards"),  # `guards` only lets a C function refuse
    cases=lambda bench: operation_cases(bench, fuse_plan, partial(judge_weight, examine_fusion)),
    call_once=partial(call_first, plan=fuse_plan),
    takes_weight=False,
)

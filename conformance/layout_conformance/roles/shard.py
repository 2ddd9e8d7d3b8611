"""`shard(weight, axis, rank, world)` returns that rank's equal part, in the weight's own format and layout."""

from functools import partial

from contract_fixtures.arrays import DATA
from contract_fixtures.suite.plans.shard import shard_plan
from contract_fixtures.weight import AXES

from ..diagnosis.parts.shards import examine_shard
from ..running.cases.operations import call_first, judge_weight, operation_cases
from ..running.trial.role import Role
from ..subjects.base import Signature

ROLE = Role(
    Signature(
        "shard",
        ("weight", "axis", "rank", "world"),
        DATA,
        pointers={"w": "weight"},
        settings={"axis": AXES, "rank": (), "world": ()},
    ),
    keys=("layout", "prepare", "guards"),
    cases=lambda bench: operation_cases(bench, shard_plan, partial(judge_weight, examine_shard)),
    call_once=partial(call_first, plan=shard_plan),
    takes_weight=False,
)

"""`shard(weight, axis, rank, world)` returns that rank's equal part, in the weight's own format and layout."""

from functools import partial

from contract_fixtures.arrays import DATA
from contract_fixtures.suite.shards import shard_plan
from contract_fixtures.weight import AXES

from ..cases.operations import call_first, judge_weight, operation_cases
from ..diagnosis.shards import examine_shard
from ..subjects.base import Signature
from ..trial.role import Role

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

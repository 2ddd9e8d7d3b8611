"""`shard(weight, axis, rank, world)` returns that rank's equal part, in the weight's own format and layout."""

from contract_fixtures.roles import SIGNATURES

from ..running.cases.operations import RegroupingBench, call_first, operation_cases
from ..running.trial.role import Role

ROLE = Role(SIGNATURES["shard"], operation_cases, RegroupingBench, call_once=call_first)

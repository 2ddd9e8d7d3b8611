"""`fuse(weights)` returns one weight with the rows of all, in their own format and layout."""

from contract_fixtures.roles import SIGNATURES

from ..running.cases.operations import RegroupingBench, call_first, operation_cases
from ..running.trial.role import Role

ROLE = Role(SIGNATURES["fuse"], operation_cases, RegroupingBench, call_once=call_first)

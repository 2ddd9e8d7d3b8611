"""Each role that `contract_fixtures.roles` lists has one file here, which says all that is particular to it."""

from importlib import import_module

from contract_fixtures.roles import SIGNATURES

from ..running.trial.role import Role
from ..subjects.spec import SubjectSpec

ROLES: dict[str, Role] = {name: import_module(f".{name}", __name__).ROLE for name in SIGNATURES}


def role_of(spec: SubjectSpec) -> Role:
    return ROLES[spec.role].variant_for(spec) or ROLES[spec.role]

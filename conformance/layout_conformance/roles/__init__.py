"""The table of roles. Each has one file, which says all that is particular to it."""

from ..subjects.spec import SubjectSpec
from ..trial.role import Role
from . import convert, decode, load, matmul, quantize

ROLES = {role.name: role for role in (convert.ROLE, decode.ROLE, matmul.ROLE, quantize.ROLE, load.ROLE)}


def role_of(spec: SubjectSpec) -> Role:
    return ROLES[spec.role].variant_for(spec) or ROLES[spec.role]

"""The table of roles. Each has one file, which says all that is particular to it."""

from ..subjects.spec import SubjectSpec
from ..trial.role import Role
from . import convert, decode, experts, fuse, load, lookup, matmul, quantize, shard

_FILES = (convert, decode, matmul, experts, lookup, shard, fuse, quantize, load)
ROLES: dict[str, Role] = {file.ROLE.name: file.ROLE for file in _FILES}


def role_of(spec: SubjectSpec) -> Role:
    return ROLES[spec.role].variant_for(spec) or ROLES[spec.role]

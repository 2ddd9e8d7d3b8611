"""The table of roles. Each has one file, which says all that is particular to it."""

from ..running.trial.role import Role
from ..subjects.spec import SubjectSpec
from . import convert, decode, experts, fuse, load, lookup, matmul, quantize, shard

_LISTED = (
    convert.ROLE,
    decode.ROLE,
    matmul.ROLE,
    experts.ROLE,
    lookup.ROLE,
    shard.ROLE,
    fuse.ROLE,
    quantize.ROLE,
    load.ROLE,
)
ROLES = {role.name: role for role in _LISTED}


def role_of(spec: SubjectSpec) -> Role:
    return ROLES[spec.role].variant_for(spec) or ROLES[spec.role]

"""The table of roles. Each has one file, which says all that is particular to it."""

from . import convert, decode, load, matmul, quantize

ROLES = {role.name: role for role in (convert.ROLE, decode.ROLE, matmul.ROLE, quantize.ROLE, load.ROLE)}

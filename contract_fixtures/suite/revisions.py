"""The suite revision: one number for the cases and tolerances of every role.

A revision adds cases and corrects tolerances. A case names its first revision in `since`, and a tolerance is a table
from revision to value. Whatever a recorded revision runs stays as it is, though a tolerance that failed right code may
be loosened in all of them.
"""

from collections.abc import Mapping
from typing import TypeVar

from ..errors import ContractError

NEWEST_REVISION = 3
# From this revision on, what follows an input in memory is NaN, and `x` is refilled at one address.
POISON_SINCE = 2
RESERVED_CODES_FAIL_SINCE = 2
UNUSED_CODES_FAIL_SINCE = 3

T = TypeVar("T")


def check_revision(revision: int) -> None:
    if revision > NEWEST_REVISION:
        raise ContractError(
            f"suite revision {revision} is newer than this release, whose newest is {NEWEST_REVISION}; upgrade the "
            "package contract-fixtures"
        )


def in_revision(values: Mapping[int, T], revision: int) -> T:
    """The latest of `values` that this revision knows, or else the earliest."""
    return values[max((since for since in values if since <= revision), default=min(values))]

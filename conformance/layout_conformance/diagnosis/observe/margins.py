"""How sure a measurement must be. These serve many checks; one that serves a single check stands beside it."""

import numpy as np

from contract_fixtures.arrays import Array

# The share of an error that a guess may leave. The more freedom the guess had, the less.
ROUGHLY = 1 / 4  # the guess knows only a part of the cause, or is measured through a rounding
WELL = 1 / 8
CLOSELY = 1 / 16  # it has a factor that was fitted
EXACTLY = 1 / 32  # it says that nothing changes

NEARLY_ALL = 0.9  # of some values: a few may be zero, or right by chance
HARDLY_ANY = 0.1
CLEAR_OF_NOISE = 4  # times its bound, from which a value is sure to show


def is_small_beside(left: Array, error: Array, share: float) -> bool:
    """Whether what a guess leaves is less than this share of the error, in norm."""
    return bool(np.linalg.norm(left) < share * np.linalg.norm(error))

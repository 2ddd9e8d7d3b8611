"""What a format says of its insides, so that a fault can be traced without knowing the format."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from ..arrays import Array


class Part(Enum):
    """What a stored bit is for."""

    CODE = "code"
    HIGH = "high bits"  # of a code, kept apart from its low ones
    SUB_SCALE = "sub-scale"  # or sub-min
    SCALE = "scale"
    MIN = "min"
    PADDING = "padding"  # or a derived field: no value depends on it


@dataclass(frozen=True)
class Bit:
    """One stored bit of a block."""

    field: str
    byte: int  # from the start of its field
    bit: int
    part: Part
    is_sign: bool  # of a scale, a sub-scale or a min


@dataclass(frozen=True)
class Terms:
    """`weight = multipliers · values + offsets`, each float64 `[out, in]`."""

    multipliers: Array
    values: Array
    offsets: Array
    codes: Array | None  # the stored integers, if each element has its own
    run: int  # the elements that share a multiplier and an offset
    entry: int  # the elements that one code stands for
    has_table: bool  # or the values are evenly spaced

    def ideal_values(self, weight: Array) -> Array:
        """Returns the values that would give this weight exactly. They are not finite where a multiplier is 0."""
        with np.errstate(all="ignore"):
            return np.asarray((weight - self.offsets) / self.multipliers)

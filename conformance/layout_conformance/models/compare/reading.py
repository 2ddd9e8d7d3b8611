"""What a converted part is held to, and what is kept of it once it has been read."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from contract_fixtures.arrays import Array

from .limits import Method

KEPT_ROWS = 64  # of those that are wrong


class Test(Enum):
    FINITE = auto()
    NEAREST = auto()  # for integers, equal
    FIT = auto()  # of a scale to its range
    UNDERFLOW = auto()
    UNRELATED = auto()  # of the errors to the source


@dataclass(frozen=True)
class Standard:
    """What a converted part is held to."""

    method: Method = Method.NEAREST
    doubt: float = 0.0  # how far the values meant may be from those that the converter computed, over their size
    is_sample: bool = False
    floor: float = 0.0  # the same as a number, where a shift that is undone had rounded small values away


@dataclass
class Reading:
    """What is kept of a pair that was read."""

    failed: set[Test] = field(default_factory=set)
    rows_read: int = 0
    source_energy: float = 0.0
    error_energy: float = 0.0
    noise_energy: float = 0.0
    wrong_rows: int = 0
    wrong_values: int = 0  # counting every value of a wrong run
    first_rows: list[int] = field(default_factory=list)
    first_columns: range = range(0)  # where the first wrong row is first wrong
    wrong_columns: tuple[int, ...] = ()  # if a few columns have all that is wrong
    not_finite: tuple[int, int] = (0, 0)  # the first row with such a value on one side only, and their count
    rounded_to: str | None = None  # a narrower float type than the one that it is stored in

    @property
    def error(self) -> float:
        """Relative to the source's size."""
        return math.sqrt(self.error_energy / max(self.source_energy, 1e-300))

    @property
    def excess(self) -> float:
        """The error, in multiples of the format's noise."""
        return math.sqrt(self.error_energy / max(self.noise_energy, 1e-300))

    def drop_not_finite(self, rows: Array, wanted: Array, found: Array) -> None:
        """Notes each NaN or infinity that only one side has. Both sides get zeros wherever either has one."""
        if np.isfinite(np.einsum("ij->", wanted) + np.einsum("ij->", found)):
            return
        is_odd = ~(np.isfinite(found) & np.isfinite(wanted))
        is_wrong = is_odd & (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
        wanted[is_odd] = 0
        found[is_odd] = 0
        if is_wrong.any():
            first, count = self.not_finite
            first = first if count else int(rows[is_wrong.any(axis=1)][0])
            self.not_finite = (first, count + int(is_wrong.sum()))
            self.failed.add(Test.FINITE)

    def add(self, rows: Array, flags: dict[Test, Array], run: int) -> None:
        """Takes, by test, which runs of these rows fail it."""
        failing = {test: is_wrong for test, is_wrong in flags.items() if is_wrong.any()}
        if not failing:
            return
        is_wrong = np.logical_or.reduce(list(failing.values()))
        wrong = np.flatnonzero(is_wrong.any(axis=1))
        if not self.first_rows:
            first = int(is_wrong[wrong[0]].argmax()) * run
            self.first_columns = range(first, first + run)
        self.failed |= failing.keys()
        self.wrong_rows += len(wrong)
        self.wrong_values += int(is_wrong.sum()) * run
        self.first_rows += rows[wrong[: KEPT_ROWS - len(self.first_rows)]].tolist()


def few_columns(wrong_in_column: Array, rows: int) -> tuple[int, ...]:
    """Returns the columns that are wrong in many rows, if they are few and nothing else is wrong."""
    columns = np.flatnonzero(wrong_in_column)
    is_few = 4 * len(columns) <= len(wrong_in_column) and 8 * wrong_in_column.max() > rows > 8
    return tuple(columns.tolist()) if is_few else ()

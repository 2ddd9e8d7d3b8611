"""Where a method gives values up or moves errors: whether the source is still in each group, row and column."""

import math
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from . import limits
from .limits import Method
from .noise import RUN, Noise

_SIGNED_RUN = 8  # a codebook of two bits or more stores the signs of so many values, or all but one and their parity
_LONGEST_GROUP = 128  # a longer one is taken in pieces, so that one of them can be wrong
_LEAST_RUNS = 8  # of a row, for most of them to mean anything


@dataclass(frozen=True, eq=False)
class Moments:
    """Over each of some sets of values, such as groups, rows or columns."""

    source: Array  # of its squares
    shared: Array  # of error times source
    error: Array  # of its squares
    noise: Array  # the squared error that rounding would give
    count: int

    def __add__(self, other: "Moments") -> "Moments":
        arrays = (self.source + other.source, self.shared + other.shared, self.error + other.error)
        return Moments(*arrays, self.noise + other.noise, self.count + other.count)

    def joined(self, count: int) -> "Moments":
        """Returns the sums over each `count` neighbours of a row."""
        arrays = (self.source, self.shared, self.error, self.noise)
        source, shared, error, noise = (each.reshape(len(each), -1, count).sum(axis=2, dtype=float) for each in arrays)
        return Moments(source, shared, error, noise, self.count * count)

    @property
    def slopes(self) -> Array:
        """Of the error on the source."""
        return np.asarray(self.shared / self.source)

    @property
    def found(self) -> Array:
        """The sum of the converted values' squares."""
        return np.asarray(self.source + 2 * self.shared + self.error)

    def is_sloped(self, slope: float, chance: float) -> Array:
        """Returns which sets have a greater slope, and one that unrelated errors give less often than this."""
        return np.asarray((np.abs(self.slopes) > slope) & self.is_beyond_chance(self.shared * self.slopes, chance))

    def is_beyond_chance(self, explained: Array, chance: float) -> Array:
        """Returns where one term explains so much of the squared error less often than this, by Student's t."""
        return np.asarray(np.clip(1 - explained / self.error, 0, 1) ** ((self.count - 1) / 2) < chance)

    def is_loud(self) -> Array:
        return np.asarray(
            self.error > np.minimum(limits.LOUD**2 * self.noise, np.maximum(0.9 * self.source, self.noise))
        )


def _by_run(first: Array, second: Array, run: int) -> Array:
    return np.asarray(np.einsum("ijk,ijk->ij", first.reshape(len(first), -1, run), second.reshape(len(first), -1, run)))


class Statistics:
    """Takes a matrix band by band. Groups and rows are judged at once, and columns and the whole at the end."""

    def __init__(self, noise: Noise, method: Method, columns: int, run: int) -> None:
        self._noise = noise
        self._method = method
        self._run = run
        self._is_compensated = method == Method.COMPENSATED and not noise.is_codebook
        group = (
            min(noise.group or run, _LONGEST_GROUP) if self._is_compensated else max(noise.block, noise.group or run)
        )
        self._runs_in_group = math.gcd(columns, max(group, run)) // run
        self._chance = limits.CHANCE if noise.relative < limits.COARSE else limits.COARSE_CHANCE
        self._columns: Moments | None = None
        self._total_error = 0.0
        self._common = np.zeros(4)  # over groups: their count, their slopes, their common parts and those squared

    def read(self, wanted: Array, errors: Array, error: Array, noise: Array) -> Array:
        """Returns which runs of a band are in a group or row that has lost the source."""
        runs = Moments(_by_run(wanted, wanted, self._run), _by_run(wanted, errors, self._run), error, noise, self._run)
        groups = runs.joined(self._runs_in_group)
        rows = runs.joined(error.shape[1])
        if self._is_compensated:
            is_wrong = groups.is_loud() & groups.is_sloped(limits.SLOPE, self._chance)
            is_wrong |= rows.is_loud() & rows.is_sloped(limits.SLOPE, self._chance)
            totals = np.einsum("ijk->ij", errors.reshape(*groups.error.shape, -1))
            of_mean = np.square(totals) / groups.count
            is_shifted = of_mean > np.maximum(limits.SHIFT**2 * groups.noise, groups.source)
            is_shifted &= self._noise.relative < limits.COARSE  # a coarser grid has too few steps for that
            is_wrong |= is_shifted & groups.is_beyond_chance(of_mean, self._chance)
            self._total_error += float(totals.sum(dtype=float))
            self._add_common_slopes(wanted, errors, groups)
        else:
            is_lost = groups.found < limits.NOTHING_LEFT * groups.source
            is_wrong = groups.is_loud() & (is_lost | (groups.error > limits.OVERSHOOT**2 * groups.source))
            if self._method != Method.CLIPPED and error.shape[1] >= _LEAST_RUNS:
                is_wrong |= runs.is_loud().mean(axis=1, keepdims=True) > limits.LOUD_RUNS
        if self._noise.is_codebook:
            is_wrong |= self._has_other_signs(wanted, errors, groups)
        if self._is_compensated or self._noise.is_codebook:
            factors = ((wanted, wanted), (wanted, errors), (errors, errors))
            source, shared, error = (np.einsum("ij,ij->j", *each).astype(float) for each in factors)
            columns = Moments(source, shared, error, np.repeat(noise.sum(axis=0) / self._run, self._run), len(wanted))
            self._columns = self._columns + columns if self._columns else columns
        return np.repeat(is_wrong, self._runs_in_group, axis=1)

    def _has_other_signs(self, wanted: Array, errors: Array, groups: Moments) -> Array:
        """Returns which blocks have signs that no codebook gives. A scale that came out negative turns all."""
        products = np.where(np.abs(wanted) > limits.FLOORS * self._noise.floor, wanted * (wanted + errors), 0)
        by_run = (*groups.source.shape, -1, _SIGNED_RUN)
        opposed, agreeing = (
            np.einsum("ijkl->ijk", each.view(np.uint8).reshape(by_run)) for each in (products < 0, products > 0)
        )
        allowed = limits.OPPOSED_SIGNS * (opposed + agreeing).sum(axis=2) + _SIGNED_RUN
        is_wrong = groups.is_loud() & (opposed.sum(axis=2) > allowed)
        return np.asarray(is_wrong | (self._noise.has_signs & (np.minimum(opposed, agreeing) > 1).any(axis=2)))

    def _add_common_slopes(self, wanted: Array, errors: Array, groups: Moments) -> None:
        """The mean product of the slopes of two different values is the square of what they have in common."""
        own, weights = (_by_run(each, each, groups.count).astype(float) for each in (wanted * errors, wanted * wanted))
        common = (groups.shared**2 - own) / (groups.source**2 - weights)
        is_usable = (weights < groups.source**2 / 2) & (groups.source > groups.noise)
        common = np.clip(common[is_usable], -1, 1)
        self._common += (len(common), np.clip(groups.slopes[is_usable], -1, 1).sum(), common.sum(), common @ common)

    def wrong_columns(self) -> Array:
        if self._columns is None:
            return np.zeros(0, int)
        columns = self._columns
        is_seen = columns.source > limits.SEEN_COLUMN**2 * columns.noise
        is_wrong = is_seen & columns.is_sloped(limits.GIVEN_UP_SLOPE, self._chance)
        is_wrong &= is_wrong.mean() > limits.GIVEN_UP_COLUMNS
        if self._method != Method.WEIGHTED:
            is_large = columns.source > limits.WHOLE_STEP**2 * columns.noise
            is_wrong |= is_large & columns.is_sloped(limits.SLOPE, self._chance)
            is_wrong |= is_seen & (columns.found < limits.NOTHING_LEFT * columns.source) & (columns.count > RUN)
        return np.flatnonzero(is_wrong)

    def has_common_error(self) -> bool:
        """Whether the whole is shifted, or each group or most columns have a factor of their own."""
        columns = self._columns
        if columns is None or self._common[0] < _LEAST_RUNS:
            return False
        limit = limits.common_slope(self._noise)
        values = columns.count * columns.source.size
        if self._total_error**2 > (limits.COMMON_SHIFT**2 * values + limits.STANDARD_ERRORS**2) * columns.noise.sum():
            return True
        count = self._common[0]
        slope, common, square = (self._common[1:] / count).tolist()
        if common - slope**2 - limits.STANDARD_ERRORS * math.sqrt(square / count) > limit**2:
            return True
        spreads = np.sqrt(
            np.maximum(columns.error - columns.shared * columns.slopes, 0) / columns.source / columns.count
        )
        return bool(np.mean(np.abs(columns.slopes - slope) > limit + 2 * spreads) > 0.5)

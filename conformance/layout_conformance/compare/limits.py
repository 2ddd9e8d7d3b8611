"""How much error is rounding. Every limit is a multiple of the format's own noise."""

import math
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from .measuring import Measurement
from .noise import RUN, Noise

_COARSE = 0.2  # the relative noise from which a wrong row is no longer far outside it
_FINE = 0.015  # and that below which no quantizer gains by calibration
_WIDEST_MARGIN = 0.15  # of a whole tensor's scale
_LEAST_ROWS = 8  # for a median


@dataclass(frozen=True)
class Limits:
    tensor: float
    row: float
    run: float


def limits_of(noise: Noise, is_calibrated: bool) -> Limits:
    """Rounding to the nearest code gives 1 on average and at most 1.73. A whole step is 3.46.

    A calibrated quantizer gives up weights that matter little, but a run's error stays below the run's own size.
    """
    if noise.is_bound:
        return Limits(1, 1, 1)
    if noise.is_codebook or (is_calibrated and noise.relative > _FINE):
        return Limits(2.5, min(max(0.45 / noise.relative, 2.5), 5), max(0.9 / noise.relative, 8))
    if not noise.step:  # the error of uneven codes depends on how the values are spread
        return Limits(1.75, 2.2, 3.5)
    return Limits(1.35, 1.8, 2.6)


@dataclass(frozen=True, eq=False)
class Excesses:
    """What is beyond the limits. The arrays have a flag for each row that was read."""

    not_finite: Array
    in_rows: Array
    in_runs: Array
    in_whole: bool

    @property
    def flagged(self) -> Array:
        return np.asarray(self.not_finite | self.in_rows | self.in_runs)

    def __bool__(self) -> bool:
        return self.in_whole or bool(self.flagged.any())


def excesses(measured: Measurement, is_calibrated: bool) -> Excesses:
    sums, noise = measured.sums, measured.noise
    limits, runs = limits_of(noise, is_calibrated), math.ceil(measured.columns / RUN)

    def for_few(limit: float, count: int) -> float:
        """The mean of few runs strays nearly as far as one run does."""
        return max(limit, limit + (min(limits.run, 2 * limit) - limit) / count)

    in_rows = sums.excess > for_few(limits.row, runs) ** 2
    in_whole = measured.excess > for_few(limits.tensor, runs * len(measured.rows))
    if not noise.is_bound:
        in_whole = in_whole or _is_scaled(measured) or _is_shifted(measured)
    if noise.relative > _COARSE:
        in_rows |= _unlike_rows(measured)
    return Excesses(sums.not_finite > 0, in_rows, sums.worst > limits.run**2, in_whole)


def _slopes(measured: Measurement) -> tuple[Array, Array, Array]:
    """For each row: whether it is well above the floors, and the least and the greatest scale that it may have.

    An unbiased quantizer keeps the first slope at 1, and one of least squares the second. An honest row has 1 between.
    """
    sums, noise = measured.sums, measured.noise
    shared, converted = sums.ss + sums.ds, sums.ss + 2 * sums.ds + sums.dd
    is_large = sums.ss > measured.columns * (10 * noise.floor) ** 2
    with np.errstate(all="ignore"):
        return is_large, shared / sums.ss / noise.slope, np.where(shared > 0, converted / shared, np.inf)


def _is_scaled(measured: Measurement) -> bool:
    is_large, least, greatest = _slopes(measured)
    if is_large.sum() < _LEAST_ROWS:
        return False
    error = float(np.median(np.sqrt(measured.sums.dd[is_large] / measured.sums.ss[is_large])))
    margin = max(error * (0.5 + 5 / math.sqrt(measured.count)), min(measured.noise.relative, 0.5) / 4)
    margin = min(margin, _WIDEST_MARGIN)
    return bool(np.median(least[is_large]) > 1 + margin or np.median(greatest[is_large]) < 1 - margin)


def _is_shifted(measured: Measurement) -> bool:
    """Values that hardly vary all round the same way, so they are left to the other limits."""
    sums, count = measured.sums, measured.count
    noise = math.sqrt(sums.uu.sum() / count)
    spread = math.sqrt(max(sums.ss.sum() / count - (sums.s.sum() / count) ** 2, 0))
    return spread > 2 * noise and abs(measured.offset) > noise * (0.5 + 5 / math.sqrt(count))


def _unlike_rows(measured: Measurement) -> Array:
    """Rows that are zero, of another size, or no more like the source's than chance would make them."""
    sums, chance = measured.sums, 4 / math.sqrt(measured.columns)
    is_large, least, greatest = _slopes(measured)
    is_zero = np.abs(sums.ss + 2 * sums.ds + sums.dd) < 1e-4 * sums.ss
    is_unrelated = (greatest > 5) & (sums.dd > sums.ss) & (least < 0.35)
    return np.asarray(is_large & (is_zero | is_unrelated | (least > 1.45 + chance) | (greatest < 0.75 - chance)))

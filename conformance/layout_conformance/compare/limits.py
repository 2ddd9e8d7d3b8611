"""How much error is rounding. Every limit is a multiple of the format's own noise."""

import math
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from .measuring import Measurement
from .noise import RUN, Noise

_COARSE = 0.2  # the relative noise from which a wrong row is no longer far outside it
_FINE = 0.015  # and that below which ggml's quantizers ignore an importance matrix
_WIDEST_MARGIN = 0.15  # of a whole tensor's scale
_QUIET_ROW = 1.8  # times the noise: a row above it is taking up some column's error
_LEAST_ROWS = 8  # for a median


@dataclass(frozen=True)
class Limits:
    tensor: float
    row: float
    run: float


def limits_of(noise: Noise, is_calibrated: bool, is_lumpy: bool) -> Limits:
    """Rounding to the nearest code gives 1 on average and at most 1.73. A whole step is 3.46.

    A calibrated quantizer gives up weights that matter little, but a run's error mostly stays below its size.
    Lumpy values, which are few or close together, all round the same way, so their errors do not average out.
    """
    if noise.is_bound:
        return Limits(1, 1, 1)
    if noise.is_codebook:
        run = max(1.4 / noise.relative, 8)
        return Limits(2.5, 4, run) if is_lumpy else Limits(2, 3.2, run)
    if is_calibrated and (noise.relative > _FINE or noise.may_compensate):
        return Limits(
            4 if noise.may_compensate else 2.5, min(max(0.45 / noise.relative, 2.5), 5), max(0.9 / noise.relative, 8)
        )
    if is_lumpy or noise.may_clip:
        return Limits(2.1, 2.5, 3.5) if noise.step else Limits(3, 3.3, 4)
    if not noise.step:  # the error of uneven codes depends on how the values are spread
        return Limits(1.75, 2.2, 3.5)
    return Limits(1.35, 1.8, 2.6 if noise.block <= (noise.group or RUN) else 3.2)  # sub-scales are rounded too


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
    is_lumpy = measured.has_few_values or measured.spread < 0.4
    limits, runs = limits_of(noise, is_calibrated, is_lumpy), math.ceil(measured.columns / RUN)

    def for_few(limit: float, count: int) -> float:
        """The mean of few runs strays nearly as far as one run does."""
        return max(limit, limit + (min(limits.run, 2 * limit) - limit) / count)

    in_rows = sums.excess > for_few(limits.row, runs) ** 2
    run_limit, usual = limits.run, measured.excess
    if noise.is_codebook or (is_calibrated and noise.relative > _FINE and not noise.may_compensate):
        # Beside a column of huge activations most rows give up a little, and a few a whole run.
        common = float(np.sqrt(np.quantile(sums.worst, 0.9, method="lower")))
        run_limit = max(run_limit, 3.5 * common) if common < run_limit else run_limit
    in_runs = sums.worst > run_limit**2
    if noise.relative > _COARSE:
        in_rows |= _unlike_rows(measured)
    if is_calibrated and noise.may_compensate:
        # A column of huge activations puts any amount of error into its neighbours, but on top of their own values.
        others = (sums.excess * runs - sums.worst) / max(runs - 1, 1)
        in_runs &= ~(np.abs(sums.worst_slope - 1) < 0.65) & (others < _QUIET_ROW**2)
        in_rows &= _has_lost_source(measured)
        usual = float(np.sqrt(np.median(sums.excess)))
    in_whole = usual > for_few(limits.tensor, runs * len(measured.rows))
    if not noise.is_bound:
        in_whole = in_whole or _is_scaled(measured, is_lumpy) or _is_shifted(measured, is_lumpy)
    return Excesses(sums.not_finite > 0, in_rows, in_runs, in_whole)


def _has_lost_source(measured: Measurement) -> Array:
    """For each row, whether it is other than the source's row plus an error that has nothing to do with that."""
    sums, chance = measured.sums, 3.5 / math.sqrt(measured.columns)
    with np.errstate(all="ignore"):
        is_like = sums.ss + sums.ds > chance * np.sqrt(sums.ss * (sums.ss + 2 * sums.ds + sums.dd))
        return np.asarray(~is_like | (np.abs(sums.ds / sums.ss) > 0.35 + chance * np.sqrt(sums.dd / sums.ss)))


def _slopes(measured: Measurement) -> tuple[Array, Array, Array]:
    """For each row: whether it is well above the floors, and the least and the greatest scale that it may have.

    An unbiased quantizer keeps the first slope at 1, and one of least squares the second. An honest row has 1 between.
    """
    sums, noise = measured.sums, measured.noise
    shared, converted = sums.ss + sums.ds, sums.ss + 2 * sums.ds + sums.dd
    is_large = sums.ss > measured.columns * (10 * noise.floor) ** 2
    with np.errstate(all="ignore"):
        return is_large, shared / sums.ss / noise.slope, np.where(shared > 0, converted / shared, np.inf)


def _is_scaled(measured: Measurement, is_lumpy: bool) -> bool:
    is_large, least, greatest = _slopes(measured)
    if is_large.sum() < _LEAST_ROWS:
        return False
    error = float(np.median(np.sqrt(measured.sums.dd[is_large] / measured.sums.ss[is_large])))
    margin = max(error * (0.5 + 5 / math.sqrt(measured.count)), min(measured.noise.relative, 0.5) / 4)
    margin = min(margin, _WIDEST_MARGIN)
    if measured.noise.may_clip or is_lumpy:
        margin = min(2 * measured.noise.relative, 0.3)
    return bool(np.median(least[is_large]) > 1 + margin or np.median(greatest[is_large]) < 1 - margin)


def _is_shifted(measured: Measurement, is_lumpy: bool) -> bool:
    noise = math.sqrt(measured.sums.uu.sum() / measured.count)
    return abs(measured.offset) > noise * ((1.8 if is_lumpy else 0.5) + 5 / math.sqrt(measured.count))


def _unlike_rows(measured: Measurement) -> Array:
    """Rows that are zero, of another size, or no more like the source's than chance would make them."""
    sums, chance = measured.sums, 2 / math.sqrt(measured.columns)
    is_large, least, greatest = _slopes(measured)
    is_zero = np.abs(sums.ss + 2 * sums.ds + sums.dd) < 1e-4 * sums.ss
    is_unrelated = (greatest > 5) & (sums.dd > sums.ss) & (least < 0.35)
    return np.asarray(is_large & (is_zero | is_unrelated | (least > 1.45 + chance) | (greatest < 0.75 - chance)))

"""Stream two matrices, and keep a few numbers for each row."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array

from ..checkpoints.matrices import no_progress
from .noise import RUN, Noise
from .views import BAND_ELEMENTS, Held, Values, bands, spread_rows

_PIECE_ELEMENTS = 1 << 18  # stays in the CPU's cache
_SUB_SCALE_REACH = 3  # a run whose peak is further below its block's than this has the block's error


@dataclass(frozen=True, eq=False)
class Sums:
    """For each row that was read. `d` is the converted value less the source's `s`, and `u` is the format's noise."""

    ss: Array
    dd: Array
    ds: Array
    d: Array
    s: Array
    uu: Array
    excess: Array  # the mean over its runs of error² / u²
    worst: Array  # the largest of those
    worst_at: Array  # the first column of that run
    worst_slope: Array  # of that run, against the source's
    share_high: Array  # of its runs, with more error than plain rounding gives
    not_finite: Array  # values that are not, where the source's are


@dataclass(frozen=True, eq=False)
class Measurement:
    rows: Array
    columns: int
    noise: Noise
    sums: Sums
    has_few_values: bool  # in a run of the source, as where it is sparse, or was quantized before

    @property
    def count(self) -> int:
        return len(self.rows) * self.columns

    @cached_property
    def energy(self) -> float:
        return max(float(self.sums.ss.sum()), 1e-300)

    @property
    def error(self) -> float:
        """Relative to the source's size."""
        return float(np.sqrt(self.sums.dd.sum() / self.energy))

    @property
    def excess(self) -> float:
        """The error, in multiples of the format's noise."""
        return float(np.sqrt(self.sums.excess.mean()))

    @property
    def slope(self) -> float:
        return 1 + float(self.sums.ds.sum()) / self.energy

    @property
    def offset(self) -> float:
        return float(self.sums.d.sum()) / self.count

    @property
    def spread(self) -> float:
        """The source's standard deviation, over its root mean square."""
        variation = max(self.sums.ss.sum() - self.sums.s.sum() ** 2 / self.count, 0)
        return float(np.sqrt(variation / self.energy))

    @property
    def cosine(self) -> float:
        sums = self.sums
        converted = max(float((sums.ss + 2 * sums.ds + sums.dd).sum()), 1e-300)
        return float(self.slope * np.sqrt(self.energy / converted))

    @property
    def correlation(self) -> float:
        """The cosine without the means, by which any two norms are alike."""
        sums = self.sums
        source, converted = sums.s.sum(), (sums.s + sums.d).sum()
        shared = (sums.ss + sums.ds).sum() - source * converted / self.count
        spreads = (
            sums.ss.sum() - source**2 / self.count,
            (sums.ss + 2 * sums.ds + sums.dd).sum() - converted**2 / self.count,
        )
        return float(shared / np.sqrt(spreads[0] * spreads[1])) if min(spreads) > 0 else 0.0


def measure(
    source: Values,
    converted: Values,
    rows: Array,
    noise: Noise,
    group_order: Array | None = None,
    progress: Callable[[int], object] = no_progress,
    band_elements: int = BAND_ELEMENTS,
) -> Measurement:
    pieces, columns, has_few_values = list[Sums](), source.shape[1], False
    with np.errstate(all="ignore"):
        for band in bands(rows, columns, band_elements):
            wanted, found = source.take(band), converted.take(band)
            if group_order is not None:
                wanted, found = wanted.take(group_order, axis=1), found.take(group_order, axis=1)
            if not pieces and not noise.is_bound:
                has_few_values = _has_few_values(wanted)
            far_peak = _finite_peak(wanted) if noise.of_far_peak or noise.group is None else 0.0
            count = max(1, _PIECE_ELEMENTS // columns)
            for start in range(0, len(band), count):
                pieces.append(_sums(wanted[start : start + count], found[start : start + count], noise, far_peak))
            progress(len(band) * columns)
    joined = (np.concatenate([getattr(each, field.name) for each in pieces], dtype=float) for field in fields(Sums))
    return Measurement(rows, columns, noise, Sums(*joined), has_few_values)


def measure_arrays(wanted: Array, found: Array, noise: Noise) -> Measurement:
    return measure(Held(wanted), Held(found), np.arange(len(wanted)), noise)


def _has_few_values(values: Array) -> bool:
    runs = np.sort(values[spread_rows(len(values), 64), :RUN], axis=1)
    counts = 1 + np.count_nonzero(np.diff(runs[runs.any(axis=1)], axis=1), axis=1)
    return bool(2 * np.count_nonzero(counts <= 0.65 * runs.shape[1]) > len(counts))


def _finite_peak(values: Array) -> float:
    peak = float(max(values.max(), -values.min()))
    return peak if np.isfinite(peak) else float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _sums(wanted: Array, found: Array, noise: Noise, far_peak: float) -> Sums:
    """`found` is overwritten."""
    # A vector's floats are held to their own last place, not to that of their neighbours.
    run = 1 if noise.is_bound and len(wanted) == 1 else min(RUN, wanted.shape[1])
    not_finite, totals = np.zeros(len(wanted)), np.einsum("ij->i", wanted)
    if not np.isfinite(totals + np.einsum("ij->i", found)).all():
        is_kept = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        is_left_out = ~(np.isfinite(found) & np.isfinite(wanted))
        not_finite = (is_left_out & ~is_kept).sum(axis=1)
        wanted, found = np.where(is_left_out, 0, wanted), np.where(is_left_out, 0, found)
        totals = wanted.sum(axis=1, dtype=float)
    errors = np.subtract(found, wanted, out=found)
    if spare := -wanted.shape[1] % run:
        wanted, errors = np.pad(wanted, ((0, 0), (0, spare))), np.pad(errors, ((0, 0), (0, spare)))
    run_errors = _run_squares(errors, run)
    squared_noise = np.full(run_errors.shape, noise.floor**2 + (noise.of_far_peak * far_peak) ** 2, np.float32)
    if noise.of_peak:
        squared_noise += np.square(_peaks(wanted, run, noise, far_peak) * np.float32(noise.of_peak))
    if noise.of_size:
        squared_noise += _run_squares(wanted, run) * np.float32(noise.of_size**2 / run)
    excess = np.fmin(run_errors / (squared_noise * np.float32(run)), np.float32(1e30))
    worst = np.arange(len(wanted)), excess.argmax(axis=1)
    worst_wanted, worst_errors = (each.reshape(len(each), -1, run)[worst] for each in (wanted, errors))
    return Sums(
        ss=_row_products(wanted, wanted),
        dd=_row_products(errors, errors),
        ds=_row_products(errors, wanted),
        d=np.einsum("ij->i", errors),
        s=totals,
        uu=squared_noise.sum(axis=1) * run,
        excess=excess.mean(axis=1, dtype=float),
        worst=excess[worst],
        worst_at=worst[1] * run,
        worst_slope=1 + _row_products(worst_errors, worst_wanted) / _row_products(worst_wanted, worst_wanted),
        share_high=np.count_nonzero(excess > (1 if noise.is_bound else 3), axis=1) / excess.shape[1],
        not_finite=not_finite,
    )


def _row_products(first: Array, second: Array) -> Array:
    products: Array = (first[:, None] @ second[:, :, None]).reshape(-1)
    return products if np.isfinite(products).all() else np.einsum("ij,ij->i", first, second, dtype=float)


def _run_squares(values: Array, run: int) -> Array:
    runs = values.reshape(-1, run)
    return np.asarray(np.einsum("ij,ij->i", runs, runs).reshape(len(values), -1))


def _peaks(values: Array, run: int, noise: Noise, far_peak: float) -> Array:
    """For each run, the peak that its scale follows."""
    if noise.group is None:
        return np.full((1, 1), far_peak, np.float32)
    sizes = np.abs(values).reshape(-1).view(np.int32)  # as integers they keep their order, and compare faster
    peaks = np.maximum.reduceat(sizes, np.arange(0, sizes.size, run)).view(np.float32).reshape(len(values), -1)
    if noise.group > run:
        return _shared(peaks, -(-noise.group // run))
    if noise.block > run:
        return np.asarray(np.maximum(peaks, _shared(peaks, noise.block // run) / _SUB_SCALE_REACH))
    return peaks


def _shared(peaks: Array, count: int) -> Array:
    """The largest of each `count` neighbours, for each of them."""
    largest = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[1], count), axis=1)
    return np.repeat(largest, count, axis=1)[:, : peaks.shape[1]]

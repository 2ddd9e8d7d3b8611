"""Name an error that is in most rows, by fitting a few rows to each kind of mistake."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from .changes import SCALED, SHIFTED
from .likeness import nearest_rows
from .measuring import measure_arrays
from .noise import Noise
from .parts import FAULT, UNJUDGED, Finding
from .views import Held, bands, spread_rows

COLUMN_SCALED = "column-scaled"
ROWS_ARE_SCALED = "each row is scaled by its own factor, as when scales are wrong or not applied"
_BLOCKS_ARE_SCALED = "each block is scaled by its own factor: the scales are wrong, misplaced or not applied"
_SHORTEST_GROUP = 16
_LEAST_ROWS = 16  # to fit anything to a column


@dataclass(frozen=True, eq=False)
class _Fit:
    predicted: Array
    finding: Finding


def slopes(wanted: Array, found: Array, axis: int | None) -> Array:
    """By least squares. It is 1 where the source is zero."""
    energy, shared = (np.sum(wanted * each, axis=axis, keepdims=True) for each in (wanted, found))
    return np.asarray(np.divide(shared, energy, out=np.ones_like(energy), where=energy > 0))


def _span(factors: Array) -> str:
    return f"mostly by {np.quantile(factors, 0.05):.3g} to {np.quantile(factors, 0.95):.3g}"


def _groups(values: Array) -> Array | None:
    return None if values.shape[1] % _SHORTEST_GROUP else values.reshape(-1, _SHORTEST_GROUP)


def _shifted(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    offset = (found - wanted).mean()
    return _Fit(wanted + offset, Finding(FAULT, SHIFTED, "its values are shifted by a constant", f"by {offset:.4g}"))


def _scaled(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    factor = slopes(wanted, found, None).item()
    return _Fit(wanted * factor, Finding(FAULT, SCALED, "its values are scaled by a constant", f"by {factor:.3g}"))


def _row_scaled(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    factors = slopes(wanted, found, 1)
    return _Fit(wanted * factors, Finding(FAULT, SCALED, ROWS_ARE_SCALED, _span(factors)))


def _groups_shifted(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    if (errors := _groups(found - wanted)) is None:
        return None
    offsets = np.broadcast_to(errors.mean(axis=1, keepdims=True), errors.shape).reshape(wanted.shape)
    message = "each block is shifted by its own amount: its zero point, min or bias is wrong"
    return _Fit(wanted + offsets, Finding(FAULT, SHIFTED, message))


def _groups_scaled(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    if (groups := _groups(wanted)) is None:
        return None
    factors = slopes(groups, found.reshape(groups.shape), 1)
    return _Fit((groups * factors).reshape(wanted.shape), Finding(FAULT, SCALED, _BLOCKS_ARE_SCALED, _span(factors)))


def _groups_scaled_and_shifted(wanted: Array, found: Array, noise: Noise) -> _Fit | None:
    if (groups := _groups(wanted)) is None:
        return None
    means = found.reshape(groups.shape).mean(axis=1, keepdims=True)
    fit = _groups_scaled(groups - groups.mean(axis=1, keepdims=True), found.reshape(groups.shape) - means, noise)
    return fit and _Fit((fit.predicted + means).reshape(wanted.shape), fit.finding)


def _column_scaled(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    """The rows may be scaled too, for the matrix that follows."""
    if len(wanted) < _LEAST_ROWS:
        return None
    factors = slopes(wanted, found, 0)
    for _ in range(3):
        of_rows = slopes(wanted * factors, found, 1)
        factors = slopes(wanted * of_rows, found, 0)
    # A few columns that are lost, negated or replaced, among others that are right, are no such scales.
    is_lost = factors < 0.02 * np.median(factors)
    if is_lost.mean() > 0.05 or of_rows.min() <= 0 or (is_lost.any() and np.median(np.abs(factors - 1)) < 0.05):
        return None
    left = np.square(found - wanted * of_rows * factors).sum(axis=0)
    if ((left > 10 * np.median(left)) & (left > 0.5 * np.square(found).sum(axis=0))).any():
        return None
    message = "each column is scaled by its own factor, as when AWQ or SmoothQuant folds scales into its neighbours"
    return _Fit(wanted * of_rows * factors, Finding(UNJUDGED, COLUMN_SCALED, message, _span(factors)))


def _columns_reordered(wanted: Array, found: Array, _noise: Noise) -> _Fit | None:
    if len(wanted) < _LEAST_ROWS:
        return None
    columns, among = np.ascontiguousarray(found.T, np.float32), Held(np.ascontiguousarray(wanted.T, np.float32))
    few = spread_rows(len(columns), _SHORTEST_GROUP)
    nearest, second = (nearest_rows(sign * columns[few], among) for sign in (1, -1))
    # The search is long. It is worth it if some columns moved, and match better than their negatives do by chance.
    apart, by_chance = (
        np.square(columns[few] - sign * among.take(at)).sum() for sign, at in ((1, nearest), (-1, second))
    )
    if (nearest == few).all() or apart > 0.8 * by_chance:
        return None
    order = np.concatenate([nearest_rows(columns[band], among) for band in bands(np.arange(len(columns)), 1 << 10)])
    moved = np.flatnonzero(order != np.arange(len(order)))
    if not moved.size or len(set(order.tolist())) < 0.9 * len(order):
        return None
    detail = ", ".join(f"column {at} holds column {order[at]}" for at in moved[:2])
    message = "its columns are in another order, as when codes are packed in the wrong order"
    return _Fit(wanted[:, order], Finding(FAULT, "reordered", message, detail))


# The simplest first.
_FITS: tuple[Callable[[Array, Array, Noise], _Fit | None], ...] = (
    *(_shifted, _scaled, _row_scaled, _groups_shifted, _groups_scaled, _groups_scaled_and_shifted),
    *(_column_scaled, _columns_reordered),
)


def pattern_of(wanted: Array, found: Array, noise: Noise) -> Finding | None:
    """The simplest mistake that leaves hardly more error than the best one does, if that is little."""
    wanted, found = wanted.astype(float), found.astype(float)
    if not found.any():
        return Finding(FAULT, SCALED, "its values are all zero")
    errors, tried, least = np.square(found - wanted).sum(axis=1), [], np.inf
    for fit in filter(None, (each(wanted, found, noise) for each in _FITS)):
        left = measure_arrays(fit.predicted, found, noise)
        if left.cosine < 0.55:
            continue
        rest = max(left.sums.dd.sum(), 1e-9 * errors.sum())
        # The converted side may be bare codes, which have the rounding of the format that they were meant for.
        allowed = max(6 * left.sums.uu.sum(), 0.03 * min(errors.sum(), left.energy))
        if np.mean(left.sums.dd < 0.85 * errors) > 0.4:
            tried.append((rest, fit.finding))
            least = min(least, rest) if rest < allowed else least
    near_enough = least * (1.5 + min(noise.relative, 0.4))  # a fit of many numbers also explains some of the rounding
    of_columns = next((rest for rest, each in tried if each.relation == COLUMN_SCALED), np.inf)
    # A few scaled columns look much like scaled blocks, and must not be taken for that fault.
    tried = [(rest, each) for rest, each in tried if each.message != _BLOCKS_ARE_SCALED or rest < 1.05 * of_columns]
    finding = next((each for rest, each in tried if rest < near_enough < np.inf), None)
    return _by_steps(finding, wanted, found, noise) if finding and finding.relation == SHIFTED else finding


def _by_steps(finding: Finding, wanted: Array, found: Array, noise: Noise) -> Finding:
    """A shift that is one step of the codes, in whichever direction each block's scale points."""
    if noise.step and (errors := _groups(found - wanted)) is not None:
        step = noise.step * np.sqrt(measure_arrays(wanted, found, noise).sums.uu.sum() / wanted.size)
        sizes = np.abs(errors.mean(axis=1))
        if 0.6 < np.sqrt(np.square(sizes).mean()) / step < 1.4 and np.quantile(sizes, 0.1) > 0.25 * step:
            return Finding(FAULT, "shifted-by-step", "its values are off by one step of the codes, as by a zero point")
    return finding

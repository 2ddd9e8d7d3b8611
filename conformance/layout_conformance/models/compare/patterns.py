"""Name an error that is in most rows, by fitting a few rows to each kind of mistake.

The part has already failed. The numbers here only choose its name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures.arrays import Array

from .findings import Finding, Relation, fault
from .likeness import Index, sketched, unit
from .noise import RUN, Noise
from .views import spread_rows

_ROWS_ARE_SCALED = "each row is scaled by its own factor, as when scales are wrong or not applied"
_BLOCKS_ARE_SCALED = "each block is scaled by its own factor: the scales are wrong, misplaced or not applied"
_SHORTEST_GROUP = 16
_LIKE_COLUMN = 0.55  # the cosine of two that are one, even in ternary codes
_LEAST_ROWS = 16  # to fit anything to a column


@dataclass(frozen=True, eq=False)
class _Prediction:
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


def _shifted(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    offset = (found - wanted).mean()
    finding = fault(Relation.SHIFTED, "its values are shifted by a constant", f"by {offset:.4g}")
    return _Prediction(wanted + offset, replace(finding, amount=float(offset)))


def _scaled(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    factor = slopes(wanted, found, None).item()
    finding = fault(Relation.SCALED, "its values are scaled by a constant", f"by {factor:.3g}")
    return _Prediction(wanted * factor, replace(finding, amount=factor))


def _row_scaled(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    factors = slopes(wanted, found, 1)
    return _Prediction(wanted * factors, fault(Relation.SCALED, _ROWS_ARE_SCALED, _span(factors)))


def _groups_shifted(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    if (errors := _groups(found - wanted)) is None:
        return None
    offsets = np.broadcast_to(errors.mean(axis=1, keepdims=True), errors.shape).reshape(wanted.shape)
    message = "each block is shifted by its own amount: its zero point, min or bias is wrong"
    return _Prediction(wanted + offsets, fault(Relation.SHIFTED, message))


def _groups_scaled(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    if (groups := _groups(wanted)) is None:
        return None
    factors = slopes(groups, found.reshape(groups.shape), 1)
    return _Prediction(
        (groups * factors).reshape(wanted.shape), fault(Relation.SCALED, _BLOCKS_ARE_SCALED, _span(factors))
    )


def _groups_scaled_and_shifted(wanted: Array, found: Array, noise: Noise) -> _Prediction | None:
    if (groups := _groups(wanted)) is None:
        return None
    means = found.reshape(groups.shape).mean(axis=1, keepdims=True)
    fit = _groups_scaled(groups - groups.mean(axis=1, keepdims=True), found.reshape(groups.shape) - means, noise)
    return fit and _Prediction((fit.predicted + means).reshape(wanted.shape), fit.finding)


def _column_scaled(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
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
    message = "each column is scaled by its own factor, which no neighbour cancels"
    return _Prediction(wanted * of_rows * factors, fault(Relation.COLUMN_SCALED, message, _span(factors)))


def _columns_reordered(wanted: Array, found: Array, _noise: Noise) -> _Prediction | None:
    if len(wanted) < _LEAST_ROWS:
        return None
    sought, among = (unit(sketched(values.T)) for values in (found, wanted))
    index = Index(among)
    order = np.arange(len(sought))
    in_place = np.einsum("ij,ij->i", sought, among, dtype=np.float32)
    # The search is long, so it is only for the columns that are unlike their own, once a few have been found elsewhere.
    strays = np.flatnonzero(in_place < _LIKE_COLUMN)
    few = strays[spread_rows(len(strays), _LEAST_ROWS)]
    if not len(few) or np.median(index.nearest(sought[few], 1.0, most_misses=len(few))[1]) < _LIKE_COLUMN:
        return None
    order[strays] = index.nearest(sought[strays], 1.0, most_misses=len(strays))[0]
    moved = np.flatnonzero(order != np.arange(len(order)))
    if not moved.size or len(set(order.tolist())) < 0.9 * len(order):
        return None
    detail = ", ".join(f"column {at} holds column {order[at]}" for at in moved[:2])
    message = "its columns are in another order, as when codes are packed in the wrong order"
    return _Prediction(
        wanted[:, order], replace(fault(Relation.REORDERED, message, detail), columns=tuple(moved.tolist()))
    )


# The simplest first.
_FITS: tuple[Callable[[Array, Array, Noise], _Prediction | None], ...] = (
    *(_shifted, _scaled, _row_scaled, _groups_shifted, _groups_scaled, _groups_scaled_and_shifted),
    *(_column_scaled, _columns_reordered),
)


def pattern_of(wanted: Array, found: Array, noise: Noise) -> Finding | None:
    """The simplest mistake that leaves hardly more error than the best one does, if that is little."""
    wanted = wanted.astype(float)
    found = found.astype(float)
    errors = np.square(found - wanted).sum(axis=1)
    tried = []
    least = np.inf
    for fit in filter(None, (each(wanted, found, noise) for each in _FITS)):
        left = np.square(found - fit.predicted).sum(axis=1)
        energy = np.square(fit.predicted).sum()
        if not (fit.predicted * found).sum() > 0.55 * np.sqrt(energy * np.square(found).sum()):
            continue
        rest = max(left.sum(), 1e-9 * errors.sum())
        # The converted side may be bare codes, which have the rounding of the format that they were meant for.
        allowed = max(6 * _noise_energy(fit.predicted, noise), 0.03 * min(errors.sum(), energy))
        if np.mean(left < 0.85 * errors) > 0.4:
            tried.append((rest, fit.finding))
            least = min(least, rest) if rest < allowed else least
    near_enough = least * (1.5 + min(noise.relative, 0.4))  # a fit of many numbers also explains some of the rounding
    of_columns = next((rest for rest, each in tried if each.relation == Relation.COLUMN_SCALED), np.inf)
    # A few scaled columns look much like scaled blocks, and must not be taken for that fault.
    tried = [(rest, each) for rest, each in tried if each.message != _BLOCKS_ARE_SCALED or rest < 1.05 * of_columns]
    finding = next((each for rest, each in tried if rest < near_enough < np.inf), None)
    return _by_steps(finding, wanted, found, noise) if finding and finding.relation == Relation.SHIFTED else finding


def _noise_energy(values: Array, noise: Noise) -> float:
    run = math.gcd(values.shape[1], RUN)
    return float(noise.energies(np.ascontiguousarray(values, np.float32), run).sum(dtype=float))


def _by_steps(finding: Finding, wanted: Array, found: Array, noise: Noise) -> Finding:
    """A shift that is one step of the codes, in whichever direction each block's scale points."""
    if noise.step and (errors := _groups(found - wanted)) is not None:
        step = noise.step * np.sqrt(_noise_energy(wanted, noise) / wanted.size)
        sizes = np.abs(errors.mean(axis=1))
        if 0.6 < np.sqrt(np.square(sizes).mean()) / step < 1.4 and np.quantile(sizes, 0.1) > 0.25 * step:
            return fault(Relation.SHIFTED_BY_STEP, "its values are off by one step of the codes, as by a zero point")
    return finding

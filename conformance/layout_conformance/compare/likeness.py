"""Find a tensor, or a row, by its values."""

from collections.abc import Sequence

import numpy as np

from contract_fixtures.arrays import Array

from .views import Values, bands, spread_rows

_PRINT_ROWS, _PRINT_LENGTH = 8, 512


def fingerprint(values: Values) -> Array:
    """A few values from each of a few rows, the same ones for every matrix of its shape."""
    rows = values.take(spread_rows(values.shape[0], _PRINT_ROWS))
    columns = spread_rows(values.shape[1], _PRINT_LENGTH // len(rows))
    return np.asarray(np.nan_to_num(rows[:, columns], posinf=0, neginf=0).clip(-1e15, 1e15).reshape(-1))


def distances(wanted: Array, others: Sequence[Array] | Array) -> Array:
    """From one fingerprint to each of others. It is 0 between equal ones, and near 1 between unrelated ones."""
    with np.errstate(all="ignore"):
        apart = np.square(np.asarray(others) - wanted).sum(axis=1, dtype=float)
        sizes = np.square(others).sum(axis=1, dtype=float) + np.square(wanted).sum(dtype=float)
        return np.asarray(np.nan_to_num(apart / np.maximum(sizes, 1e-300), nan=np.inf))


def nearest_rows(found: Array, among: Values) -> Array:
    """For each of some rows, the number of the row of a matrix that is nearest to it."""
    best, nearest = np.full(len(found), np.inf), np.zeros(len(found), int)
    for band in bands(np.arange(among.shape[0]), max(among.shape[1], len(found))):
        rows = among.take(band)
        apart = np.nan_to_num(np.einsum("ij,ij->i", rows, rows) - 2 * found @ rows.T, nan=np.inf)
        is_nearer = apart.min(axis=1) < best
        nearest[is_nearer], best[is_nearer] = band[apart.argmin(axis=1)][is_nearer], apart.min(axis=1)[is_nearer]
    return nearest

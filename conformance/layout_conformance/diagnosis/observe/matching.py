"""Look for a row of wrong values among the right ones."""

import numpy as np

from contract_fixtures.arrays import Array

TELLING = 4  # values that are not zero, without which a match may be chance
MOST_MATCHED = 64  # wrong rows that are looked for, since more only cost time


def source_of(
    values: Array, candidates: Array, allowed: Array | float, near: int = 0, telling: int = TELLING
) -> int | None:
    """The flat index of the candidate, along the last axis, that has these values. Of several, the best and nearest."""
    allowed = np.broadcast_to(allowed, candidates.shape)
    # The first two values rule out nearly all.
    places = np.nonzero((np.abs(candidates[..., :2] - values[:2]) <= allowed[..., :2]).all(axis=-1))
    errors = np.abs(candidates[places] - values)
    bounds = allowed[places]
    fits = (errors <= bounds).all(axis=1) & (np.count_nonzero(np.abs(values) > 2 * bounds, axis=1) >= telling)
    if not fits.any():
        return None
    indices = np.ravel_multi_index(places, candidates.shape[:-1])[fits]
    return int(indices[np.lexsort((np.abs(indices - near), errors[fits].sum(axis=1)))[0]])

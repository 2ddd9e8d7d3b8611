"""Scales that a quantizer moved between neighbours. Whether they cancel depends on the model's graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .changes import changed
from .names import layer_of
from .pairing import Pair
from .parts import FAULT, UNJUDGED, Finding, Outcome
from .patterns import COLUMN_SCALED, ROWS_ARE_SCALED, slopes
from .views import spread_rows

_ROWS = 64
_OF_VECTORS = ("differs", "scaled", "shifted", "wrong-rows")
_FOLDED = "it is rescaled, in a layer whose matrices have scaled columns, so it may hold their inverse"


def with_folded_scales(pairs: Sequence[Pair], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """A norm, a bias or a matrix's rows may carry the inverse of the next matrix's column scales."""
    layers = {layer_of(each.name) for each in outcomes if each.finding.relation == COLUMN_SCALED}
    suspects = [at for at, each in enumerate(outcomes) if _may_be_folded(each)]
    for at in suspects:
        layer = layer_of(pairs[at].name)
        neighbours = (pair for pair in pairs if layer_of(pair.name) == layer)
        if layer not in layers and pairs[at].converted.is_vector and any(_undoes(pairs[at], n) for n in neighbours):
            layers.add(layer)
    result = list(outcomes)
    for at in suspects:
        if layer_of(pairs[at].name) in layers:
            result[at] = replace(outcomes[at], finding=Finding(UNJUDGED, "folded", _FOLDED))
    return result


def _may_be_folded(outcome: Outcome) -> bool:
    finding = outcome.finding
    is_rescaled = finding.relation in _OF_VECTORS if outcome.part.is_vector else finding.message == ROWS_ARE_SCALED
    return finding.status == FAULT and is_rescaled


def _undoes(vector: Pair, matrix: Pair) -> bool:
    """Scales near 1 hide in a matrix's rounding, but still follow the inverse of the vector's."""
    if matrix.converted.is_vector or matrix.converted.shape[1] != vector.converted.shape[1] or not matrix.source.values:
        return False
    factors = []
    for pair in (vector, matrix):
        wanted, rows = changed(pair.source, pair.expected), spread_rows(pair.converted.shape[0], _ROWS)
        if wanted is None or wanted.shape != pair.converted.shape:
            return False
        factors.append(slopes(wanted.matrix.take(rows), pair.converted.matrix.take(rows), 0)[0])
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(1 / factors[0], factors[1])[0, 1] > max(0.4, 5 / np.sqrt(len(factors[0]))))

"""Find a tensor, a row or a column by its values, in time that grows as their number does."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from contract_fixtures.arrays import Array

from .limits import LIKE_SKETCHES
from .parts import TensorPart
from .views import Dims, bands, spread_rows

SKETCH = 128  # the numbers that stand for a tensor or a line
_PRINT_ROWS = 4
_TABLES = 24  # of hashes. At four bits each finds half of the pairs, and at two bits a tenth.
_SEARCHED = 64  # sketches that are compared with all others at once
_COMPARED = 1 << 20  # products that are held at once


def unit(sketches: Array) -> Array:
    """Returns the sketches with a length of one, or of zero, in half precision."""
    lengths = np.sqrt(np.einsum("ij,ij->i", sketches, sketches, dtype=float))
    return np.asarray(sketches / np.maximum(lengths, 1e-300)[:, None], np.float16)


def sketched(lines: Array, start: int = 0) -> Array:
    """Returns for each line its values added into bins, each with a sign. `start` is the position of the first."""
    positions = np.arange(start, start + lines.shape[1], dtype=np.uint64)
    signs = 1 - 2 * ((positions * positions * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(63)).astype(np.float32)
    padded = np.pad(lines * signs, ((0, 0), (start % SKETCH, -(start + lines.shape[1]) % SKETCH)))
    return np.asarray(padded.reshape(len(lines), -1, SKETCH).sum(axis=1))


def fingerprint(part: TensorPart) -> Array:
    """Returns a sketch of a few rows, the same for every part of its shape. Without their means norms differ."""
    values = part.floats(spread_rows(part.shape[0], _PRINT_ROWS)).reshape(1, -1)
    return sketched(values - values.mean() if np.ptp(values) else values).reshape(-1)


class Index:
    """Sketches, among which others are sought."""

    def __init__(self, sketches: Array) -> None:
        self._sketches = sketches
        self._bits = min(int(math.log2(len(sketches))) + 2, 24)
        self._tables: list[tuple[Array, Array, Array]] = []

    def _keys(self, sketches: Array, bins: Array) -> Array:
        return np.asarray((sketches[:, bins] > 0) @ (1 << np.arange(self._bits, dtype=np.int32)))

    def _hashed(self) -> list[tuple[Array, Array, Array]]:
        random = np.random.default_rng(0)
        while len(self._tables) < _TABLES:
            bins = random.permutation(SKETCH)[: self._bits]
            keys = self._keys(self._sketches, bins)
            order = keys.argsort().astype(np.int32)
            self._tables.append((bins, keys[order], order))
        return self._tables

    def nearest(self, sought: Array, enough: Array | float, most_misses: float) -> tuple[Array, Array]:
        """Returns for each sketch the number of one that is like it, and their cosine.

        Hashes find most. The rest are compared with every sketch, until so many have turned out to have no like.
        """
        numbers = np.zeros(len(sought), int)
        cosines = np.full(len(sought), -np.inf, np.float32)
        if len(sought) > _SEARCHED and len(sought) * len(self._sketches) > 16 * _COMPARED:
            for band in bands(range(len(sought)), SKETCH):
                self._look_up(sought, band, numbers, cosines)
        needed = np.broadcast_to(enough, len(sought))
        misses = 0
        for band in bands(np.flatnonzero(cosines < needed), 1, _SEARCHED):
            self._search(sought, band, numbers, cosines)
            misses += int(np.count_nonzero(cosines[band] < needed[band]))
            if misses > most_misses:
                break
        return numbers, cosines

    def _look_up(self, sought: Array, band: Array, numbers: Array, cosines: Array) -> None:
        own = sought[band].astype(np.float32)
        for bins, keys, order in self._hashed():
            found = order[np.minimum(keys.searchsorted(self._keys(own, bins)), len(keys) - 1)]
            new = np.flatnonzero((found != numbers[band]) | np.isinf(cosines[band]))
            likeness = np.einsum("ij,ij->i", own[new], self._sketches[found[new]].astype(np.float32))
            is_better = likeness > cosines[band[new]]
            numbers[band[new[is_better]]] = found[new[is_better]]
            cosines[band[new[is_better]]] = likeness[is_better]

    def _search(self, sought: Array, band: Array, numbers: Array, cosines: Array) -> None:
        own = sought[band].astype(np.float32)
        for others in bands(range(len(self._sketches)), SKETCH, _COMPARED):
            products = own @ self._sketches[others[0] : others[-1] + 1].astype(np.float32).T
            is_better = products.max(axis=1) > cosines[band]
            numbers[band[is_better]] = others[products.argmax(axis=1)][is_better]
            cosines[band[is_better]] = products.max(axis=1)[is_better]


def by_dims(parts: Sequence[TensorPart]) -> dict[Dims, list[int]]:
    numbers = defaultdict(list)
    for at, part in enumerate(parts):
        numbers[part.dims].append(at)
    return numbers


def fingerprints(parts: Sequence[TensorPart], numbers: Sequence[int]) -> Array:
    return unit(np.array([fingerprint(parts[at]) for at in numbers]))


def pair_by_value(sources: Sequence[TensorPart], converted: Sequence[TensorPart]) -> dict[int, int]:
    """Returns, by the number of a converted part, that of the source's which is most like it. None is used twice."""
    pairs: dict[int, int] = {}
    known = by_dims(sources)
    for dims, sought in by_dims(converted).items():
        if dims not in known:
            continue
        index = Index(fingerprints(sources, known[dims]))
        numbers, cosines = index.nearest(fingerprints(converted, sought), LIKE_SKETCHES, most_misses=4 * _SEARCHED)
        nearest = {numbers[at]: at for at in cosines.argsort() if cosines[at] >= LIKE_SKETCHES}
        pairs |= {sought[at]: known[dims][number] for number, at in nearest.items()}
    return pairs

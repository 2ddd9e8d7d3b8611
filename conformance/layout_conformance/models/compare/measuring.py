"""Stream a converted part beside the values that it is meant to hold, and say which tests it fails."""

import math

import numpy as np

from contract_fixtures.arrays import Array

from . import limits
from .codes import Codes
from .noise import noise_of
from .parts import TensorPart
from .reading import KEPT_ROWS, Reading, Standard, Test, few_columns
from .rounding import far_floats, is_rounded_to
from .stored import BAND_ELEMENTS, CACHED_ELEMENTS
from .views import bands, spread_rows

SAMPLE_ROWS = 8


def rows_to_read(part: TensorPart, is_sample: bool) -> Array | range:
    return spread_rows(part.shape[0], SAMPLE_ROWS) if is_sample else range(part.shape[0])


def measure(wanted: TensorPart, converted: TensorPart, standard: Standard) -> Reading:
    """Returns what reading both shows. They have one shape."""
    rows = rows_to_read(converted, standard.is_sample)
    judge = Codes(wanted, converted, standard) if converted.is_quantized else _NumberJudge(converted, standard)
    # Where a row's values do not lie together in its file, each band costs a pass.
    is_scattered = any(not part.values.has_whole_rows or part.module for part in (wanted, converted))
    with np.errstate(all="ignore"):
        for band in bands(rows, converted.shape[1], BAND_ELEMENTS if is_scattered else CACHED_ELEMENTS):
            judge.read(band, wanted.take(band))
        judge.reading.rows_read = len(rows)
        judge.conclude()
    return judge.reading


def _energy(values: Array) -> float:
    energy = float(np.einsum("ij,ij->i", values, values).sum(dtype=float))
    return energy if math.isfinite(energy) else float(np.einsum("ij,ij->", values, values, dtype=float))


class _NumberJudge:
    """Judges plain numbers: integers are equal, and a float is a neighbour of the value meant."""

    def __init__(self, converted: TensorPart, standard: Standard) -> None:
        self.reading = Reading()
        self._converted = converted
        self._doubt = standard.doubt
        self._floor = standard.floor
        # The types that it may have passed through, as long as all its values fit them.
        self._narrower = [name for name in ("F16", "BF16") if name != converted.type]
        self._by_column = np.zeros(converted.shape[1], np.int64)

    def read(self, rows: Array, wanted: Array) -> None:
        found = self._converted.take(rows)
        flags = {}
        is_equal = np.array_equal(wanted, found)
        self.reading.drop_not_finite(rows, wanted, found)
        if not is_equal:
            is_float = wanted.dtype.kind == found.dtype.kind == "f"
            flags[Test.NEAREST] = self._far(wanted, found) if is_float else wanted != found
            self._by_column += flags[Test.NEAREST].sum(axis=0)
            self.reading.error_energy += _energy(found - wanted if is_float else found.astype(float) - wanted)
        self.reading.source_energy += _energy(wanted if wanted.dtype.kind == "f" else wanted.astype(float))
        self.reading.add(rows, flags, 1)

    def _far(self, wanted: Array, found: Array) -> Array:
        is_far = far_floats(wanted, found, self._converted.type, self._doubt, self._floor)
        if self._narrower and (is_far.any() or self.reading.rounded_to):
            self._narrower = [name for name in self._narrower if is_rounded_to(name, wanted, found, self._doubt)]
            self.reading.rounded_to = next(iter(self._narrower), None)
        return is_far & (self.reading.rounded_to is None)

    def conclude(self) -> None:
        reading = self.reading
        reading.noise_energy = reading.source_energy * noise_of(self._converted).relative ** 2
        reading.wrong_columns = few_columns(self._by_column, reading.rows_read)
        if self._converted.is_vector:
            reading.wrong_columns = tuple(np.flatnonzero(self._by_column)[:KEPT_ROWS].tolist())
        if not reading.failed and reading.error > max(limits.UNDERFLOW, noise_of(self._converted).relative):
            reading.failed.add(Test.UNDERFLOW)

"""Which rows of a pair are read, and how many at once."""

from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat

from ..checkpoints.matrices import Progress, no_progress
from .measuring import Measurement, measure
from .noise import Noise, noise_of
from .parts import Part
from .views import BAND_ELEMENTS, Transposed, spread_rows

SAMPLE_ROWS = 8
_SMALL_BAND, _LARGE_BAND = BAND_ELEMENTS // 4, 2 * BAND_ELEMENTS


def noise_for(part: Part) -> Noise:
    return noise_of(part.format, part.shape[1])


@dataclass(frozen=True)
class Reader:
    is_sample: bool = False

    def rows(self, part: Part) -> Array:
        return spread_rows(part.shape[0], SAMPLE_ROWS) if self.is_sample else np.arange(part.shape[0])

    def measure(
        self,
        wanted: Part,
        converted: Part,
        rows: Array | None = None,
        noise: Noise | None = None,
        progress: Progress = no_progress,
    ) -> Measurement:
        # Small bands stay in the CPU's cache. But where rows do not lie together, each band costs a pass.
        is_scattered = isinstance(wanted.values, Transposed) or any(
            isinstance(part.format, TensorFormat) for part in (wanted, converted)
        )
        return measure(
            wanted.matrix,
            converted.matrix,
            self.rows(converted) if rows is None else rows,
            noise or noise_for(converted),
            converted.group_order,
            progress,
            _LARGE_BAND if is_scattered else _SMALL_BAND,
        )

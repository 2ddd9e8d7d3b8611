"""Fill in the fields that a block derives from its scale and codes, and find those that are wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Bytes
from ..floats import FLOAT_TYPES, FloatType, float_steps
from .parts import Sums

if TYPE_CHECKING:  # which imports this module
    from .format import BlockFormat


def filled(format: BlockFormat, blocks: Bytes) -> Bytes:
    if not format.sums or format.codes is None:
        return blocks
    result = blocks.copy()
    with np.errstate(all="ignore"):  # a sum that is too large for its float is infinite
        for sums in format.sums:
            exact = sums.exact(format.scale.read(blocks), format.codes.read(blocks))
            sums.field.of(result)[...] = exact.astype(sums.dtype).view(np.uint8)
    return result


def wrong(format: BlockFormat, sums: Sums, blocks: Bytes) -> Array:
    """Returns `[blocks, runs]`: where a stored sum is further from the exact one than rounding explains."""
    assert format.codes is not None
    scales = format.scale.read(blocks)
    values = format.codes.read(blocks)
    stored = sums.read(blocks)
    with np.errstate(all="ignore"):
        exact = sums.exact(scales, values)
        if sums.type not in FLOAT_TYPES:  # ggml leaves those of a block of zeros unwritten
            return np.asarray((stored != exact) & (scales != 0))
        allowed = _steps(FLOAT_TYPES[sums.type], exact)
        if sums.times_scale:  # ggml multiplies by the scale before it rounds that
            allowed += np.abs(sums.exact(_steps(format.scale.type, scales), values))
        largest = float(np.finfo(sums.dtype.name).max)
        errors = np.abs(stored.clip(-largest, largest) - exact.clip(-largest, largest))
        return np.asarray(~(errors <= allowed))


def _steps(kind: FloatType, values: Array) -> Array:
    """Zero has the step of the subnormals."""
    return float_steps(kind, np.where(values == 0, 2.0**-kind.bias, values))

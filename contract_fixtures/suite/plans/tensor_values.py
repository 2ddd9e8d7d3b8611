"""Inputs for a quantizer to a format of several tensors."""

import numpy as np

from ...arrays import Array, Shape
from ...formats.tensors.format import TensorFormat
from ...formats.tensors.operands import BIAS
from ...stream import Stream
from ..steps import grouping
from .block_values import FAINT_PEAK, PEAK_MANTISSAS

LONE_PEAKS = {"first-peak": 1, "last-peak": -1}  # by kind: the direction in which the peak is met first
_BELOW_A_LONE_PEAK = 1 / 4


def tensor_values(format: TensorFormat, kind: str, shape: Shape) -> Array:
    """Float32 `[out, in]`, in which each group has a size of its own."""
    stream, groups = Stream(f"{format.name}/{kind}/{shape[0]}x{shape[1]}"), grouping(format, shape).groups
    index = np.arange(groups.max() + 1)
    sizes = np.ldexp(
        stream.choice(PEAK_MANTISSAS, len(index)), (stream / "binades").below(4, len(index)).astype(int) - 2
    )
    units = ((stream / "values").below(8191, groups.size).reshape(shape) - 4095.0) / 4095
    signs = np.where(index % 2, -1.0, 1.0)
    if kind == "natural":
        units = stream.bell(groups.size).reshape(shape) / 4
    elif kind == "constant":
        units = signs[groups]
    elif kind == "one-sided":  # from zero on, which is as far as a zero point reaches
        start = 0.25 if BIAS in format.operands else 0.0
        units = signs[groups] * (start + (1 - start) * np.abs(units))
    elif kind == "zeros":
        sizes[min(1, index[-1]) :: 4] = 0
    elif kind == "blank":
        sizes[:] = 0
    elif kind == "faint":
        sizes *= FAINT_PEAK / sizes.max()
    elif kind == "peaks":
        units.flat[np.unique(groups, return_index=True)[1]] = signs
    elif kind in LONE_PEAKS:
        direction = LONE_PEAKS[kind]
        in_order = np.arange(groups.size)[::direction]
        places = in_order[np.unique(groups.flat[in_order], return_index=True)[1]]
        units *= _BELOW_A_LONE_PEAK
        units.flat[places] = direction * signs
        sizes[groups.flat[in_order[0]]] = 2 * sizes.max()  # for a scale over all the groups
    return np.asarray(units * sizes[groups], np.float32)

"""Inputs for a quantizer to a format of several tensors."""

import numpy as np

from ..arrays import Array, Shape, round_up
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import BIAS
from ..stream import Stream
from .plan import PAST_UINT16, edge_shapes
from .quantizer_inputs import FAINT_PEAK, PEAK_MANTISSAS, QuantizerProbe, large_quantizer_probes
from .scope import Scope
from .steps import grouping


def tensor_quantizer_plan(format: TensorFormat, scope: Scope) -> list[QuantizerProbe]:
    unit, limits = format.unit, scope.limits
    usual = limits.telling_shape(format)
    larger = limits.shape(format, (max(24, usual[0]), round_up(2048, unit)))
    shapes = [usual, (1, unit), (33, 5 * unit)]
    if scope.level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (515, 2 * unit), (2, round_up(PAST_UINT16, unit))]
    if scope.level == "thorough":
        shapes.append((PAST_UINT16, unit))
    wanted = [("steps", limits.shape(format, shape)) for shape in shapes]
    wanted += [("edge", shape) for shape in edge_shapes(format, scope)]
    wanted += [("one-sided", usual), ("peaks", larger), ("constant", larger), ("natural", larger)]
    wanted += [("zeros", usual), ("blank", usual)]
    probes = [QuantizerProbe(kind, shape, since=2) for kind, shape in wanted]
    return scope.select([*probes, QuantizerProbe("faint", larger, since=3), *large_quantizer_probes(format, scope)])


def tensor_quantizer_input(format: TensorFormat, kind: str, shape: Shape) -> Array:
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
    return np.asarray(units * sizes[groups], np.float32)

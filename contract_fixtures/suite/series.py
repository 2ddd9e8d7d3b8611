"""Series of weights that are nearly alike, for catching a subject that answers from a stale cache."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Shape
from ..fixtures import fixture
from ..formats.blocks.format import BlockFormat
from ..formats.layout import ROW_MAJOR
from ..formats.protocol import Format
from ..spec.contract import Contract
from ..stream import Stream
from ..weight import PackedWeight
from .activations import spots
from .probes import Inputs
from .scope import Scope, case_name


@dataclass(frozen=True)
class Series:
    weights: int
    shape: Shape
    batch: int | None
    since: int = 1

    @property
    def name(self) -> str:
        return case_name("stale", self.shape, self.batch)

    @property
    def purpose(self) -> str:
        return f"{self.weights} weights stay apart: in turn at released addresses, and then held all at once"


def series_plan(format: Format, scope: Scope, *, multiplies: bool) -> list[Series]:
    """More weights than a cache of 64 holds; and a few on each path that might have a cache of its own.

    No other case has these shapes, so a cache keyed by shape or length begins empty.
    """
    limits, few, many = scope.limits, (192, 4 * format.unit), (10, 3 * format.unit)
    wanted = [(72, many, 1), (72, many, 33), (3, few, 1), (3, few, 8), (3, few, 33)]
    return scope.select(
        Series(weights, limits.shape(format, shape), limits.batch(batch) if multiplies else None)
        for weights, shape, batch in wanted
    )


def series_inputs(series: Series, format: BlockFormat, contract: Contract) -> Inputs:
    """The weights stacked into one. They differ in one inner block alone, which defeats a key made of some bytes."""
    (out, in_), count = series.shape, series.weights
    shared = fixture(format.name, series.shape, contract=contract).canonical.data
    grids = np.tile(shared, count).reshape(count, out, -1)
    size = format.size((1, format.unit))
    own = fixture(format.name, (count, format.unit), contract=contract).canonical.data
    grids[:, out // 2, size : 2 * size] = own.reshape(count, size)
    stacked = PackedWeight(format.name, ROW_MAJOR, (count * out, in_), grids, contract=contract)
    if series.batch is None:
        return Inputs(stacked, "wide")
    x = np.zeros((series.batch, in_), np.float32)
    x[:, format.unit : 2 * format.unit] = spots(series.batch, format.unit, Stream(f"{format.name}/stale"))
    return Inputs(stacked, "dense", x, (series.batch,))

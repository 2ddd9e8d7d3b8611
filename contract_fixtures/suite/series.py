"""Series of weights that are nearly alike, for catching a subject that answers from a stale cache."""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Arrays, Shape, round_up
from ..fixtures import fixture
from ..formats.blocks.format import BlockFormat
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import CODE
from ..spec.contract import AnyFormat, Contract
from ..stream import Stream
from ..weight import PackedWeight
from .accuracy import Accuracy
from .activations import spots
from .calls import Call, matrix_call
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
    def work(self) -> int:
        return math.prod(self.shape) * (self.batch or 1)

    @property
    def purpose(self) -> str:
        return f"{self.weights} weights stay apart: in turn at released addresses, and then held all at once"


def series_plan(format: Format, scope: Scope, *, multiplies: bool) -> list[Series]:
    """More weights than a cache of 64 holds; and a few on each path that might have a cache of its own.

    No other case has these shapes, so a cache keyed by shape or length begins empty.
    """
    tile = format.separable_rows(3 * format.unit)  # weights of whole tiles can be stacked, which is cheaper
    limits, few, many = scope.limits, (192, 4 * format.unit), (round_up(10, tile if tile <= 32 else 1), 3 * format.unit)
    wanted = [(72, many, 1), (72, many, 33), (3, few, 1), (3, few, 8), (3, few, 33)]
    return scope.select(
        Series(weights, limits.shape(format, shape), limits.batch(batch) if multiplies else None)
        for weights, shape, batch in wanted
    )


@dataclass(frozen=True, eq=False)
class SeriesCalls:
    """The weights differ in one inner block alone, which defeats a key made of some bytes."""

    each: list[Call]
    stacked: Call | None = None  # the weights as one, whose references are cheaper

    def given(self) -> list[Array]:
        return [array for call in ([self.stacked] if self.stacked else self.each) for array in call.given()]

    def references(self, accuracy: Accuracy) -> tuple[list[Array], list[Array]]:
        """What is expected for each weight, and the bounds."""
        if self.stacked is None:
            return [each.expected for each in self.each], [each.bounds(accuracy) for each in self.each]
        count, axis = len(self.each), 0 if self.stacked.x is None else 1
        return np.split(self.stacked.expected, count, axis), np.split(self.stacked.bounds(accuracy), count, axis)


def series_calls(series: Series, format: AnyFormat, contract: Contract) -> SeriesCalls:
    x = None
    if series.batch:
        x = np.zeros((series.batch, series.shape[1]), np.float32)
        x[:, format.unit : 2 * format.unit] = spots(series.batch, format.unit, Stream(f"{format.name}/stale"))

    def call(data: Array | Arrays, count: int = 1) -> Call:
        shape = (count * series.shape[0], series.shape[1])
        weight = PackedWeight(format.name, format.canonical_layout, shape, data, contract=contract)
        return matrix_call(weight, "wide") if x is None else matrix_call(weight, "dense", x, (len(x),))

    if isinstance(format, BlockFormat):
        grids = _block_series(series, format, contract)
        return SeriesCalls([call(grid) for grid in grids], call(grids, series.weights))
    each, stacked = _tensor_series(series, format, contract)
    return SeriesCalls([call(arrays) for arrays in each], call(stacked, series.weights) if stacked else None)


def _block_series(series: Series, format: BlockFormat, contract: Contract) -> Array:
    out, count = series.shape[0], series.weights
    shared = fixture(format.name, series.shape, contract=contract).canonical.data
    grids = np.tile(shared, count).reshape(count, out, -1)
    size = format.size((1, format.unit))
    own = fixture(format.name, (count, format.unit), contract=contract).canonical.data
    grids[:, out // 2, size : 2 * size] = own.reshape(count, size)
    return grids


def _tensor_series(series: Series, format: TensorFormat, contract: Contract) -> tuple[list[Arrays], Arrays | None]:
    """Only the codes differ."""
    (out, in_), count, unit = series.shape, series.weights, format.unit
    shared = fixture(format.name, series.shape, contract=contract).canonical.arrays
    codes = np.tile(format.unpack(shared, series.shape)[CODE].reshape(out, in_), (count, 1, 1))
    own = Stream(f"{format.name}/stale/codes").choice(format.operands[CODE].allowed, count * unit)
    codes[:, out // 2, unit : 2 * unit] = own.reshape(count, unit)

    def with_codes(arrays: Arrays, shape: Shape, codes: Array) -> Arrays:
        placement = format.storage(shape).placements[CODE]
        return {**arrays, placement.tensor.name: placement.write(codes.reshape(placement.grid))}

    each = [with_codes(shared, series.shape, one) for one in codes]
    if out % format.separable_rows(in_):
        return each, None
    repeated = format.repeat_rows(shared, series.shape, count * out)
    return each, with_codes(repeated, (count * out, in_), codes)

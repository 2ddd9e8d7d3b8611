"""What a real model's weight is multiplied by, and which of its blocks can be judged."""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, Bytes, dtype_named
from ..formats.blocks import anatomy, codec
from ..formats.blocks.content import make_blocks
from ..formats.blocks.format import BlockFormat
from ..formats.floats import FLOAT_TYPES
from ..formats.layout import ROW_MAJOR
from ..stream import Stream
from ..weight import PackedWeight
from . import activations, tolerance
from .accuracy import Accuracy
from .calls import Call
from .scope import Scope

REAL_BATCH = 16
_LARGEST_FOR_F16 = 16.0


@dataclass(frozen=True, eq=False)
class RealCall(Call):
    """A real row may hold an outlier, and then every later addition rounds at the outlier's size.

    The tolerances are set for rows of even size, so each run is bounded as if it were as large as the row's largest.
    """

    def product_bounds(self, accuracy: Accuracy) -> Array:
        usual = super().product_bounds(accuracy)
        if self.x is None:
            return usual
        if accuracy.stages.accumulator == "f32":  # so that the additions round no more than float32's
            accuracy = replace(accuracy, precision="f32")
        t = tolerance.tolerance(self.grade, accuracy, self.weight.shape[1])
        sizes = np.abs(self.x, dtype=np.float64).sum(axis=1)
        widened: Array = np.maximum(usual, t * np.outer(sizes, tolerance.envelope(self.weight).max(axis=1)))
        return widened


def rounded_to(x: Array, precision: str) -> Array:
    """The nearest numbers of a precision, as float32."""
    with np.errstate(over="ignore"):
        return x.astype(dtype_named(FLOAT_TYPES[precision].numpy_name)).astype(np.float32)


def real_product(weight: PackedWeight, scope: Scope) -> Call:
    batch, in_ = scope.limits.batch(REAL_BATCH), weight.shape[1]
    stream = Stream(f"{weight.format}/model/{in_}")
    x = np.vstack([make(batch + 1, in_, stream) for make in (activations.lattice, activations.spots)])
    return RealCall((weight,), {"x": x}, grade="dense", batches=(batch, 1) * 2)


def without_disputed_blocks(weight: PackedWeight, scope: Scope) -> PackedWeight:
    """The weight, with a fixture's blocks in place of those that honest engines disagree on."""
    format, in_f16 = weight.contract.block_format(weight.format), scope.accuracy.has_f16
    blocks, step = weight.data.reshape(-1, format.bytes), max(1, codec.PIECE_ELEMENTS // format.elements)
    disputed = np.concatenate([_disputed(format, blocks[at : at + step], in_f16) for at in range(0, len(blocks), step)])
    if not disputed.any():
        return weight
    blocks = blocks.copy()
    spare = make_blocks(format, "wide", 1 << 10, Stream(f"{weight.format}/model/spare"))
    blocks[disputed] = np.resize(spare, (np.count_nonzero(disputed), format.bytes))
    return PackedWeight(weight.format, ROW_MAJOR, weight.shape, blocks, contract=weight.contract)


def _disputed(format: BlockFormat, blocks: Bytes, in_f16: bool) -> Array:
    disputed = anatomy.disputed(format, blocks)
    if in_f16:  # results must stay below 65,504
        disputed |= (codec.envelope(format, blocks) > _LARGEST_FOR_F16).any(axis=1)
    return disputed

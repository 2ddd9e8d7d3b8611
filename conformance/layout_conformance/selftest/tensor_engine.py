"""A small honest engine for the formats of several tensors. Each faulty subject is this with one step changed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from contract_fixtures.arrays import Array, Arrays

from ..subjects.base import Weight
from . import tensor_rounding, tensor_values
from .tensor_conventions import Conventions
from .tensor_folders import find_weight
from .tensor_packing import pack, unpack
from .tensor_parts import CHECKPOINT, FormatTraits, Parts, dialect_of


def _as_they_are(parts: Parts) -> Parts:
    return parts


def _from_blocks(weight: Weight, target: FormatTraits) -> Parts:
    """Q4_0 as MLX's parts, or MXFP4 as those of another MXFP4."""
    rows = weight.shape[0]
    blocks = weight.data.reshape(rows, weight.shape[1] // 32, -1)
    codes = np.concatenate([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], axis=2).reshape(rows, -1)
    if weight.format == "MXFP4":
        return Parts(target, codes, blocks[..., 0])
    scales = blocks[..., :2].copy().view(np.float16)[..., 0]
    biases = scales * np.float16(-8)
    if np.isinf(biases).any():
        raise ValueError("a bias is beyond fp16")
    return Parts(target, codes, scales, rest={"biases": biases})


@dataclass(frozen=True)
class Engine:
    """The fields are its steps, in the order of reading and then of writing."""

    reads: Conventions = field(default_factory=Conventions)
    after_unpacking: Callable[[Parts], Parts] = _as_they_are
    codes: Callable[[Parts], Array] = tensor_values.code_values
    zeros: Callable[[Parts], Array] = tensor_values.zero_values
    scales: Callable[[Parts], Array] = tensor_values.scale_values
    spread: Callable[[Parts, Array], Array] = tensor_values.spread
    fit: Callable[[Array, FormatTraits, tensor_rounding.Divide], Parts] = tensor_rounding.fit
    divide: tensor_rounding.Divide = tensor_rounding.divide
    before_packing: Callable[[Parts], Parts] = _as_they_are
    writes: Conventions = field(default_factory=Conventions)
    after_packing: Callable[[Arrays], Arrays] = dict

    def unpack(self, weight: Weight) -> Parts:
        return self.after_unpacking(unpack(weight, self.reads))

    def pack(self, parts: Parts, layout: str = CHECKPOINT) -> Arrays:
        return self.after_packing(pack(self.before_packing(parts), layout, self.writes))

    def read(self, weight: Weight) -> Array:
        parts = self.unpack(weight)
        zeros, scales = self.spread(parts, self.zeros(parts)), self.spread(parts, self.scales(parts))
        values: Array = (self.codes(parts) - zeros) * scales
        if "biases" in parts.rest:
            values += self.spread(parts, parts.rest["biases"].astype(np.float32))
        return values

    def load(self, path: str, tensor_name: str) -> Array:
        return self.read(find_weight(path, tensor_name))

    def quantize(self, values: Array, format: str) -> Arrays:
        fitted = self.fit(values, dialect_of(format), self.divide)
        return self.pack(tensor_rounding.with_codes(fitted, values, self.divide))

    def move(self, layout: str, weight: Weight) -> Arrays:
        return self.pack(self.unpack(weight), layout)

    def translate(self, format: str, weight: Weight) -> Arrays:
        """To a format that can keep the codes, the groups and the scales."""
        target = dialect_of(format)
        if not weight.tensors:
            return self.pack(_from_blocks(weight, target))
        parts = self.unpack(weight)
        zeros = self.zeros(parts).astype(np.int32) if target.has_zeros else None
        return self.pack(Parts(target, parts.codes, parts.scales, zeros))

    def requantize(self, format: str, weight: Weight) -> Arrays:
        return self.quantize(self.read(weight), format)

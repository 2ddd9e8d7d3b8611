"""The types in which a native kernel can be handed its activations, and how float32 rows are put into them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, dtype_named


@dataclass(frozen=True)
class ActivationType:
    elements: int  # of a block
    bytes: int
    fields: Callable[[Array], list[Array]]  # of each block, in order, from float32 `[blocks, elements]`

    def encode(self, x: Array) -> Array:
        """The bytes of each row."""
        with np.errstate(all="ignore"):  # a probe of the range may go past what the type holds
            fields = self.fields(x.reshape(-1, self.elements))
        return np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in fields]).reshape(len(x), -1)


def _rounded(blocks: Array) -> tuple[Array, Array]:
    """Each block's scale, and its int8 codes."""
    scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    return scales, np.rint(blocks / np.where(scales == 0, 1, scales)).astype(np.int8)


def _q8_0(blocks: Array) -> list[Array]:
    scales, codes = _rounded(blocks)
    return [scales.astype("<f2"), codes]


def _q8_1(blocks: Array) -> list[Array]:
    scales, codes = _rounded(blocks)
    return [scales.astype("<f2"), (scales * codes.sum(axis=1, keepdims=True, dtype=np.float32)).astype("<f2"), codes]


def _q8_k(blocks: Array) -> list[Array]:
    """As in ggml, the scale has the sign that makes the code of the peak -127."""
    scales, codes = _rounded(blocks)
    signs = np.where(np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) > 0, -1, 1)
    codes = (codes * signs).astype(np.int8)
    return [(scales * signs).astype("<f4"), codes, codes.reshape(len(codes), -1, 16).sum(axis=2, dtype="<i2")]


ACTIVATION_TYPES = {
    "f32": ActivationType(1, 4, lambda values: [values]),
    "f16": ActivationType(1, 2, lambda values: [values.astype("<f2")]),
    "bf16": ActivationType(1, 2, lambda values: [values.astype(dtype_named("bfloat16"))]),
    "q8_0": ActivationType(32, 34, _q8_0),
    "q8_1": ActivationType(32, 36, _q8_1),
    "q8_k": ActivationType(256, 292, _q8_k),
}


def activation_type(arguments: tuple[str, ...]) -> ActivationType:
    """That of an argument such as "x:f16"."""
    named = (each.removeprefix("x:").lower() for each in arguments if each.startswith("x:"))
    return ACTIVATION_TYPES.get(next(named, ""), ACTIVATION_TYPES["f32"])

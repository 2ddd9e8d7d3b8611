"""A block's bits and terms, as the protocol of formats asks for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...arrays import DATA, Array, Bytes, Shape, spread
from ..anatomy import Bit, Part, Terms
from . import codec
from .packing import Base3, Planes

if TYPE_CHECKING:  # which imports this module
    from .format import BlockFormat

_SCALE_RANGE = 2.0**64  # beyond it, and below its inverse, a float32 sum of products may overflow or be flushed


def block_bits(format: BlockFormat) -> tuple[Bit, ...]:
    """Each part is found by writing ones through it into an empty block."""
    ones = {part: np.zeros((1, format.bytes), np.uint8) for part in Part}
    signs = np.zeros((1, format.bytes), np.uint8)
    for field in format.fields:
        field.of(ones[Part.PADDING if field.padding else Part.CODE])[...] = 0xFF
    for sums in format.sums:
        sums.field.of(ones[Part.PADDING])[...] = 0xFF
    if format.codes and isinstance(format.codes.packing, Planes):
        for plane in format.codes.packing.planes[1:]:
            plane.field.of(ones[Part.HIGH])[...] = 0xFF
    if format.codebook and format.codebook.high_bits:
        format.codebook.high_bits.of(ones[Part.HIGH])[...] = 0xFF
    if format.sub_scales:
        packing = format.sub_scales.packing
        packing.write(ones[Part.SUB_SCALE], np.full((1, packing.count), packing.limit - 1, np.uint8))
        if format.sub_scales.signed:
            packing.write(signs, np.full((1, packing.count), packing.limit // 2, np.uint8))
    for part, scale in zip((Part.SCALE, Part.MIN), format.scales, strict=False):
        scale.write(ones[part], (1 << 8 * scale.type.bytes) - 1)
        scale.write(signs, scale.type.sign_bit)
    bits = []
    for byte in range(format.bytes):
        field = format.field_at(DATA, byte)
        for bit in range(8):
            parts = [part for part in Part if ones[part][0, byte] >> bit & 1]  # the last is the most particular
            bits.append(Bit(field.name, byte - field.offset, bit, parts[-1], bool(signs[0, byte] >> bit & 1)))
    return tuple(bits)


def terms(format: BlockFormat, blocks: Bytes, shape: Shape) -> Terms:
    with np.errstate(all="ignore"):
        multipliers, values, offsets = codec.terms(format, blocks)

    def by_element(numbers: Array) -> Array:
        return spread(numbers.astype(np.float64), format.elements).reshape(shape)

    return Terms(
        by_element(multipliers),
        by_element(values),
        np.zeros(shape) if offsets is None else by_element(offsets),
        format.codes.packing.read(blocks).reshape(shape) if format.codes else None,
        run=format.elements // multipliers.shape[1],
        entry=format.codebook.entry_elements if format.codebook else 1,
        has_table=bool(format.codebook or (format.codes and format.codes.table)),
    )


def disputed(format: BlockFormat, blocks: Bytes) -> Array:
    reasons = []
    for scale in format.scales:
        kind, sizes = scale.type, np.abs(scale.read(blocks))
        reasons.append(scale.patterns(blocks).astype(np.int64) & ~kind.sign_bit > kind.largest)
        reasons.append((sizes > _SCALE_RANGE) | ((sizes < 1 / _SCALE_RANGE) & (sizes != 0)))
    for integers in filter(None, (format.codes, format.sub_scales)):
        if integers.reserved:
            reasons.append(np.isin(integers.packing.read(blocks), integers.reserved))
        if isinstance(integers.packing, Base3):  # bytes that no quantizer writes
            rewritten = blocks.copy()
            integers.packing.write(rewritten, integers.packing.read(blocks))
            reasons.append(rewritten != blocks)
    return np.asarray(np.hstack(reasons).any(axis=1))

"""Fill blocks field by field, so that no misreading of them can go unnoticed.

The bytes made here never change: a case id keeps its inputs for ever.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Array, Bytes
from ...stream import Stream
from ..contents import check_content, scale_patterns
from .packing import Base3
from .parts import Integers, Scale

if TYPE_CHECKING:  # which imports this module
    from .format import BlockFormat

# About the largest value of a codebook format at scale 1.
_CODEBOOK_PEAK = 256.0


def make_blocks(format: BlockFormat, content: str, count: int, stream: Stream) -> Bytes:
    check_content(content, format.name, format.scale.type)
    if content == "heavy":
        return _heavy_blocks(format, count, stream)
    if format.is_float:
        blocks = np.empty((count, format.bytes), np.uint8)
    else:
        blocks = (stream / "bytes").words(count * format.bytes).reshape(count, format.bytes).copy()
    if format.codes:
        _fill_codes(format.codes, blocks, stream / "codes")
    if format.sub_scales:
        _fill_sub_scales(format, format.sub_scales, content == "narrow", blocks, stream / "sub-scales")
    scales = _scales(format, format.scale, content, count * format.scale.count, stream / "scale")
    format.scale.write(blocks, scales.reshape(count, -1))
    if format.min:
        if content == "narrow":
            mins = _narrow_mins(format, scales, stream / "min")
        else:
            mins = _scales(format, format.min, content, scales.size, stream / "min")
        format.min.write(blocks, mins.reshape(count, -1))
    return format.with_sums(blocks)


def _heavy_blocks(format: BlockFormat, count: int, stream: Stream) -> Bytes:
    """The first quarter of the blocks have the highest code and the second the lowest, so that whole rows add up."""
    blocks = make_blocks(format, "narrow", count, stream)
    lowest = (stream / "ends").below(2, count).astype(bool)
    lowest[: count // 4], lowest[count // 4 : count // 2] = False, True
    if format.codes:
        ends = format.codes.allowed[np.argsort(format.codes.meanings[format.codes.allowed], kind="stable")[[-1, 0]]]
        format.codes.packing.write(blocks, np.repeat(ends[lowest.astype(int)], format.elements).reshape(count, -1))
    if format.sub_scales and format.codes:
        subs = format.sub_scales
        largest = subs.allowed[subs.meanings[subs.allowed].argmax()]
        subs.packing.write(blocks, np.full((count, subs.packing.count), largest, np.uint8))
    kind = format.scale.type
    exponent = 4 - math.frexp(_peak(format, format.scale))[1]
    signs = lowest * kind.sign_bit if format.is_float else np.zeros(count, int)
    for scale in format.scales:
        scale.write(blocks, (kind.power_of_two(max(exponent, kind.exponents[0])) + signs)[:, None])
    return format.with_sums(blocks)


def _fill_codes(integers: Integers, blocks: Bytes, stream: Stream) -> None:
    """Random bytes are already random codes. Replace the reserved ones, then see that every code occurs."""
    packing, allowed = integers.packing, integers.allowed
    if integers.reserved or isinstance(packing, Base3):  # rewriting base 3 leaves only bytes that a quantizer writes
        codes = packing.read(blocks)
        for code in integers.reserved:
            places = np.flatnonzero(codes == code)
            codes.reshape(-1)[places] = (stream / str(code)).choice(allowed, len(places))
        packing.write(blocks, codes)
    head = blocks[: math.ceil(1.5 * len(allowed) / packing.count)]
    codes = packing.read(head)
    places = (stream / "each").shuffled(codes.size)[: len(allowed)]
    codes.reshape(-1)[places] = allowed[: len(places)]
    packing.write(head, codes)


def _fill_sub_scales(format: BlockFormat, integers: Integers, narrow: bool, blocks: Bytes, stream: Stream) -> None:
    sizes = np.abs(integers.meanings[integers.allowed].astype(np.float32))

    def draw(part: str, largest: float, count: int) -> Array:
        largest = max(largest, sizes[sizes > 0].min()) if narrow else math.inf
        pool = integers.allowed[(sizes > 0) & (sizes <= largest)]
        return (stream / part).choice(pool, len(blocks) * count).reshape(len(blocks), count)

    # A narrow weight stays within 256 steps of its scale. The min takes up to 62 of them.
    largest = (256 - 62 if format.min else 256) // format.codes.peak if format.codes else 5
    count = integers.packing.count
    if integers.with_mins:
        codes = np.hstack([draw("scales", largest, count // 2), draw("mins", 31, count // 2)])
    else:
        codes = draw("scales", largest, count)
    integers.packing.write(blocks, codes)


def _peak(format: BlockFormat, scale: Scale) -> float:
    """The most that a scale is multiplied by."""
    if format.codebook:
        return _CODEBOOK_PEAK
    subs = format.sub_scales
    if scale is format.min:
        return subs.peak if subs and subs.with_mins else 1.0
    return (subs.peak if subs else 1.0) * (format.codes.peak if format.codes else 1.0) * scale.factor


def _scales(format: BlockFormat, scale: Scale, content: str, count: int, stream: Stream) -> Array:
    kind = scale.type
    if content == "extreme" and format.is_float and kind.name == "f16":
        index = np.resize(stream.shuffled(2 * (kind.largest + 1)), count)
        return np.where(index > kind.largest, index - kind.largest - 1 + kind.sign_bit, index)
    stride = 0.276 if scale is format.min else 0.382  # unlike strides keep the two signs independent
    narrow_bits = 7 if format.is_float else 0
    return scale_patterns(kind, content, _peak(format, scale), count, stream, stride=stride, narrow_bits=narrow_bits)


def _narrow_mins(format: BlockFormat, scales: Array, stream: Stream) -> Array:
    """A small power of two times the block's scale, so that their sum needs few bits."""
    kind = format.scale.type
    choices = 2 if format.sub_scales and format.sub_scales.with_mins else 5
    doublings = stream.below(choices, scales.size).astype(np.int64)
    signs = (stream / "sign").below(2, scales.size).astype(np.int64) * kind.sign_bit
    mins: Array = (scales & ~kind.sign_bit) + (doublings << kind.mantissa_bits) + signs
    return mins

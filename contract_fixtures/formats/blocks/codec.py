"""Blocks to values, for every format, from the contract's description."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...arrays import Array, Bytes, spread
from ...errors import ContractError

if TYPE_CHECKING:  # which imports this module
    from .format import BlockFormat

# Pieces of this many elements keep the intermediate arrays in the CPU's cache.
PIECE_ELEMENTS = 1 << 17
ENVELOPE_RUN = 16


class BlockTerms(NamedTuple):
    """`weight = multiplier · value + offset`, with one multiplier and offset for each sub-block."""

    multipliers: Array  # [blocks, sub-blocks]
    values: Array  # [blocks, elements]
    offsets: Array | None  # [blocks, sub-blocks]


def terms(format: BlockFormat, blocks: Bytes) -> BlockTerms:
    multipliers = format.scale.read(blocks)
    offsets = format.min.read(blocks) * np.float32(format.min_sign) if format.min else None
    if format.sub_scales:
        subs = format.sub_scales.read(blocks)
        if offsets is not None and format.sub_scales.with_mins:
            half = subs.shape[1] // 2
            subs, offsets = subs[:, :half], offsets * subs[:, half:]
        multipliers = multipliers * subs
    if offsets is not None and offsets.shape != multipliers.shape:
        offsets = np.broadcast_to(offsets, multipliers.shape)
    if format.codes:
        values = format.codes.read(blocks)
    elif format.codebook:
        with np.errstate(all="ignore"):
            values = decode(format, blocks) / spread(multipliers, format.elements)
    else:
        values = np.ones((len(blocks), 1), np.int8)
    return BlockTerms(multipliers, values, offsets)


def decode(format: BlockFormat, blocks: Bytes, out: Array | None = None) -> Array:
    """The float32 values `[blocks, elements]` of `[blocks, bytes]`."""
    if out is None:
        out = np.empty((len(blocks), format.elements), np.float32)
    step = max(1, PIECE_ELEMENTS // format.elements)
    with np.errstate(all="ignore"):  # bytes from outside may hold any scale
        for start in range(0, len(blocks), step):
            _decode_piece(format, blocks[start : start + step], out[start : start + step])
    return out


def _decode_piece(format: BlockFormat, blocks: Bytes, out: Array) -> None:
    if format.is_float:
        out[...] = format.scale.type.decode(blocks.view(format.scale.type.dtype), format.scale.factor)
    elif format.codebook:
        if sys.byteorder == "big":
            raise ContractError(f"{format.name} is decoded by the package gguf, which is wrong on a big-endian host")
        out[...] = _decode_by_gguf(format.ggml_type, blocks.tobytes()).reshape(out.shape)
    else:
        multipliers, values, offsets = terms(format, blocks)
        out[...] = values
        out *= spread(multipliers, format.elements)
        if offsets is not None:
            out += spread(offsets, format.elements)


@lru_cache(maxsize=16)
def _decode_by_gguf(ggml_type: int, data: bytes) -> Array:
    """Remembered because it is slow, and one case decodes its weight for the product and again for the bound."""
    import gguf  # slow to import, and only these formats need it

    return gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(ggml_type))


def envelope(format: BlockFormat, blocks: Bytes, with_bias: bool = False) -> Array:
    """The largest `|scale · code| + |min|` in each run of 16 weights, as float32 `[blocks, runs]`.

    Rounding errors grow with this, not with `|weight|`, in which the two terms may cancel. A float format's
    runs are single weights, and a run never spans two sub-blocks. `with_bias` counts the codes' bias as a code.
    """
    with np.errstate(all="ignore"):
        if format.codes is None:
            return _run_maxima(np.abs(decode(format, blocks)), math.gcd(ENVELOPE_RUN, format.elements))
        multipliers, values, offsets = terms(format, blocks)
        sizes = np.abs(values).view(np.uint8) if values.dtype == np.int8 else np.abs(values)
        largest = _run_maxima(sizes, math.gcd(ENVELOPE_RUN, format.elements // multipliers.shape[1]))
        if with_bias:
            largest = np.maximum(largest, np.float32(abs(format.codes.unsigned_bias)))
        result: Array = spread(np.abs(multipliers), largest.shape[1]) * largest
        if offsets is not None:
            result += spread(np.abs(offsets), largest.shape[1])
        return result


def _run_maxima(sizes: Array, run: int) -> Array:
    flat = sizes.reshape(-1)
    while run > 1:  # halving beats max(axis=-1) on so short an axis
        flat, run = np.maximum(flat[0::2], flat[1::2]), run // 2
    return flat.reshape(len(sizes), -1)

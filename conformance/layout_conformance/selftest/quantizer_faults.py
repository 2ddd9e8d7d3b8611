"""Quantizers: the one of `gguf`, and the same with its blocks spoilt."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .anatomy import HIGH, LOW, SCALE, fp16
from .engine import FLOATS, sizes, transposed
from .specimen import HONEST, Specimen, calling

_FP16_SCALED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0")
_QUANTIZED = (*_FP16_SCALED, "MXFP4")
_FORMATS = (*FLOATS, *_QUANTIZED)
WITH_SUMS = ("Q8_1",)


def _quantize(values: Array, format: str) -> Bytes:
    return gguf.quantize(values, gguf.GGMLQuantizationType[format]).reshape(-1).view(np.uint8).copy()


def _edited(edit: Callable[[str, Bytes], None], values: Array, format: str) -> Bytes:
    blocks = _quantize(values, format).reshape(-1, sizes(format)[1])
    edit(format, blocks)
    return blocks


def _scale_stored(store: Callable[[Array], Array], format: str, blocks: Bytes) -> None:
    field = blocks[:, SCALE[format] : SCALE[format] + 2]
    field[...] = store(field.copy().view("<u2")).astype("<u2").view(np.uint8)


def _consecutive(format: str, blocks: Bytes) -> None:
    replace(LOW[format], run=1).put(blocks, LOW[format].get(blocks))


def _no_fifth_bits(format: str, blocks: Bytes) -> None:
    blocks[:, HIGH[format].span] = 0


def _min_first(_format: str, blocks: Bytes) -> None:
    blocks[:, :4] = blocks[:, [2, 3, 0, 1]]


def _down_to_minus_128(_format: str, blocks: Bytes) -> None:
    blocks[:, 2:][blocks[:, 2:] == 0x81] = 0x80


def _q8_0(peak: Callable[[Array], Array], code: Callable[[Array], Array], values: Array, _format: str) -> Bytes:
    blocks = values.reshape(-1, 32)
    scales = peak(blocks).max(axis=1, keepdims=True) / 127
    codes = code(blocks / np.where(scales, scales, 1)).astype(np.int8)
    return np.hstack([scales.astype(np.float16).view(np.uint8), codes.view(np.uint8)])


def _nearest(ideal: Array) -> Array:
    codes: Array = np.rint(ideal).clip(-127, 127)
    return codes


def _nan_for_zeros(format: str, blocks: Bytes) -> None:
    _scale_stored(lambda bits: np.where(bits & 0x7FFF, bits, 0x7E00), format, blocks)


def _carry_lost(values: Array, _format: str) -> Bytes:
    """The rounded mantissa is joined to the exponent with an or."""
    blocks = _q8_0(np.abs, _nearest, values, "Q8_0")
    bits = (np.abs(values.reshape(-1, 32)).max(axis=1, keepdims=True) / 127).view(np.int32)
    exponents, mantissas = (bits >> 23) - 112, ((bits & 0x7FFFFF) + 0x1000) >> 13
    _scale_stored(lambda right: np.where(exponents > 0, exponents << 10 | mantissas, right), "Q8_0", blocks)
    return blocks


def _q8_1(term: Callable[[Array], Array], values: Array, _format: str) -> Bytes:
    """Q8_0's blocks, with the scale times the sum of each code's `term` after the scale."""
    blocks = _quantize(values, "Q8_0").reshape(-1, 34)
    sums = blocks[:, :2].copy().view("<f2") * term(blocks[:, 2:].view(np.int8)).sum(axis=1, keepdims=True)
    return np.hstack([blocks[:, :2], sums.astype("<f2").view(np.uint8), blocks[:, 2:]])


def _kernel_order(values: Array, format: str) -> Bytes:
    return transposed(_quantize(values, format), len(values), values.shape[1] // sizes(format)[0])


_EDITS: tuple[tuple[str, str, Callable[[str, Bytes], None], Iterable[str]], ...] = (
    ("code-order", "neighbours share a byte", _consecutive, ("Q4_0", "Q4_1", "TQ2_0", "MXFP4")),
    ("nan-from-zeros", "a scale of 0 / 0", _nan_for_zeros, _FP16_SCALED),
    ("reserved-code", "writes -128", _down_to_minus_128, ("Q8_0",)),
    ("high-bits", "never written", _no_fifth_bits, ("Q5_0", "Q5_1")),
    ("field-offset", "scale and min exchanged", _min_first, ("Q4_1", "Q5_1")),
    ("scale-sign", "stores the scale's size", partial(_scale_stored, lambda bits: bits & 0x7FFF), ("Q4_0", "Q5_0")),
    (
        "subnormal-scale",
        "flushed",
        partial(_scale_stored, lambda bits: np.where(bits & 0x7C00, bits, 0)),
        ("F16", *_FP16_SCALED),
    ),
    (
        "wrong-float-codec",
        "stores bf16 for fp16",
        partial(_scale_stored, lambda bits: fp16(bits).view(np.uint32) >> 16),
        ("F16", *_FP16_SCALED),
    ),
)
# The fault, the variant, what a Q8_0 block's peak is the largest of, and how a code is chosen.
_CHOICES: tuple[tuple[str, str, Callable[[Array], Array], Callable[[Array], Array]], ...] = (
    ("quantizer-scale", "the peak of half a block", lambda blocks: np.abs(blocks[:, :16]), _nearest),
    ("quantizer-scale", "the peak without abs", np.asarray, _nearest),
    ("clipping", "clamps at 120", np.abs, lambda ideal: _nearest(ideal).clip(-120, 120)),
    ("quantizer-rounding", "cuts toward zero", np.abs, np.trunc),
)


def specimens() -> Iterator[Specimen]:
    quantizer = partial(Specimen, role="quantize", formats=_FORMATS)
    yield quantizer(HONEST, "gguf", open=calling(_quantize))
    yield quantizer("wrong-layout", "writes kernel order", open=calling(_kernel_order))
    yield quantizer("constant-factor", "halved", open=calling(lambda values, format: _quantize(values / 2, format)))
    as_q4_0 = calling(lambda values, _: _quantize(values, "Q4_0"))
    yield quantizer("wrong-format", "writes Q4_0", open=as_q4_0, formats=("IQ4_NL", "Q4_1", "Q5_0", "Q8_0", "MXFP4"))
    flat = calling(lambda values, format: _quantize(values.reshape(1, -1), format))
    yield quantizer("no-refusal", "lets blocks span rows", open=flat, formats=_QUANTIZED, declares={"guards": True})
    yield quantizer("quantizer-scale", "loses the carry", open=calling(_carry_lost), formats=["Q8_0"])
    yield quantizer(HONEST, "with sums", open=calling(partial(_q8_1, np.asarray)), formats=WITH_SUMS)
    half_summed = calling(partial(_q8_1, lambda codes: codes[:, :16]))
    yield quantizer("block-sums", "adds up half a block", open=half_summed, formats=WITH_SUMS)
    for fault, variant, peak, code in _CHOICES:
        yield quantizer(fault, variant, open=calling(partial(_q8_0, peak, code)), formats=["Q8_0"])
    for fault, variant, edit, formats in _EDITS:
        yield quantizer(fault, variant, open=calling(partial(_edited, edit)), formats=formats)

"""Subjects that find the right blocks and misread them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..subjects.base import Weight
from .anatomy import ENTRIES, HIGH, LOW, MIN, SCALE, CodePlane, Widen, fp16, rescaled
from .engine import FORMATS, GRIDS, INPUT_BLOCK_MAJOR, QUANTIZED, Decode, canonical, decode, matrix, padded, sizes
from .specimen import Specimen, readers

# Changes blocks in place, so that the honest decoder finds in them what the faulty one would have.
Edit = Callable[[str, Bytes], None]


def _edited(edit: Edit) -> Decode:
    def faulty(format: str, blocks: Bytes) -> Array:
        copy = blocks.copy()
        edit(format, copy)
        return decode(format, copy)

    return faulty


def _masked(masks: dict[str, tuple[slice, int]]) -> tuple[Decode, Iterable[str]]:
    def edit(format: str, blocks: Bytes) -> None:
        blocks[:, masks[format][0]] &= masks[format][1]

    return _edited(edit), masks


def _moved(moves: dict[str, tuple[slice, Iterable[int]]]) -> tuple[Decode, Iterable[str]]:
    """For each format: a field's bytes, and the bytes that are read instead."""

    def edit(format: str, blocks: Bytes) -> None:
        blocks[:, moves[format][0]] = blocks[:, list(moves[format][1])]

    return _edited(edit), moves


def _widened(widen: Widen) -> Decode:
    return partial(rescaled, scale=widen, min=widen)


def _bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _subnormals(wrong: Widen) -> Decode:
    return _widened(lambda bits: np.where(bits & 0x7C00, fp16(bits), wrong(bits)))


def _implicit_one(bits: Array) -> Array:
    return np.where(bits & 0x3FF, fp16(bits | 0x400) / 2, 0)


def _flush_ue4m3(_format: str, blocks: Bytes) -> None:
    blocks[:, :4] *= blocks[:, :4] > 7


def _consecutive(planes: dict[str, CodePlane]) -> Decode:
    return _edited(lambda format, blocks: planes[format].put(blocks, replace(planes[format], run=1).get(blocks)))


def _highest_first(planes: dict[str, CodePlane]) -> Decode:
    def edit(format: str, blocks: Bytes) -> None:
        plane = planes[format]
        plane.put(blocks, plane.get(blocks).reshape(len(blocks), -1, 8 // plane.width, plane.run)[:, :, ::-1])

    return _edited(edit)


def _interleave_codes(format: str, blocks: Bytes) -> None:
    for plane in (LOW[format], HIGH[format]):
        plane.put(blocks, plane.get(blocks).reshape(len(blocks), -1, 2, 16).swapaxes(2, 3))


def _reversed_in(group: int) -> Decode:
    return lambda format, blocks: decode(format, blocks).reshape(-1, group)[:, ::-1]


def _consecutive_digits(format: str, blocks: Bytes) -> Array:
    parts = zip(np.split(decode(format, blocks), [160, 240], axis=1), (5, 5, 4), strict=True)
    return np.hstack([part.reshape(len(blocks), n, -1).swapaxes(1, 2).reshape(part.shape) for part, n in parts])


def _paired_fifth_bits(format: str, blocks: Bytes) -> None:
    HIGH[format].put(blocks, HIGH[format].get(blocks).reshape(-1, 16, 2).swapaxes(1, 2))


def _inverted_high_bits(format: str, blocks: Bytes) -> None:
    blocks[:, HIGH[format].span] ^= 0xFF


def _unpacked_pairs(_format: str, blocks: Bytes) -> None:
    """Sub-blocks 4 to 7 are read as 0 to 3 are: scale j from the low six bits of byte j, its min from byte j + 4."""
    scales, mins = blocks[:, 8:12] & 63, blocks[:, 12:16] & 63
    blocks[:, 4:8] = blocks[:, 4:8] & 63 | scales >> 4 << 6
    blocks[:, 8:12] = blocks[:, 8:12] & 63 | mins >> 4 << 6
    blocks[:, 12:16] = scales & 15 | mins << 4


def _unsigned_sub_scales(format: str, blocks: Bytes) -> Array:
    unit = blocks.copy()
    unit[:, 192:208] = 1
    values: Array = decode(format, unit) * blocks[:, 192:208].repeat(16, axis=1)
    return values


def _one_entry_off(format: str, blocks: Bytes) -> Array:
    entries = ENTRIES[format](blocks)
    factors = np.where(entries == (201 if format in GRIDS else 13), np.float32(1.03), np.float32(1))
    values: Array = decode(format, blocks).reshape(*entries.shape, -1) * factors[..., None]
    return values


def _element_negated(format: str, blocks: Bytes) -> Array:
    values = decode(format, blocks)
    values[:, 21] *= -1
    return values


def _unsigned_codes(_format: str, blocks: Bytes) -> Array:
    values: Array = fp16(blocks[:, :2].copy().view("<u2")) * blocks[:, 2:]
    return values


def _without_bias(format: str, blocks: Bytes) -> Array:
    values: Array = decode(format, blocks) + fp16(blocks[:, :2].copy().view("<u2")) * (8 if format == "Q4_0" else 16)
    return values


def _first_scale(format: str, blocks: Bytes) -> None:
    blocks[:, SCALE[format] : SCALE[format] + 2] = blocks[0, SCALE[format] : SCALE[format] + 2]


def _doubled_if_odd(bits: Array) -> Array:
    return np.where(bits & 0x0400, 2 * fp16(bits), fp16(bits))


def _times(factor: float) -> Decode:
    return lambda format, blocks: decode(format, blocks) * np.float32(factor)


def _early(offset: int, size: int) -> tuple[slice, range]:
    """A field read two bytes early or, where the block begins too soon for that, late."""
    start = offset - 2 if offset >= 2 else offset + 2 if offset == 0 else 0
    return slice(offset, offset + size), range(start, start + size)


_HALVES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ2_0", "IQ4_NL", "IQ4_XS")
_PACKED = (*_HALVES, "MXFP4", "NVFP4")
_NIBBLE_SCALES = {
    "Q2_K": CodePlane(0, 16, 4, 1),
    "IQ2_XS": CodePlane(66, 8, 4, 1),
    "IQ2_S": CodePlane(74, 8, 4, 1),
    "IQ3_S": CodePlane(106, 4, 4, 1),
}
_CODE_BYTES = {
    **{format: (plane.offset, plane.size) for format, plane in LOW.items()},
    **{"TQ1_0": (0, 32), "IQ1_S": (2, 32), "IQ1_M": (0, 32), "IQ2_S": (2, 32)},
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ3_S"), (2, 64)),
}
_SCALE_LAST = ("Q2_K", "Q3_K", "Q6_K", "TQ1_0", "TQ2_0")

# By fault and variant: the faulty decoder, and the formats that it applies to.
_DECODERS: dict[str, dict[str, tuple[Decode, Iterable[str]]]] = {
    "wrong-float-codec": {
        "fp16 widened as bf16": (_widened(_bf16), SCALE),
        "bf16 widened as fp16": (lambda _, blocks: decode("F16", blocks), ["BF16"]),
    },
    "code-order": {
        "neighbours share a byte": (_consecutive(LOW), _PACKED),
        "a byte's highest code first": (_highest_first(LOW), ("Q1_0", "Q2_0", *_PACKED)),
        "whole codes interleaved": (_edited(_interleave_codes), HIGH),
        "base-3 digits read consecutively": (_consecutive_digits, ["TQ1_0"]),
        "each four reversed": (_reversed_in(4), ("Q8_0", *GRIDS)),
    },
    "high-bits": {
        "fifth bits from 2j and 2j + 1": (_edited(_paired_fifth_bits), ("Q5_0", "Q5_1")),
        "taken from consecutive bits": (_consecutive(HIGH), ("Q3_K", "Q5_K", "Q6_K")),
        "inverted": (_edited(_inverted_high_bits), HIGH),
        "ignored": _masked(
            {format: (plane.span, 0) for format, plane in HIGH.items()}
            | {"IQ1_M": (slice(32, 48), 0x88), "IQ2_S": (slice(66, 74), 0), "IQ3_S": (slice(66, 74), 0)}
        ),
    },
    "sub-scales": {
        "top bits lost": _masked(
            {"Q3_K": (slice(104, 108), 0), "IQ4_XS": (slice(2, 4), 0), "IQ1_S": (slice(35, 50, 2), 0xBF)}
            | {"IQ1_M": (slice(48, 56, 2), 0xDB), "IQ2_XXS": (slice(9, 66, 8), 0x7F)}
            | {"IQ3_XXS": (slice(69, 98, 4), 0x7F), "Q4_K": (slice(4, 12), 63), "Q5_K": (slice(4, 12), 63)}
        ),
        "packing ignored for sub-blocks 4 to 7": (_edited(_unpacked_pairs), ("Q4_K", "Q5_K")),
        "nibbles exchanged": (_highest_first(_NIBBLE_SCALES), _NIBBLE_SCALES),
        "one for 32 elements, not 16": _moved({"Q6_K": (slice(193, 208, 2), range(192, 208, 2))}),
    },
    "scale-sign": {
        "the scale's sign bit dropped": (partial(rescaled, scale=lambda bits: abs(fp16(bits)), min=fp16), SCALE),
        "the min's sign bit dropped": (partial(rescaled, scale=fp16, min=lambda bits: abs(fp16(bits))), MIN),
        "int8 sub-scales read as unsigned": (_unsigned_sub_scales, ["Q6_K"]),
        "the weight's sign bit dropped": (lambda format, blocks: abs(decode(format, blocks)), ("F32", "BF16")),
    },
    "subnormal-scale": {
        "flushed": (_subnormals(lambda bits: 0 * fp16(bits)), SCALE),
        "halved": (_subnormals(lambda bits: fp16(bits) / 2), SCALE),
        "given a leading one": (_subnormals(_implicit_one), SCALE),
        "UE4M3 flushed": (_edited(_flush_ue4m3), ["NVFP4"]),
    },
    "field-offset": {
        "codes read from beside their place": _moved({format: _early(*at) for format, at in _CODE_BYTES.items()}),
        "scale and min exchanged": _moved(
            {format: (slice(at - 2, at + 2), (at, at + 1, at - 2, at - 1)) for format, at in MIN.items()}
        ),
        "scale read from the block's start": _moved(
            {format: (slice(SCALE[format], SCALE[format] + 2), (0, 1)) for format in _SCALE_LAST}
        ),
    },
    "constant-factor": {
        "halved": (_times(0.5), FORMATS),
        "127 taken for 128": (_times(128 / 127), ("Q4_0", "Q8_0", "Q6_K", "MXFP4")),
    },
    "codebook": {"one entry 3% off": (_one_entry_off, ENTRIES)},
    "miswired-bits": {"one element of each block negated": (_element_negated, QUANTIZED)},
    "ignored-bits": {
        "a mask one bit short": _masked({format: (LOW[format].span, 0x7F) for format in _PACKED}),
        "the last code byte is never read": _masked(
            {format: (slice(LOW[format].span.stop - 1, LOW[format].span.stop), 0) for format in LOW}
        ),
        # These hold high bits of its indices, but in words that the contract does not describe as a plane.
        "every other byte of qh is never read": _masked({"IQ1_S": (slice(34, 50, 2), 0)}),
    },
    "code-values": {"int8 codes read as unsigned": (_unsigned_codes, ["Q8_0"])},
    "wrong-offset": {
        "the min is left out": (partial(rescaled, scale=fp16, min=lambda bits: 0 * fp16(bits)), MIN),
        "the bias is not taken off": (_without_bias, ("Q4_0", "Q5_0")),
    },
    "wrong-scale": {
        "every block takes the first one's": (
            _edited(_first_scale),
            ("Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K", "IQ2_XS"),
        ),
        "doubled if its exponent is odd": (_widened(_doubled_if_odd), ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")),
    },
}

# Each format, and the one that a wrong row in a table of type ids turns it into.
_MISTAKEN_FOR = {
    **{"F32": "F16", "F16": "F32", "BF16": "F32", "Q1_0": "Q4_0", "Q4_0": "IQ4_NL", "IQ4_NL": "Q4_0"},
    **{"Q4_1": "Q4_0", "Q5_0": "Q8_0", "Q8_0": "Q5_0", "Q5_1": "Q5_0", "Q2_K": "Q3_K", "Q3_K": "IQ3_S"},
    **{"Q4_K": "Q3_K", "Q5_K": "Q4_K", "Q6_K": "Q5_K", "TQ1_0": "TQ2_0", "TQ2_0": "IQ2_XXS", "IQ4_XS": "IQ4_NL"},
    **{"MXFP4": "Q4_0", "NVFP4": "MXFP4", "IQ1_S": "IQ1_M", "IQ1_M": "IQ1_S", "IQ2_XXS": "TQ2_0"},
    **{"IQ2_XS": "IQ2_XXS", "IQ2_S": "IQ2_XS", "IQ3_XXS": "IQ3_S", "IQ3_S": "Q3_K", "Q2_0": "Q4_0"},
}


def _as_another_format(weight: Weight) -> Array:
    other = replace(weight, format=_MISTAKEN_FOR[weight.format])
    elements, size = sizes(other.format)
    return matrix(other, padded(weight.data, weight.shape[0] * weight.shape[1] // elements * size))


def _read_with(faulty: Decode, weight: Weight) -> Array:
    return matrix(weight, canonical(weight), faulty)


def specimens() -> Iterator[Specimen]:
    yield from readers("wrong-format", "type ids mixed up", _as_another_format)
    for fault, variants in _DECODERS.items():
        for index, (variant, (faulty, formats)) in enumerate(variants.items()):
            # The layout is not at fault, and naming must not depend on it.
            declares = {"layout": INPUT_BLOCK_MAJOR} if index % 2 else {}
            first = {"subnormal-scale": "subnormal/", "codebook": "narrow/|codebook/"}.get(fault, "")
            yield from readers(fault, variant, partial(_read_with, faulty), formats, declares=declares, shown_by=first)

"""Where each format keeps its parts, stated apart from the contract, so that a faulty subject can misread them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .engine import decode


@dataclass(frozen=True)
class CodePlane:
    """Integers of `width` bits: `run` of them from the lowest bits of `run` bytes, then from the next bits."""

    offset: int
    size: int
    width: int
    run: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def get(self, blocks: Bytes) -> Bytes:
        groups = blocks[:, self.span].reshape(len(blocks), -1, 1, self.run)
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        return ((groups >> shifts) & np.uint8(2**self.width - 1)).reshape(len(blocks), -1)

    def put(self, blocks: Bytes, codes: Bytes) -> None:
        groups = codes.reshape(len(blocks), -1, 8 // self.width, self.run)
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        blocks[:, self.span] = np.bitwise_or.reduce(groups << shifts, axis=2).reshape(len(blocks), -1)


LOW = {
    "Q1_0": CodePlane(2, 16, 1, 1),
    "Q2_0": CodePlane(2, 16, 2, 1),
    "Q4_0": CodePlane(2, 16, 4, 16),
    "Q4_1": CodePlane(4, 16, 4, 16),
    "Q5_0": CodePlane(6, 16, 4, 16),
    "Q5_1": CodePlane(8, 16, 4, 16),
    "Q8_0": CodePlane(2, 32, 8, 1),
    "Q2_K": CodePlane(16, 64, 2, 32),
    "Q3_K": CodePlane(32, 64, 2, 32),
    "Q4_K": CodePlane(16, 128, 4, 32),
    "Q5_K": CodePlane(48, 128, 4, 32),
    "Q6_K": CodePlane(0, 128, 4, 64),
    "TQ2_0": CodePlane(0, 64, 2, 32),
    "IQ4_NL": CodePlane(2, 16, 4, 16),
    "IQ4_XS": CodePlane(8, 128, 4, 16),
    "MXFP4": CodePlane(1, 16, 4, 16),
    "NVFP4": CodePlane(4, 32, 4, 8),
}
HIGH = {
    "Q5_0": CodePlane(2, 4, 1, 1),
    "Q5_1": CodePlane(4, 4, 1, 1),
    "Q3_K": CodePlane(0, 32, 1, 32),
    "Q5_K": CodePlane(16, 32, 1, 32),
    "Q6_K": CodePlane(128, 64, 2, 32),
}
# The offsets of the fp16 scale and min. IQ1_M's scale is the top nibbles of the four words from there.
SCALE = {
    **dict.fromkeys(("F16", "Q1_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS"), 0),
    **dict.fromkeys(("Q2_0", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 0),
    **{"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64, "IQ1_M": 48},
}
MIN = {"Q4_1": 2, "Q5_1": 2, "Q2_K": 82, "Q4_K": 2, "Q5_K": 2}


def _words(blocks: Bytes, offset: int, count: int = 1) -> Array:
    return blocks[:, offset : offset + 2 * count].copy().view("<u2")


def _above(low: Bytes, high: Array) -> Array:
    return low | high.reshape(low.shape).astype(np.uint16) << 8


# The entry of its format's table that each element, or each group of 4 or 8, takes.
ENTRIES: dict[str, Callable[[Bytes], Array]] = {
    **{format: LOW[format].get for format in ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")},
    "IQ1_S": lambda b: _above(b[:, 2:34], _words(b, 34, 8)[..., None] >> np.arange(0, 12, 3) & 7),
    "IQ1_M": lambda b: _above(b[:, :32], CodePlane(32, 16, 4, 1).get(b) & 7),
    "IQ2_XXS": lambda b: b[:, 2:].reshape(-1, 8, 8)[..., :4].reshape(-1, 32),
    "IQ2_XS": lambda b: _words(b, 2, 32) & 511,
    "IQ2_S": lambda b: _above(b[:, 2:34], CodePlane(66, 8, 2, 1).get(b)),
    "IQ3_XXS": lambda b: b[:, 2:66],
    "IQ3_S": lambda b: _above(b[:, 2:66], CodePlane(66, 8, 1, 1).get(b)),
}

# The bit patterns of fp16 numbers, to float32.
Widen = Callable[[Array], Array]

_ONE = np.array([0x00, 0x3C], np.uint8)


def fp16(bits: Array) -> Array:
    return bits.view(np.float16).astype(np.float32)


def rescaled(format: str, blocks: Bytes, scale: Widen, min: Widen) -> Array:
    """Decode with other conversions of the scale and the min. The values are linear in both."""
    at, unit = SCALE[format], blocks.copy()
    if format == "IQ1_M":
        bits = np.bitwise_or.reduce(_words(blocks, at, 4) >> 12 << np.arange(0, 16, 4), axis=1)[:, None].astype("<u2")
        unit[:, at + 1 :: 2] = unit[:, at + 1 :: 2] & 15 | np.array([0x00, 0x00, 0xC0, 0x30], np.uint8)
    else:
        bits = _words(blocks, at)
        unit[:, at : at + 2] = _ONE
    if format not in MIN:
        values: Array = scale(bits) * decode(format, unit)
        return values
    unit[:, MIN[format] : MIN[format] + 2] = 0
    values = scale(bits) * decode(format, unit)
    unit[:, at : at + 2], unit[:, MIN[format] : MIN[format] + 2] = 0, _ONE
    values += min(_words(blocks, MIN[format])) * decode(format, unit)
    return values

"""The floating-point encodings that scales and unquantized weights use."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array, dtype_named


@dataclass(frozen=True)
class FloatType:
    name: str
    numpy_name: str
    bytes: int
    mantissa_bits: int
    bias: int
    signed: bool
    # The normal exponents that fixtures use. The eight-bit exponents stop short of float32's ends, so that a
    # kernel can multiply by a code and an activation scale, in any order, without overflow or underflow.
    exponents: range
    # The largest pattern that is finite in every engine.
    largest: int
    # Whether engines agree on the subnormals. Hardware may flush those of float32 and bfloat16.
    has_subnormals: bool = False

    @property
    def dtype(self) -> str:
        return f"<u{self.bytes}"

    @property
    def sign_bit(self) -> int:
        return 1 << (8 * self.bytes - 1) if self.signed else 0

    def power_of_two(self, exponent: int) -> int:
        return (exponent + self.bias) << self.mantissa_bits

    def encode(self, numbers: Array) -> Array:
        """The bit patterns of the nearest numbers."""
        least = 2.0**-self.bias if not self.mantissa_bits else -np.inf  # such a type has no zero
        with np.errstate(over="ignore"):
            return np.maximum(numbers, least).astype(np.float32).astype(dtype_named(self.numpy_name)).view(self.dtype)

    def decode(self, patterns: Array, factor: float = 1.0) -> Array:
        """The float32 values of bit patterns, times a power of two."""
        if self.bytes == 1:
            with np.errstate(over="ignore"):
                table: Array = (_BYTE_VALUES[self.name] * factor).astype(np.float32)
            return table.take(patterns)
        if self.name == "bf16":
            values = np.left_shift(patterns, 16, dtype=np.uint32).view(np.float32)
        else:
            values = patterns.view(f"<f{self.bytes}").astype(np.float32, copy=False)
        result: Array = values if factor == 1 else values * np.float32(factor)
        return result


def float_steps(kind: FloatType, values: Array) -> Array:
    return np.asarray(np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, 1 - kind.bias) - kind.mantissa_bits))


def _ue4m3(byte: int) -> float:
    exponent, mantissa = byte >> 3 & 15, byte & 7
    if byte == 0x7F:
        return 0.0
    return (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9


_BYTE_VALUES = {
    "e8m0": np.array([2.0 ** (byte - 127) for byte in range(256)]),
    "ue4m3": np.array([_ue4m3(byte) for byte in range(256)]),
}

FLOAT_TYPES = {
    each.name: each
    for each in (
        FloatType("f32", "float32", 4, 23, 127, True, range(-100, 101), 0x7F7FFFFF),
        FloatType("f16", "float16", 2, 10, 15, True, range(-14, 16), 0x7BFF, has_subnormals=True),
        FloatType("bf16", "bfloat16", 2, 7, 127, True, range(-100, 101), 0x7F7F),
        FloatType("e8m0", "float8_e8m0fnu", 1, 0, 127, False, range(-113, 114), 252),
        FloatType("ue4m3", "float8_e4m3fn", 1, 3, 7, False, range(-6, 9), 0x7E, has_subnormals=True),
    )
}


@dataclass(frozen=True)
class Arithmetic:
    """What it takes to compute one weight of a format from its scale."""

    roundings: int  # each of at most one unit of rounding times the envelope
    # The largest code, if it multiplies a number that may be finer than fp16's smallest step. Else 0.
    magnifier: float = 0

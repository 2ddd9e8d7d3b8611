"""The operands of a weight's formula, and what their stored patterns stand for."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...arrays import Array, dtype_named
from ..floats import FLOAT_TYPES, FloatType
from .expressions import Expression

# weight = (code − zero) · (scale · outer_scale ÷ outer_divisor + outer_offset) + bias, without those that are absent.
CODE, ZERO, SCALE, BIAS = "code", "zero", "scale", "bias"
OUTER_SCALE, OUTER_DIVISOR, OUTER_OFFSET = OUTER = ("outer_scale", "outer_divisor", "outer_offset")
OPERANDS = (CODE, ZERO, SCALE, *OUTER, BIAS)

UNSIGNED, SIGNED = "uint", "int"
# The types that a scale can have, by their names in NumPy and ml_dtypes.
SCALE_TYPES = {
    "float32": FLOAT_TYPES["f32"],
    "float16": FLOAT_TYPES["f16"],
    "bfloat16": FLOAT_TYPES["bf16"],
    "float8_e4m3fn": replace(FLOAT_TYPES["ue4m3"], name="e4m3", signed=True),
    "float8_e8m0fnu": replace(FLOAT_TYPES["e8m0"], exponents=FLOAT_TYPES["f32"].exponents),
}


@dataclass(frozen=True)
class Place:
    tensor: str
    orders: tuple[tuple[Expression, str], ...]  # the first whose condition holds is the one
    transposed: bool = False


@dataclass(frozen=True)
class Operand:
    """A grid with one entry for each block of `per` rows and columns. None is all of them."""

    name: str
    place: Place | None  # a constant has none
    bits: int
    kind: str = UNSIGNED  # or SIGNED, or the name of a float type
    per: tuple[int | None, int | None] = (1, 1)
    add: int = 0
    table: tuple[float, ...] | None = None
    table_tensor: str | None = None  # which holds the table in each weight
    reserved: tuple[int, ...] = ()  # patterns on which real libraries disagree
    always: int | None = None  # the value of every entry
    may_be_negative: bool = False  # of a float
    divisor: int = 1  # of an integer code, whose table then holds the quotients
    samples: tuple[float, ...] = ()  # of a float zero point, which has too many values to list: those of fixtures

    @property
    def label(self) -> str:
        return f"`{self.place.tensor}`" if self.place else f"the {self.name}"

    @property
    def is_integer(self) -> bool:
        return self.kind in (UNSIGNED, SIGNED) and self.table is None

    @property
    def pattern_dtype(self) -> str:
        return f"<u{-(-self.bits // 8)}"

    @cached_property
    def float_type(self) -> FloatType:
        """Of a scale or a bias, with the signs that fixtures give it."""
        return replace(SCALE_TYPES[self.kind], signed=self.may_be_negative)

    @cached_property
    def meanings(self) -> Array:
        """The float32 value of each pattern, for eight bits or fewer."""
        patterns = np.arange(1 << self.bits)
        if self.table:
            return np.array(self.table, np.float32)
        if self.kind == SIGNED:
            patterns[len(patterns) // 2 :] -= len(patterns)
        if self.is_integer:
            return (patterns + self.add).astype(np.float32)
        with np.errstate(invalid="ignore"):
            return patterns.astype(np.uint8).view(dtype_named(self.kind)).astype(np.float32)

    @cached_property
    def allowed(self) -> Array:
        """The patterns that every library agrees on."""
        if self.samples:
            return np.unique(self.patterns(np.array(self.samples)))
        is_allowed = np.isfinite(self.meanings) if self.always is None else self.meanings == self.always
        is_allowed[list(self.reserved)] = False
        return np.flatnonzero(is_allowed).astype(np.uint8)

    @cached_property
    def ladder(self) -> Array:
        """The values of those, from the least."""
        return np.unique(self.numbers(self.allowed)).astype(np.float64)

    def numbers(self, patterns: Array) -> Array:
        """A new float32 array."""
        if self.bits > 8:
            return np.ascontiguousarray(patterns).view(dtype_named(self.kind)).astype(np.float32)
        if self.is_integer and not self.add and (self.kind == UNSIGNED or self.bits == 8):
            return patterns.view(np.int8 if self.kind == SIGNED else np.uint8).astype(np.float32)
        return self.meanings.take(patterns)

    def patterns(self, numbers: Array) -> Array:
        """Those whose values are nearest."""
        if self.bits > 8:
            with np.errstate(over="ignore"):
                return np.asarray(numbers, np.float32).astype(dtype_named(self.kind)).view(self.pattern_dtype)
        ranked = self.allowed[np.argsort(self.meanings[self.allowed], kind="stable")]
        values = self.meanings[ranked].astype(np.float64)
        return np.asarray(ranked[np.searchsorted((values[:-1] + values[1:]) / 2, numbers)])

"""Where each entry of a grid lies in its tensor: the digits of its position, most significant first."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...arrays import Array, Shape, round_up
from ...errors import ContractError
from . import streams
from .expressions import Variables, evaluate
from .tensor import Tensor

# What fixtures have in padding. It is a finite number that is not zero, in any type and width.
_POISON = 0x4B4B4B4B
_DIGIT = re.compile(r"(~?)([rc])(?:/(\w+))?(?:%(\w+))?")
_MOST_DIGITS, _LARGEST_TILE = 16, 4096


@dataclass(frozen=True)
class Digit:
    """`(index // divisor) % modulus` of a grid's row or column. Without a modulus it runs as far as it has to."""

    axis: str
    divisor: int = 1
    modulus: int | None = None
    is_reversed: bool = False

    def __str__(self) -> str:
        text = f"~{self.axis}" if self.is_reversed else self.axis
        if self.divisor > 1:
            text += f"/{self.divisor}"
        return f"{text}%{self.modulus}" if self.modulus else text


@dataclass(frozen=True)
class Order:
    digits: tuple[Digit, ...]
    line_digits: int = 0  # the first so many number the lines, each of which starts on a word
    transposed: bool = False  # a line's words run down a column of the tensor

    def __str__(self) -> str:
        words = list(map(str, self.digits))
        if self.line_digits:
            words.insert(self.line_digits, "|")
        return " ".join(words)

    def tile(self, axis: str) -> int:
        """After so many rows or columns of the grid, the pattern repeats."""
        return max(digit.divisor for digit in self.digits if digit.axis == axis)


def parse_order(text: str, transposed: bool, variables: Variables) -> Order:
    lines, bar, _ = text.partition("|")
    digits = []
    for word in text.replace("|", " ", 1).split():
        match = _DIGIT.fullmatch(word)
        if not match:
            raise ContractError(f"order {text!r}: {word!r} is not a digit such as r, c/8, c/8%4 or ~c%2")
        divisor, modulus = (evaluate(each, variables) if each else None for each in match.groups()[2:])
        if not all(each is None or 0 < each <= _LARGEST_TILE for each in (divisor, modulus)):
            raise ContractError(f"order {text!r}: the numbers of {word!r} must be from 1 to {_LARGEST_TILE}")
        digits.append(Digit(match[2], divisor or 1, modulus, bool(match[1])))
    if len(digits) > _MOST_DIGITS:
        raise ContractError(f"order {text!r}: it may have at most {_MOST_DIGITS} digits")
    for axis in "rc":
        own = sorted((digit for digit in digits if digit.axis == axis), key=_significance)
        is_chain = all(low.divisor * (low.modulus or 0) == high.divisor for high, low in pairwise(own))
        if not own or not is_chain or own[0].modulus or own[-1].divisor > 1:
            raise ContractError(
                f"order {text!r}: the digits of {axis} must take it apart with no gap or overlap, as {axis}/8 "
                f"{axis}/2%4 {axis}%2 do"
            )
    return Order(tuple(digits), len(lines.split()) if bar else 0, transposed)


def _significance(digit: Digit) -> tuple[bool, int, bool]:
    return digit.axis != "r", -digit.divisor, digit.modulus is not None


@dataclass(frozen=True)
class Placement:
    """One grid of unsigned patterns in one tensor."""

    order: Order
    grid: Shape
    bits: int
    tensor: Tensor

    @cached_property
    def _padded(self) -> Shape:
        return round_up(self.grid[0], self.order.tile("r")), round_up(self.grid[1], self.order.tile("c"))

    @cached_property
    def _sizes(self) -> list[int]:
        """Of the digits, as they are stored."""
        padded = dict(zip("rc", self._padded, strict=True))
        return [digit.modulus or padded[digit.axis] // digit.divisor for digit in self.order.digits]

    @cached_property
    def _in_grid_order(self) -> list[int]:
        digits = self.order.digits
        return sorted(range(len(digits)), key=lambda index: _significance(digits[index]))

    @cached_property
    def _directions(self) -> tuple[slice, ...]:
        return tuple(slice(None, None, -1 if digit.is_reversed else 1) for digit in self.order.digits)

    @cached_property
    def _lines(self) -> Shape:
        """How many there are, and the entries of each."""
        return math.prod(self._sizes[: self.order.line_digits]), math.prod(self._sizes[self.order.line_digits :])

    @cached_property
    def _line_bytes(self) -> int:
        return round_up(math.ceil(self._lines[1] * self.bits / 8), self.tensor.numpy_dtype.itemsize)

    @property
    def has_padding(self) -> bool:
        return math.prod(self.grid) * self.bits < 8 * self.tensor.bytes

    @property
    def fits(self) -> bool:
        return self._lines[0] * self._line_bytes == self.tensor.bytes

    def check(self) -> None:
        if not self.fits:
            needed = self._lines[0] * self._line_bytes
            raise ContractError(
                f"a grid of {list(self.grid)} with {self.bits} bits in the order {str(self.order)!r} takes {needed} "
                f"bytes, but the tensor {self.tensor} has {self.tensor.bytes}"
            )

    def _stored(self, array: Array) -> Array:
        """A view with one axis for each digit, as they come in the grid."""
        return array.reshape(self._sizes)[self._directions].transpose(self._in_grid_order)

    def read(self, array: Array) -> Array:
        count, length = self._lines
        words = array.reshape(-1).view(f"<u{array.itemsize}")
        lines = words.reshape(-1, count).T if self.order.transposed else words.reshape(count, -1)
        values = streams.unpack(np.ascontiguousarray(lines).view(np.uint8), self.bits)[:, :length]
        return self._stored(values).reshape(self._padded)[: self.grid[0], : self.grid[1]]

    def repeated(self, array: Array, axis: str, other: "Placement") -> Array:
        """The tensor of a grid that repeats this one along an axis, or stops sooner. No word may be cut by either."""
        top = self.order.digits.index(min((each for each in self.order.digits if each.axis == axis), key=_significance))
        words = array.reshape(-1).view(f"<u{array.itemsize}")
        lines = words.reshape(-1, self._lines[0]).T if self.order.transposed else words
        runs = lines.reshape(math.prod(self._sizes[:top]), -1)
        length = math.prod(other.tensor.shape) // len(runs)
        longer = np.tile(runs, math.ceil(length / runs.shape[1]))[:, :length]
        stored = longer.reshape(other._lines[0], -1).T if self.order.transposed else longer
        return np.ascontiguousarray(stored).view(array.dtype).reshape(other.tensor.shape)

    def write(self, patterns: Array, padding: int | None = None) -> Array:
        count, length = self._lines
        dtype, padding = f"<u{math.ceil(self.bits / 8)}", (_POISON if padding is None else padding) % (1 << self.bits)
        if self._padded != self.grid:
            padded = np.full(self._padded, padding, dtype)
            padded[: self.grid[0], : self.grid[1]] = patterns
            patterns = padded
        values = np.empty((count, length), dtype)
        target = self._stored(values)
        target[...] = patterns.reshape(target.shape)
        if spare := math.ceil(8 * self._line_bytes / self.bits) - length:
            values = np.hstack([values, np.full((count, spare), padding, dtype)])
        words = streams.pack(values, self.bits, self._line_bytes).view(f"<u{self.tensor.numpy_dtype.itemsize}")
        stored = np.ascontiguousarray(words.T if self.order.transposed else words)
        return stored.view(self.tensor.numpy_dtype).reshape(self.tensor.shape)

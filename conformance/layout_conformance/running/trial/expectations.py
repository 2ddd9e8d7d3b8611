"""What an answer is held to: the same bytes, or numbers within a bound. approximation.py has the third kind."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array, Arrays, Bytes
from contract_fixtures.suite import tolerance


class Expectation:
    """An answer beside what was expected of it."""

    expected: Array
    found: Array
    allowed: Array
    is_whole = True  # whether the answer has the right size, so that it can be looked into

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.found, self.expected, self.allowed)

    @property
    def holds(self) -> bool:
        return self.is_whole and not self.wrong.any()

    @property
    def is_wrong_only_as_a_whole(self) -> bool:
        """Whether an average or a count fails, and no single value. Another size may then pass by chance."""
        return False

    @property
    def shares(self) -> Array:
        """Each element's error as a share of its bound."""
        return tolerance.share(self.found, self.expected, self.allowed)

    @property
    def share(self) -> float | None:
        """The largest, if the answer need not be exact."""
        return float(self.shares.max())

    def summary(self) -> str:
        raise NotImplementedError


@dataclass(eq=False)
class WithinBound(Expectation):
    expected: Array
    found: Array
    allowed: Array
    symbol: str  # what a message calls the numbers

    def summary(self) -> str:
        at = tuple(int(index) for index in np.unravel_index(self.wrong.argmax(), self.wrong.shape))
        count = f"{np.count_nonzero(self.wrong)} of {self.wrong.size}"
        expected = f"{self.expected[at]:.7g} ± {self.allowed[at]:.2g}"
        return f"{count} values are wrong; {self.symbol}{list(at)} is {self.found[at]:.7g}, not {expected}"


class SameBytes(Expectation):
    share = None

    def __init__(self, expected: Bytes, found: Bytes) -> None:
        self.expected = expected
        self.found = found
        self.allowed = np.broadcast_to(0.0, expected.shape)
        self.is_whole = found.shape == expected.shape

    @cached_property
    def wrong(self) -> Array:
        return np.asarray(self.found != self.expected) if self.is_whole else np.ones(self.expected.shape, bool)

    @property
    def shares(self) -> Array:
        """A wrong byte is infinitely far off."""
        return np.where(self.wrong, np.inf, 0.0)

    def summary(self) -> str:
        if not self.is_whole:
            return f"{self.found.size} bytes came back, not {self.expected.size}"
        at = int(self.wrong.argmax())
        count = f"{np.count_nonzero(self.wrong)} of {self.wrong.size}"
        return f"{count} bytes differ; byte {at} is 0x{self.found[at]:02X}, not 0x{self.expected[at]:02X}"


@dataclass(eq=False)
class NoWeight(Expectation):
    """What came back is not a weight of the format and shape that were asked for."""

    expected: Array
    results: Arrays
    reason: str
    is_whole = False

    def summary(self) -> str:
        return self.reason

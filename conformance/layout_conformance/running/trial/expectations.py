"""The four expectations: the same bytes, numbers within a bound, bytes that decode to some values, and a refusal.

The first three hold an answer beside what was expected of it, and have `holds`, `share` and `summary()`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.formats.blocks import codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.quantizer_inputs import quantizer_bounds, reserved_codes, rms_bounds
from contract_fixtures.suite.revisions import in_revision
from contract_fixtures.suite.tolerance import RMS_ALLOWED

from ...subjects.base import Refused, SubjectError, Unavailable, Unsupported, Violation
from .case import PASSED, Diagnosis, Verdict


@dataclass(frozen=True, eq=False)
class SameBytes:
    """Length included."""

    expected: Bytes
    found: Bytes
    allowed = None
    share = None

    @property
    def is_whole(self) -> bool:
        return self.found.shape == self.expected.shape

    @cached_property
    def wrong(self) -> Array:
        differs: Array = self.found != self.expected if self.is_whole else np.ones(self.expected.shape, bool)
        return differs

    @property
    def holds(self) -> bool:
        return not self.wrong.any()

    @property
    def shares(self) -> Array:
        """A wrong byte is infinitely far off."""
        return np.where(self.wrong, np.inf, 0.0)

    def summary(self) -> str:
        if not self.is_whole:
            return f"{self.found.size} bytes came back, not {self.expected.size}"
        at, count = int(self.wrong.argmax()), f"{np.count_nonzero(self.wrong)} of {self.wrong.size}"
        return f"{count} bytes differ; byte {at} is 0x{self.found[at]:02X}, not 0x{self.expected[at]:02X}"


@dataclass(frozen=True, eq=False)
class WithinBound:
    expected: Array
    found: Array
    allowed: Array
    symbol: str  # what a message calls the numbers
    is_whole = True  # a transport refuses numbers of another shape

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.found, self.expected, self.allowed)

    @property
    def holds(self) -> bool:
        return not self.wrong.any()

    @property
    def shares(self) -> Array:
        """Each element's error as a share of its bound."""
        return tolerance.share(self.found, self.expected, self.allowed)

    @property
    def share(self) -> float:
        return float(self.shares.max())

    def summary(self) -> str:
        at = tuple(int(index) for index in np.unravel_index(self.wrong.argmax(), self.wrong.shape))
        count = f"{np.count_nonzero(self.wrong)} of {self.wrong.size}"
        found, expected = f"{self.found[at]:.7g}", f"{self.expected[at]:.7g} ± {self.allowed[at]:.2g}"
        return f"{count} values are wrong; {self.symbol}{list(at)} is {found}, not {expected}"


@dataclass(frozen=True, eq=False)
class DecodesTo:
    """Bytes that the kit decodes to `values`, within the format's own rounding."""

    format: BlockFormat
    values: Array  # [out, in]
    data: Bytes
    revision: int

    @property
    def size(self) -> int:
        return self.format.size((len(self.values), self.values.shape[1]))

    @property
    def is_whole(self) -> bool:
        return self.data.size == self.size and self.values.shape[1] % self.format.elements == 0

    @property
    def blocks(self) -> Bytes:
        return self.data.reshape(-1, self.format.bytes)

    @cached_property
    def decoded(self) -> Array:
        return codec.decode(self.format, self.blocks).reshape(self.values.shape)

    @cached_property
    def allowed(self) -> Array:
        return quantizer_bounds(self.format, self.values, self.revision)

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.decoded, self.values, self.allowed)

    @cached_property
    def reserved(self) -> Array:
        return reserved_codes(self.format, self.blocks, self.revision)

    @property
    def is_near(self) -> bool:
        return self.is_whole and not self.wrong.any()

    @property
    def holds(self) -> bool:
        return self.is_near and not self.reserved.any()

    @property
    def share(self) -> float:
        return float(tolerance.share(self.decoded, self.values, self.allowed).max())

    def summary(self) -> str:
        if not self.is_whole:
            return f"{self.data.size} bytes came back, not {self.size}"
        if self.is_near:
            block, element = divmod(int(self.reserved.argmax()), self.format.elements)
            count = f"{self.reserved.sum()} of {self.values.size}"
            return f"{count} codes are reserved, such as block {block}, element {element}"
        return self._far_summary()

    def _far_summary(self) -> str:
        row, column = at = divmod(int(self.wrong.argmax()), self.values.shape[1])
        block, element = divmod(column, self.format.elements)
        return (
            f"{np.count_nonzero(self.wrong)} of {self.wrong.size} values are wrong; W[{row}, {column}] (block {block}, "
            f"element {element}) decodes to {self.decoded[at]:.7g}, not {self.values[at]:.7g} ± {self.allowed[at]:.2g}"
        )


@dataclass(frozen=True, eq=False)
class DecodesToOnAverage(DecodesTo):
    """Judged by each row's RMS error, since a good quantizer may give up an outlier to get the rest nearer."""

    @cached_property
    def _shares(self) -> Array:
        with np.errstate(all="ignore"):
            errors = np.sqrt(np.mean((self.decoded.astype(np.float64) - self.values) ** 2, axis=1))
        return tolerance.share(errors, np.zeros_like(errors), rms_bounds(self.format, self.values, self.revision))

    @property
    def is_near(self) -> bool:
        return self.is_whole and self.share <= 1

    @property
    def share(self) -> float:
        return float(self._shares.max())

    def _far_summary(self) -> str:
        over = self.share * in_revision(RMS_ALLOWED, self.revision)
        return (
            f"the RMS error of row {self._shares.argmax()} is {over:.3g} times that of plain rounding to the nearest "
            "code; look for rounding down, or a scale that is too large or too small"
        )


def expect_refusal(attempt: Callable[[], object], what: str) -> Verdict:
    try:
        attempt()
    except Refused:
        return PASSED
    except (Unavailable, Unsupported):
        raise
    except Violation as violation:
        if violation.fault != "wrong-tensors":  # which is all that a bad input can be answered with
            raise
    except SubjectError as error:
        diagnosis = Diagnosis("no-refusal", f"breaks on {what}, instead of refusing it")
        return Verdict("failed", str(error), diagnosis, is_crash=True)
    return Verdict("failed", diagnosis=Diagnosis("no-refusal", f"accepts {what}"))

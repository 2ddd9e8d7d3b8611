"""The one judge of whatever writes a weight: its values come as near to some others as the format's steps allow."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, spread
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.floats import float_steps
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.plans.quantize import CONSTANT, NATURAL, SPANNING
from contract_fixtures.suite.revisions import RESERVED_CODES_FAIL_SINCE, UNUSED_CODES_FAIL_SINCE, in_revision
from contract_fixtures.suite.steps import (
    PlainRounding,
    grouping,
    plain_row_errors,
    row_rms,
    spanning_bounds,
    usable_codes,
)

from .expectations import Expectation

REQUANTIZED = "requantized"  # the grade of natural values that are another format's, and so lie on a grid

_RUN = 32
_ENOUGH_FOR_AN_AVERAGE = 512
_SHARE_OF_THE_VALUES = 0.75  # with two to four codes, zeros would be within a step
_AT_A_CODE = 1 / 8  # of a step. No rounding of an ordinary scale moves such a value to another code.
_ENOUGH_AT_A_CODE = 8


@dataclass(eq=False)
class Approximates(Expectation):
    written: PackedWeight
    expected: Array  # [out, in]
    revision: int
    grade: str = "wide"  # what is known of the values; see suite/plans/quantize.py
    exact: Array | None = None  # where nothing may be lost
    minds_reserved: bool = True  # or it only moves codes, whichever they are
    needs_every_code: bool = False  # whether the values are spread over all codes, under ordinary scales

    def __post_init__(self) -> None:
        self.format = self.written.contract.format(self.written.format)
        self.found = self.written.decode()
        self.is_all_exact = self.exact is not None and bool(self.exact.all())
        self.allowed = np.zeros(self.expected.shape) if self.is_all_exact else self._bounds()

    def _bounds(self) -> Array:
        if self.grade == SPANNING and isinstance(self.format, BlockFormat):
            return spanning_bounds(self.format, self.expected, self.revision)
        allowed = in_revision(tolerance.STEPS_ALLOWED, self.revision) * self._steps
        return allowed if self.exact is None else np.where(self.exact, 0, allowed)

    @property
    def is_on_average(self) -> bool:
        """Whether no single value counts, since a good quantizer may give up an outlier to get the rest nearer."""
        return self.grade in (NATURAL, REQUANTIZED)

    @cached_property
    def grids(self) -> Grids | None:
        if not isinstance(self.format, TensorFormat):
            return None
        stored = self.format.in_layout(self.written.contract.layout(self.written.layout))
        return stored.unpack(self.written.arrays, self.written.shape)

    @cached_property
    def canonical(self) -> PackedWeight:
        return self.written.to_layout(self.format.canonical_layout)

    @cached_property
    def plain(self) -> PlainRounding:
        index = self.written.arrays.get(self.grids.format.group_index or "") if self.grids else None
        return PlainRounding(grouping(self.format, self.written.shape, index, finest=self.is_on_average), self.expected)

    @cached_property
    def _steps(self) -> Array:
        return float_steps(self.format.scale_type, self.expected) if self.format.is_float else self.plain.steps

    @cached_property
    def reserved(self) -> dict[str, Array]:
        """By the words for it, the elements that depend on a pattern which the contract leaves unspecified."""
        format = self.format
        found = {}
        if self.grids:
            for name, where in self.grids.reserved().items():
                operand = self.grids.format.operands[name]
                found[f"{name} of {operand.reserved[0]} in {operand.label}"] = where
        elif isinstance(format, BlockFormat) and format.codes and format.codes.reserved:
            blocks = self.canonical.data.reshape(-1, format.bytes)
            has_scale = spread(format.scale.read(blocks) != 0, format.elements)  # under zero, no code matters
            where = np.isin(format.codes.packing.read(blocks), format.codes.reserved) & has_scale
            code = format.codes.reserved[0]
            found[f"code of {code}, for {format.codes.meanings[code]:g}"] = where.reshape(self.written.shape)
        counts = self.minds_reserved and (self.grids or self.revision >= RESERVED_CODES_FAIL_SINCE)
        return {words: where for words, where in found.items() if counts and where.any()}

    @cached_property
    def wrong_sum(self) -> str | None:
        """The words for the first derived field that does not follow from its block's scale and codes."""
        if not isinstance(self.format, BlockFormat) or not self.format.sums:
            return None
        blocks = self.canonical.data.reshape(-1, self.format.bytes)
        for sums, where in self.format.wrong_sums(blocks).items():
            block, run = np.argwhere(where)[0]
            found = sums.read(blocks)[block, run]
            right = sums.read(self.format.with_sums(blocks))[block, run]
            return f"{found:g} in `{sums.field.name}` of block {block}, where {sums.words} is {right:g}"
        return None

    @cached_property
    def unused_code(self) -> str | None:
        """The words for a code that many values are at, under the stored scales, and that none of them got."""
        format = self.format
        if not self.needs_every_code or format.is_float or self.revision < UNUSED_CODES_FAIL_SINCE:
            return None
        ladder = usable_codes(format)
        terms = format.terms(self.canonical.arrays, self.written.shape)
        ideal = terms.ideal_values(self.expected)
        nearest = np.searchsorted((ladder[:-1] + ladder[1:]) / 2, ideal)
        is_at = np.abs(ideal - ladder[nearest]) < _AT_A_CODE * np.gradient(ladder)[nearest]
        wanted = np.bincount(nearest[is_at], minlength=len(ladder))
        given = np.bincount(nearest[is_at & (terms.values == ladder[nearest])], minlength=len(ladder))
        for code in np.flatnonzero((wanted >= _ENOUGH_AT_A_CODE) & (given == 0)):
            return f"{wanted[code]} values call for the code of {ladder[code]:g} under their scales, and none has it"
        return None

    def _against_plain(self, errors: Array) -> tuple[str, float]:
        """The words for an RMS error, and that error as a multiple of plain rounding's."""
        if self.grade == NATURAL and not self.grids:
            ratios = tolerance.share(
                row_rms(errors), np.zeros(len(errors)), plain_row_errors(self.format, self.expected)
            )
            return f"the RMS error of row {ratios.argmax()}", float(ratios.max())
        # Plain rounding may hit a grid of values by luck, which no quantizer can be asked to do.
        without_luck = _rms(self.plain.steps) / math.sqrt(12) if self.grade == REQUANTIZED else 0.0
        return "the RMS error", _rms(errors) / max(_rms(self.plain.errors), without_luck)

    @cached_property
    def _averages(self) -> dict[str, float]:
        """Each RMS error as a share of what is allowed, by the words for it."""
        if self.grade in (SPANNING, CONSTANT) or self.is_all_exact or self.format.is_float or self.expected.size < _RUN:
            return {}
        rms_allowed = in_revision(tolerance.RMS_ALLOWED, self.revision)
        with np.errstate(all="ignore"):
            errors = self.found.astype(np.float64) - self.expected
            if self.is_on_average:
                what, ratio = self._against_plain(errors)
                return {f"{what} is {ratio:.3g} times that of plain rounding to the nearest code": ratio / rms_allowed}
            steps = (errors / self._steps).reshape(-1)
            worst = float(row_rms(steps[: len(steps) // _RUN * _RUN].reshape(-1, _RUN)).max())
        words = f"some {_RUN} neighbours are {worst:.3g} steps off, as a root mean square"
        shares = {words: worst / in_revision(tolerance.RUN_RMS_ALLOWED, self.revision)}
        if len(steps) >= _ENOUGH_FOR_AN_AVERAGE and self.expected.any():
            words = f"the values are {_rms(steps):.3g} steps off, as a root mean square, and plain rounding leaves 0.29"
            shares[words] = _rms(steps) / in_revision(tolerance.WHOLE_RMS_ALLOWED, self.revision)
            lost = _rms(errors) / _rms(self.expected)
            plain = rms_allowed * _rms(self.plain.errors) / _rms(self.expected)
            shares[f"the RMS error is {lost:.0%} of the values' own size"] = lost / max(_SHARE_OF_THE_VALUES, plain)
        return shares

    @property
    def is_near(self) -> bool:
        return (self.is_on_average or not self.wrong.any()) and all(share <= 1 for share in self._averages.values())

    @property
    def holds(self) -> bool:
        return self.is_near and not (self.reserved or self.wrong_sum or self.unused_code)

    @property
    def is_wrong_only_as_a_whole(self) -> bool:
        return not (self.holds or self.wrong.any() or self.reserved or self.wrong_sum)

    @property
    def share(self) -> float | None:
        own = [] if self.is_on_average else [self.shares.max()]
        shares = np.nan_to_num([*own, *self._averages.values()], nan=np.inf, posinf=np.inf)
        return None if self.is_all_exact else float(shares.max(initial=0))

    def summary(self) -> str:
        if self.is_near and self.wrong_sum:
            return f"it holds {self.wrong_sum}"
        if self.is_near and self.unused_code:
            return self.unused_code
        if self.is_near:
            return f"it holds a {next(iter(self.reserved))}, which the contract leaves unspecified"
        if self.is_on_average or not self.wrong.any():
            return next(words for words, share in self._averages.items() if not share <= 1)
        at = divmod(int(self.wrong.argmax()), self.expected.shape[1])
        margin = f" ± {self.allowed[at]:.2g}" if self.allowed[at] else ""
        return (
            f"{np.count_nonzero(self.wrong)} of {self.wrong.size} values are wrong; W{list(at)} decodes to "
            f"{self.found[at]:.9g}, not {self.expected[at]:.9g}{margin}"
        )


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))

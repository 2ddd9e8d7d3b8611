"""The expectation that a weight comes as near to some values as its format's steps allow."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.quantizer_inputs import reserved_codes
from contract_fixtures.suite.revisions import in_revision
from contract_fixtures.suite.steps import PlainRounding, float_steps, grouping

_RUN = 32
_ENOUGH_FOR_AN_AVERAGE = 512
_SHARE_OF_THE_VALUES = 0.75  # with two to four codes, zeros would be within a step
# What is averaged besides each element's own error: steps, the plainest quantizer's error in its place, or nothing.
IN_STEPS, AGAINST_PLAIN, NOTHING = "steps", "plain", "nothing"


@dataclass(frozen=True, eq=False)
class Approximates:
    answer: PackedWeight
    values: Array  # [out, in]
    revision: int
    average: str = IN_STEPS
    exact: Array | None = None  # where nothing may be lost
    is_requantized: bool = False  # the values are another format's, and so lie on a grid

    @property
    def format(self) -> AnyFormat:
        return self.answer.contract.format(self.answer.format)

    @cached_property
    def grids(self) -> Grids | None:
        if not isinstance(self.format, TensorFormat):
            return None
        stored = self.format.in_layout(self.answer.contract.layout(self.answer.layout))
        return stored.unpack(self.answer.arrays, self.answer.shape)

    @cached_property
    def decoded(self) -> Array:
        return self.answer.decode()

    @cached_property
    def _plain(self) -> PlainRounding:
        index = self.answer.arrays.get(self.grids.format.group_index or "") if self.grids else None
        groups = grouping(self.format, self.answer.shape, index, finest=self.average == AGAINST_PLAIN)
        return PlainRounding(groups, self.values)

    @property
    def _plain_rms(self) -> float:
        """Plain rounding may hit a grid of values by luck, which no quantizer can be asked to do."""
        without_luck = _rms(self._plain.steps) / math.sqrt(12) if self.is_requantized else 0.0
        return max(_rms(self._plain.errors), without_luck)

    @property
    def is_all_exact(self) -> bool:
        return self.exact is not None and bool(self.exact.all())

    @cached_property
    def _steps(self) -> Array:
        return float_steps(self.format.scale_type, self.values) if self.format.is_float else self._plain.steps

    @cached_property
    def allowed(self) -> Array:
        if self.is_all_exact:
            return np.zeros(self.values.shape)
        allowed = in_revision(tolerance.STEPS_ALLOWED, self.revision) * self._steps
        return allowed if self.exact is None else np.where(self.exact, 0, allowed)

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.decoded, self.values, self.allowed)

    @cached_property
    def reserved(self) -> str | None:
        """What it holds that the contract leaves unspecified."""
        for name, where in (self.grids.reserved() if self.grids else {}).items():
            if where.any() and self.grids:
                operand = self.grids.format.operands[name]
                return f"{name} of {operand.reserved[0]} in {operand.label}"
        if self.grids is None and not isinstance(self.format, TensorFormat):
            blocks = self.answer.to_layout(self.format.canonical_layout).data.reshape(-1, self.format.bytes)
            if self.format.codes and reserved_codes(self.format, blocks, self.revision).any():
                return f"code of {self.format.codes.reserved[0]}"
        return None

    @cached_property
    def _averages(self) -> dict[str, float]:
        """Each RMS error as a share of what is allowed, by the words for it."""
        if self.average == NOTHING or self.is_all_exact or self.format.is_float or self.values.size < _RUN:
            return {}
        with np.errstate(all="ignore"):
            errors = self.decoded.astype(np.float64) - self.values
            if self.average == AGAINST_PLAIN:
                over = _rms(errors) / self._plain_rms
                words = f"the RMS error is {over:.3g} times that of plain rounding to the nearest code"
                return {words: over / in_revision(tolerance.RMS_ALLOWED, self.revision)}
            steps = (errors / self._steps).reshape(-1)
            worst = float(np.sqrt(np.mean(steps[: len(steps) // _RUN * _RUN].reshape(-1, _RUN) ** 2, axis=1)).max())
        words = f"some {_RUN} neighbours are {worst:.3g} steps off, as a root mean square"
        shares = {words: worst / in_revision(tolerance.RUN_RMS_ALLOWED, self.revision)}
        if len(steps) >= _ENOUGH_FOR_AN_AVERAGE and self.values.any():
            words = f"the values are {_rms(steps):.3g} steps off, as a root mean square, and plain rounding leaves 0.29"
            shares[words] = _rms(steps) / in_revision(tolerance.WHOLE_RMS_ALLOWED, self.revision)
            lost = _rms(errors) / _rms(self.values)
            plain = in_revision(tolerance.RMS_ALLOWED, self.revision) * _rms(self._plain.errors) / _rms(self.values)
            shares[f"the RMS error is {lost:.0%} of the values' own size"] = lost / max(_SHARE_OF_THE_VALUES, plain)
        return shares

    @property
    def is_near(self) -> bool:
        return not self.wrong.any() and all(share <= 1 for share in self._averages.values())

    @property
    def holds(self) -> bool:
        if self.average == AGAINST_PLAIN:  # a good quantizer may give up an outlier to get the rest nearer
            return self.reserved is None and self.share <= 1
        return self.reserved is None and self.is_near

    @property
    def share(self) -> float:
        own = [] if self.average == AGAINST_PLAIN else [tolerance.share(self.decoded, self.values, self.allowed).max()]
        return float(np.nan_to_num([*own, *self._averages.values()], nan=np.inf, posinf=np.inf).max())

    def summary(self) -> str:
        if self.wrong.any() and self.average != AGAINST_PLAIN:
            row, column = at = divmod(int(self.wrong.argmax()), self.values.shape[1])
            margin = f" ± {self.allowed[at]:.2g}" if self.allowed[at] else ""
            return (
                f"{np.count_nonzero(self.wrong)} of {self.wrong.size} values are wrong; W[{row}, {column}] decodes to "
                f"{self.decoded[at]:.9g}, not {self.values[at]:.9g}{margin}"
            )
        over = (words for words, share in self._averages.items() if not share <= 1)
        return next(over, f"it holds a {self.reserved}, which the contract leaves unspecified")


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))

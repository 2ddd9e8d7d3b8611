"""Faults of a kernel whose activations are in a declared format: in their scales, and in their rounding.

Each check starts from rows whose groups all have one scale, and changes one thing about them.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.stream import Stream
from contract_fixtures.suite import activations
from contract_fixtures.suite.calls import matrix_call
from contract_fixtures.suite.x_formats import XFormat

from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure, kernel
from ..observe.location import listing
from ..observe.margins import EXACTLY, is_small_beside
from .rounding import is_explained

_BINADES = 12  # by which x is made larger or smaller, to see whether its size is what matters
_FP16_BINADES = 4
_BELOW_THE_PEAK = 0.99
_OUTPUTS_FOR_A_FACTOR = 4  # fewer could fit one by chance
# By the power of x's scale that a result follows: what it gives for a quarter of x, and what was done with the scale.
_WRONG_POWERS = {
    0: ("the same result", "left out, or is an earlier call's"),
    2: ("a result 16 times smaller", "applied twice"),
    -1: ("a result four times larger", "divided by, where it multiplies"),
}
_SCALE_FIX = "Index the scales of x by token and by group as its layout says, and take them from this call."


@dataclass(frozen=True, eq=False)
class EvenRows:
    """A batch like a failing one, with one scale for all its groups."""

    failure: Failure
    format: XFormat
    batch: int

    @cached_property
    def x(self) -> Array:
        codes = activations.lattice(self.batch, self.failure.call.weight.shape[1], Stream("even rows"))
        size = np.abs(self.failure.call.arrays["x"]).max() or 1
        return self.format.exact(codes / np.abs(codes).max(axis=1, keepdims=True) * size)

    def trial(self, x: Array, grade: str = "dense", *, poison: bool = False) -> Trial:
        bench = self.failure.bench
        if bench.spec.is_x_packed and grade == "dense":
            bench = replace(bench, x_writer=partial(bench.packed_x, poison=poison))
        return bench.trial(matrix_call(self.failure.call.weight, grade, x))

    @cached_property
    def holds(self) -> bool:
        return self.trial(self.x).holds

    def factors(self, by_token: bool, by_group: bool) -> Array:
        """Powers of two `[tokens, groups]`, which differ between neighbours along the axes that are asked for."""
        tokens, groups = np.indices(self.format.peaks(self.x).shape)
        return np.asarray(
            np.exp2(-((by_token * tokens * (1 + tokens // 4) + by_group * groups * (1 + groups // 4)) % 4))
        )

    def scaled(self, factors: Array) -> Array:
        return np.asarray(self.x * self.format.spread(factors, self.x.shape[1]), np.float32)


@lru_cache(maxsize=1)  # several checks in a row have this precondition
def in_format(failure: Failure) -> list[EvenRows]:
    format = failure.bench.operands.x_format
    return [EvenRows(each, format, each.trial.first_wrong()[1].batches[0]) for each in kernel(failure) if format]


def right_when_even(failure: Failure) -> list[EvenRows]:
    return [rows for rows in in_format(failure) if rows.holds]


def misapplied_scales(rows: EvenRows) -> Diagnosis | None:
    """The same codes under smaller scales give a result that is smaller by another power of those scales."""
    first = rows.trial(rows.x)
    smaller = rows.trial(rows.x / 4)
    if smaller.holds or not first.found.any():
        return None
    is_calibrated = rows.format.is_calibrated
    for power, (how, verb) in _WRONG_POWERS.items():
        if is_small_beside(smaller.found * 4.0**power - first.found, first.found, EXACTLY):
            message = f"gives {how} for an x four times smaller: "
            if is_calibrated:
                return Diagnosis("input-scale", f"{message}`input_scale` is {verb}")
            return Diagnosis("activation-scale", f"{message}the scale of x is {verb}", {"fix": _SCALE_FIX})
    return None


def signed_peak(rows: EvenRows) -> Diagnosis | None:
    sizes = np.abs(rows.x)
    if rows.trial(-sizes).holds or not rows.trial(sizes).holds:
        return None
    if not rows.trial(rows.format.exact(np.where(rows.x < sizes.max() * _BELOW_THE_PEAK, -sizes, sizes))).holds:
        return None  # its peaks are positive, so the signs themselves are at fault
    message = "takes the scale of x from its greatest value, not its greatest size: it is wrong if no peak is positive"
    return Diagnosis("activation-scale", message)


def factor_for_each_token(rows: EvenRows) -> Diagnosis | None:
    """All scales are alike, and still the tokens' results are the right ones times factors that differ."""
    trial = rows.trial(rows.x)
    expected = trial.answer.expected
    is_wrong = np.any(trial.answer.wrong, axis=1)
    if is_wrong.all() or not is_wrong.any() or expected.shape[1] < _OUTPUTS_FOR_A_FACTOR:
        return None
    factors = (trial.found * expected).sum(axis=1, keepdims=True) / (expected * expected).sum(axis=1, keepdims=True)
    if not factors.all() or not is_explained(trial.found, factors * expected, expected):
        return None
    message = f"gives token{listing(is_wrong)} of {len(is_wrong)} a scale that no token has, though all have the same"
    return Diagnosis("activation-scale", message, {"fix": _SCALE_FIX})


def routed_scales(failure: Failure) -> Diagnosis | None:
    """Each expert is right alone, and so are all of them once the groups of x have one scale."""
    format = failure.bench.operands.x_format
    if format is None:
        return None
    even = EvenRows(failure, format, len(failure.call.arrays["x"])).x
    if not failure.bench.trial(replace(failure.call, probe=None).with_x(even)).holds:
        return None
    message = "gives routed tokens the scales of others: it is right with one expert, or if all scales of x are alike"
    return Diagnosis("activation-scale", message, {"fix": "Gather or sort the scales of x as its codes are."})


def limit_on_scale(rows: EvenRows) -> Diagnosis | None:
    """The same codes are right under larger scales, or under smaller ones."""
    bench = rows.failure.bench
    call = replace(rows.failure.call, probe=None)
    x = call.arrays["x"]
    most = _FP16_BINADES if bench.accuracy.has_f16 else _BINADES
    for side, limit in ((1, "floor"), (-1, "ceiling")):

        def holds_at(binades: int, side: int = side) -> bool:
            return bench.trial(call.with_x(np.ldexp(x, side * binades))).holds

        if np.isfinite(rows.failure.trial.found).all() and holds_at(most):
            factor = 2 ** bisect_left(range(most), True, lo=1, key=holds_at)
            how = f"{factor} times {'larger' if side > 0 else 'smaller'}"
            message = (
                f"has a {limit} on the scale of x: it is wrong at a peak of {np.abs(x).max():.3g}, and right {how}"
            )
            return Diagnosis("activation-range", message)
    return None


def misplaced_scales(rows: EvenRows) -> Diagnosis | None:
    """It is right while all scales are alike, and wrong when they differ."""
    factors = rows.factors(by_token=True, by_group=True)
    trial = rows.trial(rows.scaled(factors))
    if trial.holds:
        return None
    guesses = {
        "takes the scales of x transposed": (factors.T.reshape(factors.shape), factors.reshape(factors.shape[::-1]).T),
        "gives every token the scales of the first": (np.broadcast_to(factors[:1], factors.shape),),
        "gives every group of x the scale of its token's first": (np.broadcast_to(factors[:, :1], factors.shape),),
    }
    values = trial.call.weight.decode().astype(np.float64)
    for words, others in guesses.items():
        if any(is_explained(trial.found, rows.scaled(other) @ values.T, trial.answer.expected) for other in others):
            return Diagnosis("activation-scale", words, {"fix": _SCALE_FIX})
    whose = [
        noun
        for noun, by_token in (("token", True), ("group", False))
        if not rows.trial(rows.scaled(rows.factors(by_token, not by_token))).holds
    ]
    message = (
        f"gives some groups of x the scale of another {' and '.join(whose) or 'place'}: it is right if all are alike"
    )
    return Diagnosis("activation-scale", message, {"fix": _SCALE_FIX})


def padding_of_scales(rows: EvenRows) -> Diagnosis | None:
    if not rows.failure.bench.spec.is_x_packed or rows.trial(rows.x, poison=True).holds:
        return None
    message = "takes the padding of x's scales for data: it is right only if that holds an ordinary scale"
    return Diagnosis("activation-scale", message, {"fix": "Mask the scales past the last token and the last group."})


def wrong_rounding(rows: EvenRows) -> Diagnosis | None:
    if rows.failure.call.grade != "rounded" or rows.failure.bench.spec.is_x_packed:
        return None
    x = rows.format.between_codes(activations.between(max(4, rows.batch), rows.x.shape[1], Stream("between")))
    if all(
        rows.trial(np.resize(np.roll(x, -start, 0), rows.x.shape), "rounded").holds for start in range(0, 4, rows.batch)
    ):
        return None
    message = f"does not round activations to the nearest code of {rows.format.format.name}, and is right for its codes"
    return Diagnosis("activation-rounding", message)


def scale_mantissas(rows: EvenRows) -> Diagnosis | None:
    natural = activations.natural(rows.batch, rows.x.shape[1], Stream("any peaks"))
    if rows.trial(natural, "rounded").holds:
        return None
    message = "is right while the peaks of x call for scales that are powers of two, and wrong for other peaks"
    fix = (
        "Use the scale that the codes were made with. To pack an exponent, round the scale first and mask its mantissa."
    )
    return Diagnosis("activation-scale", message, {"fix": fix})

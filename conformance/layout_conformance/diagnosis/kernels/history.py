"""Faults that make an answer depend on what came before: earlier weights, earlier calls, or memory never set."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Array
from contract_fixtures.stream import Stream
from contract_fixtures.suite import activations
from contract_fixtures.suite.calls import Call, matrix_call

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.series import WrongInSeries, all_series, run_series
from ...running.trial.trial import Trial
from ...subjects.base import SubjectError
from ..observe.failure import Failure, reader
from ..observe.location import listing, locate_trial
from ..observe.margins import NEARLY_ALL, WELL

_EARLIER_BATCHES = 3  # that are repeated before a wrong one
_LEAST_GROWTH = 1 / 1024  # of a result, from call to call, that is no rounding
_OUTSIDE = "gives a result that depends on the bytes after the weight or x"
_MOSTLY_RIGHT = 3 / 4  # of the numbers, which no other weight's answer would have


@dataclass(frozen=True, eq=False)
class SeriesFailure(Failure):
    """Of a weight that is right by itself, or that gets the answer for another."""

    wrong: WrongInSeries


@dataclass(frozen=True, eq=False)
class Sequel:
    """The first wrong batch of a trial, which may depend on what the subject did before."""

    bench: Bench
    whole: Call
    index: int
    call: Call  # of that batch alone

    def answers(self, *calls: Call) -> list[Array]:
        """Of some calls in turn, on one prepared weight."""
        with self.bench.hold(self.bench.give(self.call.weight)) as run:
            return [run(call).found for call in calls]

    def with_other_x(self, batch: int, name: str, size: float = 1) -> Call:
        x = activations.lattice(batch, self.call.weight.shape[1], Stream(name)) * np.float32(size)
        return self.call.with_x(x, (batch,))

    def after(self, batches: tuple[int, ...], seed: int) -> Array:
        """The answer, after calls of these sizes with other activations."""
        earlier = (self.with_other_x(batch, f"earlier/{seed}", 8.0**-seed) for batch in batches)  # and other scales
        return self.answers(*earlier, self.call)[-1]

    def of_zeros(self) -> Array:
        return self.bench.answer(self.bench.blank(self.call.weight), self.call.x)

    @property
    def earlier_batches(self) -> tuple[int, ...]:
        return self.whole.batches[max(0, self.index - _EARLIER_BATCHES) : self.index]


def in_series(failure: Failure) -> list[SeriesFailure]:
    return [failure] if isinstance(failure, SeriesFailure) else []


def first_answer(failure: Failure) -> list[Failure]:
    return [] if in_series(failure) else reader(failure)


@lru_cache(maxsize=1)  # several checks in a row have this precondition
def may_remember(failure: Failure) -> list[Sequel]:
    """Three calls clear most kernels: the first answer comes again after another x, and zeros give zeros."""
    if not reader(failure) or failure.bench.writes_layout:
        return []
    sequel = Sequel(failure.bench, failure.call, *failure.trial.first_wrong())
    if sequel.index or sequel.call.x is None:
        return [sequel]
    other, own = sequel.answers(sequel.with_other_x(len(sequel.call.x), "later"), sequel.call)
    is_repeated = not _differs(own, failure.trial.found[: len(own)]).any()
    return [] if is_repeated and _differs(own, other).any() and not sequel.of_zeros().any() else [sequel]


def _differs(first: Array, second: Array) -> Array:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))


def returns_unset_memory(bench: Bench, trial: Trial) -> bool:
    """Such memory often holds an earlier answer, which would pass for a stale cache or another batch row."""
    call = trial.call
    blank = bench.trial(matrix_call(bench.blank(call.weight), call.grade, call.x, call.batches))
    if not bench.writes_layout:
        return bool(blank.found.any())
    return len(np.unique(blank.found)) > max(2, len(np.unique(blank.answer.expected)))  # zero, and an xor


def stale_weight(failure: Failure) -> Diagnosis | None:
    """An ordinary case fails for a stale cache too, when the cache is keyed by shape or by object identity."""
    bench = failure.bench
    trial = failure.trial
    if np.array_equal(failure.rerun.found, trial.found, equal_nan=True):
        if (~trial.answer.wrong & (trial.found != 0)).mean() > _MOSTLY_RIGHT:
            return None  # only this weight gives so many right numbers
        other = fixture(bench.format.name, trial.given.shape, seed=1, contract=bench.contract).canonical
        if not np.array_equal(bench.trial(trial.call, bench.give(other)).found, trial.found):
            return None  # the answer depends on this weight and on nothing else
    learnt = bench.learnt
    if not learnt.has_run_series:
        learnt.has_run_series = True
        with suppress(SubjectError):
            wrong_answers = [run_series(bench, series) for series in all_series(bench)]
            learnt.stale_weight = next(filter(None, map(_repeated_answer, filter(None, wrong_answers))), None)
    return learnt.stale_weight


def _repeated_answer(wrong: WrongInSeries) -> Diagnosis | None:
    message = f"answers for weight {wrong.weight} of a series with the values of weight {wrong.repeats}"
    return None if wrong.repeats is None else Diagnosis("stale-weight", message)


def repeated_answer(failure: SeriesFailure) -> Diagnosis | None:
    return _repeated_answer(failure.wrong)


def second_use(failure: SeriesFailure) -> Diagnosis | None:
    with failure.bench.hold(failure.trial.given) as run:
        run(failure.call)
        if run(failure.call).holds:
            return None
    return Diagnosis("changed-by-use", "is right the first time that a prepared weight is used, and wrong the second")


def reused_address(failure: SeriesFailure) -> Diagnosis:
    wrong = failure.wrong
    again = run_series(failure.bench, wrong.series)
    at_once = again and max(again.weight, wrong.weight) <= 1  # both times, so not by chance
    if at_once and not returns_unset_memory(failure.bench, wrong.trial):
        return Diagnosis("stale-weight", "is right for a weight at a new address, and wrong for it at a reused one")
    return Diagnosis(
        "unknown", f"is right for a weight alone, but was wrong for it as weight {wrong.weight} of a series"
    )


def accumulates(sequel: Sequel) -> Diagnosis | None:
    """The same call, again and again, gives more each time by the same amount."""
    first, second, third = (each.astype(np.float64) for each in sequel.answers(*[sequel.call] * 3))
    growth = np.linalg.norm(second - first)
    is_even = np.linalg.norm(third - 2 * second + first) < WELL * growth
    if growth > _LEAST_GROWTH * np.linalg.norm(sequel.call.expected) and is_even:
        return Diagnosis("accumulates", "adds to what an earlier call left: the same call gives more each time")
    return None


def leftovers(sequel: Sequel) -> Diagnosis | None:
    """A weight of zeros gives something, and that something depends on the call before."""
    bench = sequel.bench
    call = sequel.call
    bench.answer(call.weight, call.x)
    after_weight = sequel.of_zeros()
    sequel.of_zeros()
    unset = _differs(after_weight, sequel.of_zeros())
    if not unset.any():
        return None
    across = 1 if call.x is None else 0  # the rows of the weight are the columns of a product
    wrong = unset | bench.trial(call).answer.wrong
    rows = np.any(wrong, axis=across)
    seen = "its result for a weight of zeros is not zero, and depends on the call before"
    if not rows.all() and wrong.mean(axis=across)[rows].mean() > NEARLY_ALL:
        sequel.of_zeros()
        if bench.trial(call).answer.wrong.compress(rows, axis=1 - across).all():  # it ignores the weight there
            out, in_ = call.weight.shape
            return Diagnosis(
                "unwritten-rows", f"gives no output for row{listing(rows)} of {out}, at in = {in_}: {seen}"
            )
    return Diagnosis("unwritten-memory", f"returns memory that the call never set: {seen}")


def stale_activations(sequel: Sequel) -> Diagnosis | None:
    call = sequel.call
    if call.x is None:
        return None
    first, second, control = (sequel.after(sequel.earlier_batches or call.batches, seed) for seed in (0, 1, 0))
    if _differs(first, second).any() and not _differs(first, control).any():
        return Diagnosis("stale-activations", "gives a result that depends on the x of the call before")
    own, other = sequel.answers(call, sequel.with_other_x(len(call.x), "later"))
    if own.any() and np.array_equal(own, other) and _differs(own, sequel.of_zeros()).any():
        return Diagnosis("stale-activations", "gives the same result for another x of the same shape and address")
    return None


def changed_by_use(sequel: Sequel) -> Diagnosis | None:
    bench = sequel.bench
    call = sequel.call
    if sequel.index == 0 or not bench.trial(call).holds:
        return None
    if bench.compare(call, bench.give(call.weight), sequel.after(sequel.earlier_batches, 0)).holds:
        # Not any calls will do, but only these: a cache may be keyed by a few of the values.
        if bench.trial(sequel.whole).holds:
            return None
        return Diagnosis("stale-activations", "is right for an x alone, and wrong for it after a call with a similar x")
    before = ", ".join(map(str, sequel.earlier_batches))
    message = (
        f"is right at batch {call.batches[0]} on a freshly prepared weight, but wrong after calls at batch {before}"
    )
    return Diagnosis("changed-by-use", message)


def right_on_second_try(failure: Failure) -> Diagnosis | None:
    if not failure.rerun.holds:
        return None
    return Diagnosis(
        "unknown", f"is right on a second try, so look for a race or unset memory; {locate_trial(failure.trial)}"
    )


def right_among_zeros(failure: Failure) -> Diagnosis | None:
    if not failure.reads_outside or not failure.among_zeros.trial.holds:
        return None
    return Diagnosis("reads-past-end", f"{_OUTSIDE}: it is right if they are zeros, and wrong if they are NaN")


def reads_outside(failure: Failure) -> Diagnosis | None:
    """A wrong index also leads outside, and is then the better name. So this comes last."""
    return Diagnosis("reads-past-end", f"{_OUTSIDE}: {locate_trial(failure.rerun)}") if failure.reads_outside else None

"""Faults that make an answer depend on what came before: earlier weights, earlier calls, or memory never set."""

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Array
from contract_fixtures.stream import Stream
from contract_fixtures.suite import activations
from contract_fixtures.suite.probes import Inputs

from ...running.trial.bench import Bench, Trial, run_calls
from ...running.trial.case import Diagnosis
from ...running.trial.series import WrongInSeries, all_series, run_series
from ...subjects.base import SubjectError
from ..observe.location import listing


def one_call(trial: Trial) -> tuple[int, Inputs]:
    """The first call that went wrong, alone."""
    inputs = trial.inputs
    if inputs.x is None:
        return 0, inputs
    stops = np.cumsum(inputs.calls)
    index = int(np.searchsorted(stops, np.any(trial.answer.wrong, axis=1).argmax(), side="right"))
    rows = inputs.calls[index]
    return index, Inputs(inputs.weight, inputs.grade, inputs.x[stops[index] - rows : stops[index]], (rows,))


def returns_unset_memory(bench: Bench, trial: Trial) -> bool:
    """Such memory often holds an earlier answer, which would pass for a stale cache or another batch row."""
    inputs = trial.inputs
    blank = bench.trial(Inputs(bench.blank(inputs.weight), inputs.grade, inputs.x, inputs.calls))
    if not bench.role.writes_layout:
        return bool(blank.found.any())
    return len(np.unique(blank.found)) > max(2, len(np.unique(blank.answer.expected)))  # zero, and an xor


def stale_weight(bench: Bench, trial: Trial, rerun: Trial) -> Diagnosis | None:
    """An ordinary case fails for a stale cache too, when the cache is keyed by shape or by object identity."""
    if np.array_equal(rerun.found, trial.found, equal_nan=True):
        if (trial.answer.wrong | (trial.found == 0)).mean() < 0.25:
            return None  # only this weight gives so many right numbers
        other = fixture(bench.format.name, trial.given.shape, seed=1, contract=bench.contract).canonical
        if not np.array_equal(bench.trial(trial.inputs, bench.give(other)).found, trial.found):
            return None  # the answer depends on this weight and on nothing else
    learnt = bench.learnt
    if not learnt.has_run_series:
        try:
            wrong_answers = [run_series(bench, series) for series in all_series(bench)]
        except SubjectError:
            wrong_answers = []
        repeats = (repeated_answer(wrong) for wrong in wrong_answers if wrong and wrong.repeats is not None)
        learnt.has_run_series, learnt.stale_weight = True, next(repeats, None)
    return learnt.stale_weight


def repeated_answer(wrong: WrongInSeries) -> Diagnosis:
    return Diagnosis(
        "stale-weight", f"answers for weight {wrong.weight} of a series with the values of weight {wrong.repeats}"
    )


def series_fault(bench: Bench, wrong: WrongInSeries) -> Diagnosis | None:
    """Why a weight in a series went wrong, if it is right by itself."""
    if wrong.repeats is not None:
        return repeated_answer(wrong)
    inputs, given = wrong.trial.inputs, wrong.trial.given
    with bench.hold(given) as use:
        first, second = (bench.compare(inputs, given, run_calls(use, inputs)).holds for _ in range(2))
    if not first:
        return None
    if found := earlier_calls(bench, wrong.trial):
        return found
    if not second:
        return Diagnosis(
            "changed-by-use", "is right the first time that a prepared weight is used, and wrong the second"
        )
    again = run_series(bench, wrong.series)
    at_once = again and max(again.weight, wrong.weight) <= 1  # both times, so not by chance
    if at_once and not returns_unset_memory(bench, wrong.trial):
        return Diagnosis("stale-weight", "is right for a weight at a new address, and wrong for it at a reused one")
    return Diagnosis(
        "unknown", f"is right for a weight alone, but was wrong for it as weight {wrong.weight} of a series"
    )


def earlier_calls(bench: Bench, trial: Trial) -> Diagnosis | None:
    index, call = one_call(trial)
    if index == 0 and _keeps_nothing(bench, call, trial.found):
        return None
    return (
        _accumulates(bench, call)
        or _leftovers(bench, call)
        or _stale_activations(bench, trial.inputs, index, call)
        or _changed_by_use(bench, trial.inputs, index, call)
    )


def _differs(first: Array, second: Array) -> Array:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))


def _other_x(x: Array) -> Array:
    return activations.lattice(len(x), x.shape[1], Stream("later"))


def _keeps_nothing(bench: Bench, call: Inputs, found: Array) -> bool:
    """Three calls clear most kernels: what a first call `found` comes again after another x, and zeros give zeros."""
    if call.x is None:
        return False
    with bench.hold(bench.give(call.weight)) as use:
        other, own = use(_other_x(call.x)), use(call.x)
    if _differs(own, found[: len(own)]).any() or not _differs(own, other).any():
        return False
    return not bench.answer(bench.blank(call.weight), call.x).any()


def _accumulates(bench: Bench, call: Inputs) -> Diagnosis | None:
    """The same call, again and again, gives more each time by the same amount."""
    if bench.role.writes_layout:
        return None
    with bench.hold(bench.give(call.weight)) as use:
        first, second, third = (use(call.x).astype(np.float64) for _ in range(3))
    growth, size = np.linalg.norm(second - first), np.linalg.norm(call.expected)
    if growth > size / 1024 and np.linalg.norm(third - 2 * second + first) < growth / 8:
        return Diagnosis("accumulates", "adds to what an earlier call left: the same call gives more each time")
    return None


def _leftovers(bench: Bench, call: Inputs) -> Diagnosis | None:
    """A weight of zeros gives something, and that something depends on the call before."""
    if bench.role.writes_layout:
        return None
    zeros, answers = bench.blank(call.weight), []
    for earlier in (call.weight, zeros):
        bench.answer(earlier, call.x)
        answers.append(bench.answer(zeros, call.x))
    unset = _differs(*answers)
    if not unset.any():
        return None
    # The rows of the weight are the columns of a product.
    trial = bench.trial(call)
    unset, wrong = (each if call.x is None else each.T for each in (unset, unset | trial.answer.wrong))
    rows, (out, in_) = np.any(wrong, axis=1), call.weight.shape
    seen = "its result for a weight of zeros is not zero, and depends on the call before"
    if not rows.all() and wrong[rows].mean() > 0.9 and _ignores_weight(bench, call, rows):
        return Diagnosis("unwritten-rows", f"gives no output for row{listing(rows)} of {out}, at in = {in_}: {seen}")
    return Diagnosis("unwritten-memory", f"returns memory that the call never set: {seen}")


def _ignores_weight(bench: Bench, call: Inputs, rows: Array) -> bool:
    bench.answer(bench.blank(call.weight), call.x)
    return not (bench.trial(call).answer.wrong.all(axis=1 if call.x is None else 0) < rows).any()


def _after(bench: Bench, call: Inputs, batches: tuple[int, ...], seed: int) -> Array:
    """The answer to a call, after calls of these sizes with other activations."""
    with bench.hold(bench.give(call.weight)) as use:
        for batch in batches:
            use(activations.lattice(batch, call.weight.shape[1], Stream(f"earlier/{seed}")))
        return use(call.x)


def _stale_activations(bench: Bench, inputs: Inputs, index: int, call: Inputs) -> Diagnosis | None:
    if call.x is None:
        return None
    batches = inputs.calls[max(0, index - 3) : index] or call.calls
    first, second, control = (_after(bench, call, batches, seed) for seed in (0, 1, 0))
    if _differs(first, second).any() and not _differs(first, control).any():
        return Diagnosis("stale-activations", "gives a result that depends on the x of the call before")
    with bench.hold(bench.give(call.weight)) as use:
        own, other = use(call.x), use(_other_x(call.x))
    if own.any() and np.array_equal(own, other) and _differs(own, bench.answer(bench.blank(call.weight), call.x)).any():
        return Diagnosis("stale-activations", "gives the same result for another x of the same shape and address")
    return None


def _changed_by_use(bench: Bench, inputs: Inputs, index: int, call: Inputs) -> Diagnosis | None:
    if index == 0 or not bench.trial(call).holds:
        return None
    batches = inputs.calls[max(0, index - 3) : index]
    if bench.compare(call, bench.give(call.weight), _after(bench, call, batches, 0)).holds:
        # Not any calls will do, but only these: a cache may be keyed by a few of the values.
        if bench.trial(inputs).holds:
            return None
        return Diagnosis("stale-activations", "is right for an x alone, and wrong for it after a call with a similar x")
    before = ", ".join(map(str, batches))
    message = f"is right at batch {call.calls[0]} on a freshly prepared weight, but wrong after calls at batch {before}"
    return Diagnosis("changed-by-use", message)

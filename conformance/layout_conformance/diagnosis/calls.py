"""Faults that depend on how a subject is called: on earlier weights, earlier calls, or the rest of the batch."""

from dataclasses import replace

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.probes import Inputs

from ..subjects.base import SubjectError
from ..trial.bench import Bench, Trial, run_calls
from ..trial.case import Diagnosis
from ..trial.read_back import ReadBack
from ..trial.series import WrongInSeries, all_series, run_series
from .location import listing


def one_call(trial: Trial) -> tuple[int, Inputs]:
    """The first call that went wrong, alone."""
    inputs = trial.inputs
    if inputs.x is None:
        return 0, inputs
    stops = np.cumsum(inputs.calls)
    index = int(np.searchsorted(stops, np.any(trial.answer.wrong, axis=1).argmax(), side="right"))
    rows = inputs.calls[index]
    return index, Inputs(inputs.weight, inputs.grade, inputs.x[stops[index] - rows : stops[index]], (rows,))


def _returns_unset_memory(bench: Bench, trial: Trial) -> bool:
    """Such memory often holds an earlier answer, which would pass for a stale cache or another batch row."""
    zeros = replace(trial.given, data=np.zeros_like(trial.given.data))
    found = bench.trial(trial.inputs, zeros).found
    return bool(found.any()) and (not bench.role.writes_layout or len(np.unique(found)) > 2)  # zero, and an xor


def stale_weight(bench: Bench, trial: Trial, rerun: Trial) -> Diagnosis | None:
    """An ordinary case fails for a stale cache too, when the cache is keyed by shape or by object identity."""
    if np.array_equal(rerun.found, trial.found, equal_nan=True):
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
    if not second:
        return Diagnosis(
            "changed-by-use", "is right the first time that a prepared weight is used, and wrong the second"
        )
    again = run_series(bench, wrong.series)
    at_once = again and max(again.weight, wrong.weight) <= 1  # both times, so not by chance
    if at_once and not _returns_unset_memory(bench, wrong.trial):
        return Diagnosis("stale-weight", "is right for a weight at a new address, and wrong for it at a reused one")
    return Diagnosis(
        "unknown", f"is right for a weight alone, but was wrong for it as weight {wrong.weight} of a series"
    )


def changed_by_use(bench: Bench, trial: Trial) -> Diagnosis | None:
    index, alone = one_call(trial)
    if index == 0 or not bench.trial(alone).holds:
        return None
    before = ", ".join(map(str, trial.inputs.calls[max(0, index - 3) : index]))
    message = (
        f"is right at batch {alone.calls[0]} on a freshly prepared weight, but wrong after calls at batch {before}"
    )
    return Diagnosis("changed-by-use", message)


def not_linear(read: ReadBack) -> Diagnosis | None:
    """A read-back shows the matrix only if the subject is a product with one."""
    inputs = one_call(read.trial)[1]
    if inputs.x is None or read.bench.accuracy.approximate:
        return None
    plus, minus = (read.bench.trial(replace(inputs, x=x)) for x in (inputs.x, -inputs.x))
    assert plus.answer.allowed is not None
    slack = 2 * (plus.answer.allowed + read.rounding * np.abs(plus.found).max(axis=0))
    if not (np.abs(plus.found + minus.found) > slack).any():
        return None
    return Diagnosis(
        "unknown", "does not negate its result with x: look for unwritten output, a fused activation or a bias"
    )


def batch_rows(bench: Bench, trial: Trial) -> Diagnosis | None:
    """A row that is right alone, and whose result depends on its place in the batch or on its neighbours."""
    inputs = one_call(trial)[1]
    if inputs.x is None or len(inputs.x) == 1:
        return None
    batch, call = len(inputs.x), bench.trial(inputs)
    row = int(call.answer.shares.max(axis=1).argmax())

    def repeated(times: int) -> Trial:
        assert inputs.x is not None
        return bench.trial(Inputs(inputs.weight, inputs.grade, np.tile(inputs.x[row], (times, 1)), (times,)))

    if call.holds:
        return None
    same = repeated(batch)
    assert same.answer.allowed is not None
    wrong = np.any(same.answer.wrong, axis=1)
    if not np.array_equal(wrong, np.any(repeated(batch).answer.wrong, axis=1)):
        return None  # it depends on earlier calls
    if wrong.any() and not wrong.all():
        return Diagnosis(
            "batch-rows", f"gets row{listing(wrong)} of a batch of {batch} wrong, and the same x right in others"
        )
    if not repeated(1).holds:
        return None
    approximate = inputs.bounds(replace(bench.accuracy, approximate=True))
    if not tolerance.outside(call.found, call.answer.expected, approximate).any():
        return None  # this may be no more than one int8 scale for the whole batch
    varies = (
        np.isfinite(same.found).all() and tolerance.outside(same.found, call.found[row], 2 * same.answer.allowed).any()
    )
    if (wrong.all() and not varies) or _returns_unset_memory(bench, call):
        return None  # the batched path has a fault of its own, whatever is in the batch
    message = f"mixes up the rows of a batch of {batch}: row {row} depends on the others, and is right alone"
    return Diagnosis("batch-rows", message)

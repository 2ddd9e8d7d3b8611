"""Faults that depend on how a subject is called: on earlier weights, earlier calls, or the rest of the batch."""

from dataclasses import replace

import numpy as np

from contract_fixtures import fixture, tolerance
from contract_fixtures.probes import Vectors

from ..cases.bench import Bench, Trial, run_calls
from ..cases.succession import Lapse, all_series, run_series
from ..subjects.base import SubjectError
from .faults import Diagnosis
from .location import listing
from .reading import Reading


def one_call(trial: Trial) -> tuple[int, Vectors]:
    """The first call that went wrong, alone."""
    vectors = trial.vectors
    if vectors.x is None:
        return 0, vectors
    stops = np.cumsum(vectors.calls)
    index = int(np.searchsorted(stops, np.any(trial.wrong, axis=1).argmax(), side="right"))
    rows = vectors.calls[index]
    return index, Vectors(vectors.weight, vectors.grade, vectors.x[stops[index] - rows : stops[index]], (rows,))


def _returns_unset_memory(bench: Bench, trial: Trial) -> bool:
    """Such memory often holds an earlier answer, which would pass for a stale cache or another batch row."""
    zeros = replace(trial.given, data=np.zeros_like(trial.given.data))
    found = bench.trial(trial.vectors, zeros).found
    return bool(found.any()) and (bench.spec.role != "convert" or len(np.unique(found)) > 2)  # zero, and an xor


def stale_weight(bench: Bench, trial: Trial, rerun: Trial) -> Diagnosis | None:
    """An ordinary case fails for a stale cache too, when the cache is keyed by shape or by object identity."""
    if np.array_equal(rerun.found, trial.found, equal_nan=True):
        other = fixture(bench.format.name, trial.given.shape, seed=1, contract=bench.contract).canonical
        if not np.array_equal(bench.trial(trial.vectors, bench.give(other)).found, trial.found):
            return None  # the answer depends on this weight and on nothing else
    if "stale" not in bench.notes:
        try:
            lapses = [run_series(bench, series) for series in all_series(bench)]
        except SubjectError:
            lapses = []
        repeats = (repeated_answer(lapse) for lapse in lapses if lapse and lapse.repeats is not None)
        bench.notes["stale"] = next(repeats, None)
    diagnosis: Diagnosis | None = bench.notes["stale"]
    return diagnosis


def repeated_answer(lapse: Lapse) -> Diagnosis:
    return Diagnosis(
        "stale-weight", f"answers for weight {lapse.weight} of a series with the values of weight {lapse.repeats}"
    )


def lapse_fault(bench: Bench, lapse: Lapse) -> Diagnosis | None:
    """Why a weight in a series went wrong, if it is right by itself."""
    if lapse.repeats is not None:
        return repeated_answer(lapse)
    vectors, given = lapse.trial.vectors, lapse.trial.given
    with bench.subject.hold(given) as call:
        first, second = (bench.compare(vectors, given, run_calls(call, vectors)).holds for _ in range(2))
    if not first:
        return None
    if not second:
        return Diagnosis(
            "changed-by-use", "is right the first time that a prepared weight is used, and wrong the second"
        )
    again = run_series(bench, lapse.series)
    at_once = again and max(again.weight, lapse.weight) <= 1  # both times, so not by chance
    if at_once and not _returns_unset_memory(bench, lapse.trial):
        return Diagnosis("stale-weight", "is right for a weight at a new address, and wrong for it at a reused one")
    return Diagnosis(
        "unknown", f"is right for a weight alone, but was wrong for it as weight {lapse.weight} of a series"
    )


def changed_by_use(bench: Bench, trial: Trial) -> Diagnosis | None:
    index, alone = one_call(trial)
    if index == 0 or not bench.trial(alone).holds:
        return None
    before = ", ".join(map(str, trial.vectors.calls[max(0, index - 3) : index]))
    message = (
        f"is right at batch {alone.calls[0]} on a freshly prepared weight, but wrong after calls at batch {before}"
    )
    return Diagnosis("changed-by-use", message)


def not_linear(reading: Reading) -> Diagnosis | None:
    """A read-back shows the matrix only if the subject is a product with one."""
    vectors = one_call(reading.trial)[1]
    if vectors.x is None or reading.bench.spec.accuracy.approximate:
        return None
    plus, minus = (reading.bench.trial(replace(vectors, x=x)) for x in (vectors.x, -vectors.x))
    assert plus.allowed is not None
    slack = 2 * (plus.allowed + reading.rounding * np.abs(plus.found).max(axis=0))
    if not (np.abs(plus.found + minus.found) > slack).any():
        return None
    return Diagnosis(
        "unknown", "does not negate its result with x: look for unwritten output, a fused activation or a bias"
    )


def batch_rows(bench: Bench, trial: Trial) -> Diagnosis | None:
    """A row that is right alone, and whose result depends on its place in the batch or on its neighbours."""
    vectors = one_call(trial)[1]
    if vectors.x is None or len(vectors.x) == 1:
        return None
    batch, call = len(vectors.x), bench.trial(vectors)
    row = int(call.shares.max(axis=1).argmax())

    def repeated(times: int) -> Trial:
        assert vectors.x is not None
        return bench.trial(Vectors(vectors.weight, vectors.grade, np.tile(vectors.x[row], (times, 1)), (times,)))

    if call.holds:
        return None
    same = repeated(batch)
    assert same.allowed is not None
    wrong = np.any(same.wrong, axis=1)
    if not np.array_equal(wrong, np.any(repeated(batch).wrong, axis=1)):
        return None  # it depends on earlier calls
    if wrong.any() and not wrong.all():
        return Diagnosis(
            "batch-rows", f"gets row{listing(wrong)} of a batch of {batch} wrong, and the same x right in others"
        )
    if not repeated(1).holds:
        return None
    approximate = vectors.bounds(replace(bench.spec.accuracy, approximate=True))
    if not tolerance.outside(call.found, call.expected, approximate).any():
        return None  # this may be no more than one int8 scale for the whole batch
    varies = np.isfinite(same.found).all() and tolerance.outside(same.found, call.found[row], 2 * same.allowed).any()
    if (wrong.all() and not varies) or _returns_unset_memory(bench, call):
        return None  # the batched path has a fault of its own, whatever is in the batch
    message = f"mixes up the rows of a batch of {batch}: row {row} depends on the others, and is right alone"
    return Diagnosis("batch-rows", message)

"""Faults of a kernel that is no plain product, row by row: it adds or applies something, or mixes up the batch."""

from dataclasses import replace

import numpy as np

from contract_fixtures.suite import tolerance
from contract_fixtures.suite.activations import NEARLY_ONE
from contract_fixtures.suite.probes import Inputs

from ...running.trial.bench import Bench, Trial
from ...running.trial.case import Diagnosis
from ..observe.location import listing, telling_rows
from .history import one_call, returns_unset_memory

_ENOUGH_RESULTS = 48
_LARGEST_INT16 = 32767


def added_constant(bench: Bench, trial: Trial) -> Diagnosis | None:
    """The result is right once that for x = 0 is taken away."""
    x, answer = trial.inputs.x, trial.answer
    if x is None or answer.allowed is None:
        return None
    at_zero = bench.trial(replace(trial.inputs, x=np.zeros_like(x))).found
    allowed = answer.allowed + tolerance.tolerance("wide", bench.accuracy) * np.abs(at_zero)
    if not at_zero.any() or tolerance.outside(trial.found - at_zero, answer.expected, allowed).any():
        return None
    example = at_zero.reshape(-1)[np.abs(at_zero).argmax()]
    return Diagnosis("not-linear", f"adds something to the right product: x = 0 gives {example:.5g}")


def applied_function(bench: Bench, trial: Trial) -> Diagnosis | None:
    """Taken in the order of the right results, the errors lie on a curve, and on no straight line."""
    if trial.inputs.x is None or trial.found.size < _ENOUGH_RESULTS or not np.isfinite(trial.found).all():
        return None
    if np.count_nonzero(trial.inputs.x, axis=1).max() < 2:
        return None  # each result is one weight, so it may as well be a function of that
    answer, rows = trial.answer, telling_rows(trial.answer.wrong.T)
    expected, found, wrong = (each[:, rows].reshape(-1) for each in (answer.expected, answer.found, answer.wrong))
    errors = found - expected
    curve = errors[np.argsort(expected)]
    spikes = np.abs(curve[1:-1] - np.median([curve[:-2], curve[1:-1], curve[2:]], axis=0))
    if np.abs(np.diff(curve)).sum() > np.abs(np.diff(errors)).sum() / 6 or spikes.max() > np.abs(errors).max() / 10:
        return None
    if np.linalg.norm(errors - expected * (errors @ expected) / (expected @ expected)) < np.linalg.norm(errors) / 8:
        return None
    limits = np.unique(np.abs(found[wrong]))
    if len(limits) <= 2 and limits.min() >= _LARGEST_INT16:
        return Diagnosis("overflow", f"saturates its results at {limits.max():g}")
    worst = np.abs(errors).argmax()
    if _one_term_holds(bench, trial, expected[worst]):
        return None  # it goes wrong in adding up, as a coarse sum does that drops its terms
    message = f"applies a function to the right product: {expected[worst]:.5g} becomes {found[worst] + 0:.5g}"
    return Diagnosis("not-linear", message)


def _one_term_holds(bench: Bench, trial: Trial, result: float) -> bool:
    """Whether results of about this size, in both signs, are right when each is a single product."""
    inputs = one_call(trial)[1]
    assert inputs.x is not None
    values = inputs.weight.decode()
    column = int(np.abs(values).max(axis=0).argmax())
    x = np.zeros_like(inputs.x)
    x[:, column] = NEARLY_ONE * 2.0 ** np.ceil(np.log2(abs(result) / np.abs(values).max()))
    return all(bench.trial(Inputs(inputs.weight, "levels", sign * x, inputs.calls)).holds for sign in (1, -1))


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
    is_near = (
        np.linalg.norm(call.found[row] - call.answer.expected[row]) < np.linalg.norm(call.answer.expected[row]) / 2
    )
    if is_near and not tolerance.outside(call.found, call.answer.expected, approximate).any():
        return None  # this may be no more than one int8 scale for the whole batch
    varies = (
        np.isfinite(same.found).all() and tolerance.outside(same.found, call.found[row], 2 * same.answer.allowed).any()
    )
    if (wrong.all() and not varies) or returns_unset_memory(bench, call):
        return None  # the batched path has a fault of its own, whatever is in the batch
    message = f"mixes up the rows of a batch of {batch}: row {row} depends on the others, and is right alone"
    return Diagnosis("batch-rows", message)

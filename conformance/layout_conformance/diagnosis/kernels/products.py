"""Faults of a kernel that is no plain product: it adds something to it, or applies a function."""

import numpy as np

from contract_fixtures.suite import tolerance
from contract_fixtures.suite.activations import NEARLY_ONE
from contract_fixtures.suite.calls import matrix_call

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.location import telling_rows
from ..observe.margins import WELL, is_small_beside

_ENOUGH_RESULTS = 48
_LARGEST_INT16 = 32767
# Put in the order of the right results, errors that are a function of those go up and down this much less,
_SMOOTHER = 6
_LARGEST_SPIKE = 1 / 10  # and none stands out from its neighbours by more than this share of the largest.


def added_constant(failure: Failure) -> Diagnosis | None:
    """The result is right once that for x = 0 is taken away."""
    bench = failure.bench
    trial = failure.trial
    x = trial.call.x
    answer = trial.answer
    if x is None:
        return None
    at_zero = bench.trial(trial.call.with_x(np.zeros_like(x))).found
    allowed = answer.allowed + tolerance.tolerance("wide", bench.accuracy) * np.abs(at_zero)
    if not at_zero.any() or tolerance.outside(trial.found - at_zero, answer.expected, allowed).any():
        return None
    example = at_zero.reshape(-1)[np.abs(at_zero).argmax()]
    return Diagnosis("not-linear", f"adds something to the right product: x = 0 gives {example:.5g}")


def applied_function(failure: Failure) -> Diagnosis | None:
    """Taken in the order of the right results, the errors lie on a curve, and on no straight line."""
    bench = failure.bench
    trial = failure.trial
    if trial.call.x is None or trial.found.size < _ENOUGH_RESULTS or not np.isfinite(trial.found).all():
        return None
    if np.count_nonzero(trial.call.x, axis=1).max() < 2:
        return None  # each result is one weight, so it may as well be a function of that
    answer = trial.answer
    rows = telling_rows(trial.answer.wrong.T)
    expected, found, wrong = (each[:, rows].reshape(-1) for each in (answer.expected, answer.found, answer.wrong))
    errors = found - expected
    curve = errors[np.argsort(expected)]
    spikes = np.abs(curve[1:-1] - np.median([curve[:-2], curve[1:-1], curve[2:]], axis=0))
    is_smooth = _SMOOTHER * np.abs(np.diff(curve)).sum() <= np.abs(np.diff(errors)).sum()
    if not is_smooth or spikes.max() > _LARGEST_SPIKE * np.abs(errors).max():
        return None
    if is_small_beside(errors - expected * (errors @ expected) / (expected @ expected), errors, WELL):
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
    call = trial.first_wrong()[1]
    assert call.x is not None
    values = call.weight.decode()
    column = int(np.abs(values).max(axis=0).argmax())
    x = np.zeros_like(call.x)
    x[:, column] = NEARLY_ONE * 2.0 ** np.ceil(np.log2(abs(result) / np.abs(values).max()))
    return all(bench.trial(matrix_call(call.weight, "levels", sign * x, call.batches)).holds for sign in (1, -1))

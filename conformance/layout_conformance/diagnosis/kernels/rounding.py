"""Roundings that a subject does not declare. A declaration is offered only for one that was shown to be the cause."""

from dataclasses import replace
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.real_weights import rounded_to

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis, Rounding
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.location import telling_rows
from ..observe.margins import WELL, is_small_beside
from ..observe.observation import Observation, Written, observe_fixture

LOW_FLOATS = ("bf16", "f16")  # the coarser first: most of its numbers are in both

_ENOUGH = 16  # numbers that a rounding changes, so that they do not fit it by chance
_CANNOT_SEE = {
    "weights": "a decoded weight that is off by a few steps of {}",
    "output": "a sum whose terms are off by a few steps of {}",
    "activations": "an error in the activations' scales or rounding of up to a sixteenth of a sum's terms",
}
_MOST_BIAS = 0.25  # of the errors' signs, besides two standard errors
_WIDESPREAD = 1 / 4  # of the results, that are off by that share of their bound


def declaration(rounding: Rounding) -> dict[str, Any]:
    """A diagnosis's `declaration`: the config's keys that allow for it, and what a pass under them no longer shows."""
    accuracy = rounding.accuracy
    keys = {}
    for stage, name in vars(accuracy.stages).items():
        if name != ("f32" if stage != "accumulator" else None):
            keys[f"precision.{stage}"] = name
    if accuracy.approximate:
        keys["activations"] = "approximate"
    if accuracy.x_format:
        keys["activations"] = accuracy.x_format
        if rounding.stage == "activations":
            return {"keys": keys, "hides": "a small error in the rounding of activations that the format does not hold"}
    return {"keys": keys, "hides": _CANNOT_SEE[rounding.stage].format(getattr(accuracy.stages, rounding.stage))}


def undeclared(message: str, stage: str, accuracy: Accuracy) -> Diagnosis:
    return Diagnosis("undeclared-rounding", message, rounding=Rounding(stage, accuracy))


def _wider(accuracy: Accuracy, **stages: str) -> Accuracy:
    return replace(accuracy, precision=replace(accuracy.stages, **stages))


def under(wider: Bench, trial: Trial) -> Trial:
    """The trial under another declaration. A format of activations has rows of its own, so the subject is asked."""
    if wider.accuracy.x_format:
        return wider.trial(replace(trial.call, x_errors=None))
    return wider.compare(trial.call, trial.given, trial.found)


def holds_under(trial: Trial, accuracy: Accuracy) -> bool:
    return not tolerance.outside(trial.found, trial.answer.expected, trial.call.bounds(accuracy)).any()


def _is_unbiased(found: Array, expected: Array) -> bool:
    """Cutting bits off, or a factor near 1, moves every size the same way. Rounding to the nearest does not."""
    shown = (expected != 0) & (found != expected)
    shares = found[shown] / expected[shown] - 1
    return bool(shown.sum() >= _ENOUGH and abs(np.sign(shares).mean()) < _MOST_BIAS + 2 / np.sqrt(shown.sum()))


def _low_float(found: Array, expected: Array) -> str | None:
    """The type that holds every number found, though not those expected."""
    for name in LOW_FLOATS:
        held, changed = (np.isclose(rounded_to(each, name), each, rtol=2.0**-20, atol=0) for each in (found, expected))
        if held.all() and (~changed).sum() >= _ENOUGH and _is_unbiased(found, expected):
            return name
    return None


def of_results(failure: Failure) -> Diagnosis | None:
    """Of a kernel."""
    bench = failure.bench
    trial = failure.trial
    x = trial.call.x
    if x is None:
        return None
    rows = telling_rows(trial.answer.wrong.T)
    name = _low_float(trial.found[:, rows], trial.answer.expected[:, rows])
    if name is None or bench.accuracy.stages.output == name:
        return None
    # Sums of small integers fit a low precision with no rounding.
    odd = bench.trial(trial.call.with_x(x * np.float32(0.7371)))
    if _low_float(odd.found, odd.answer.expected) != name:
        return None
    for accuracy in (_wider(bench.accuracy, output=name), _wider(bench.accuracy, weights=name, output=name)):
        if holds_under(trial, accuracy):
            return undeclared(f"rounds its results to {name}", "output", accuracy)
    return None


def of_weights(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    read = failure.matrix
    if failure.trial.is_of_bytes:
        return None
    rows = telling_rows(read.wrong)
    terms = read.terms
    found = read.found[rows]
    expected = read.expected[rows]
    multipliers, values, offsets = (
        each[np.ix_(rows, read.columns)] for each in (terms.multipliers, terms.values, terms.offsets)
    )
    for name in (each for each in LOW_FLOATS if each != bench.accuracy.stages.weights):
        accuracy = _wider(bench.accuracy, weights=name)
        if is_explained(found, rounded_to(expected, name), expected):
            what = f"rounds each decoded weight to {name}"
        elif is_explained(found, rounded_to(multipliers, name) * values + rounded_to(offsets, name), expected):
            what = f"rounds the scales of its weights to {name}"
        elif _low_float(found, expected) == name and holds_under(read.trial, accuracy):
            what = f"decodes its weights in {name}"
        else:
            continue
        return undeclared(what, "weights", accuracy)
    return None


def is_explained(found: Array, guess: Array, expected: Array) -> bool:
    """Each number is weighed by its own size, so that the largest do not decide alone."""
    sizes = np.maximum(np.abs(expected), np.abs(expected).mean(axis=-1, keepdims=True)) + np.finfo(np.float64).tiny
    return is_small_beside((found - guess) / sizes, (found - expected) / sizes, WELL)


def of_some_step_in_reading(read: Observation) -> Diagnosis | None:
    return None if isinstance(read, Written) else _of_some_step(read.bench, read.trial, read.batch)


def of_some_step(failure: Failure) -> Diagnosis | None:
    return _of_some_step(failure.bench, failure.trial, failure.matrix.batch)


def _of_some_step(bench: Bench, trial: Trial, batch: int | None) -> Diagnosis | None:
    """No known rounding fits, but the errors behave as only a rounding's do. So nothing is offered.

    They are everywhere, go either way, stay within a low precision's bound, and vanish on weights of few bits.
    """
    found = trial.found
    expected = trial.answer.expected
    if trial.is_of_bytes or not np.isfinite(found).all() or not _is_unbiased(found, expected):
        return None
    if (np.abs(found - expected) > _WIDESPREAD * trial.answer.allowed).mean() < _WIDESPREAD:
        return None
    for name in reversed(LOW_FLOATS):
        is_within = holds_under(trial, replace(bench.accuracy, precision=Stages(name, name, name)))
        if is_within and observe_fixture(bench, trial.call.weight.shape, batch).trial.holds:
            message = (
                f"rounds some step of its work to about {name}'s precision, and is right for numbers of few bits; "
                "which step is not known"
            )
            return Diagnosis("undeclared-rounding", message)
    return None

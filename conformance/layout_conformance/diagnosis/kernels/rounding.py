"""Roundings that a subject does not declare. A declaration is offered only for one that was shown to be the cause."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, dtype_named
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.real_weights import rounded_to

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis, Rounding
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.location import telling_rows
from ..observe.observation import Observation, Written, observe_fixture

LOW_FLOATS = ("bf16", "f16")  # the coarser first: most of its numbers are in both

_ENOUGH = 16  # numbers that a rounding changes, so that they do not fit it by chance
_CANNOT_SEE = {
    "weights": "a decoded weight that is off by a few steps of {}",
    "output": "a sum whose terms are off by a few steps of {}",
    "activations": "an error in the activations' scales or rounding of up to a sixteenth of a sum's terms",
}


def declaration(rounding: Rounding) -> dict[str, Any]:
    """A diagnosis's `declaration`: the config's keys that allow for it, and what a pass under them no longer shows."""
    accuracy, keys = rounding.accuracy, {}
    for stage, name in vars(accuracy.stages).items():
        if name != ("f32" if stage != "accumulator" else None):
            keys[f"precision.{stage}"] = name
    if accuracy.approximate:
        keys["activations"] = "approximate"
    return {"keys": keys, "hides": _CANNOT_SEE[rounding.stage].format(getattr(accuracy.stages, rounding.stage))}


def _undeclared(message: str, stage: str, accuracy: Accuracy) -> Diagnosis:
    return Diagnosis("undeclared-rounding", message, rounding=Rounding(stage, accuracy))


def _wider(accuracy: Accuracy, **stages: str) -> Accuracy:
    return replace(accuracy, precision=replace(accuracy.stages, **stages))


def holds_under(trial: Trial, accuracy: Accuracy) -> bool:
    return not tolerance.outside(trial.found, trial.answer.expected, trial.call.bounds(accuracy)).any()


def _is_unbiased(found: Array, expected: Array) -> bool:
    """Cutting bits off, or a factor near 1, moves every size the same way. Rounding to the nearest does not."""
    shown = (expected != 0) & (found != expected)
    shares = found[shown] / expected[shown] - 1
    return bool(shown.sum() >= _ENOUGH and abs(np.sign(shares).mean()) < 0.25 + 2 / np.sqrt(shown.sum()))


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
            return _undeclared(f"rounds its results to {name}", "output", accuracy)
    return None


def of_weights(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    read = failure.matrix
    if failure.trial.is_of_bytes:
        return None
    rows, terms = telling_rows(read.wrong), read.terms
    found, expected = read.found[rows], read.expected[rows]
    multipliers, values, offsets = (
        each[np.ix_(rows, read.columns)] for each in (terms.multipliers, terms.values, terms.offsets)
    )
    for name in (each for each in LOW_FLOATS if each != bench.accuracy.stages.weights):
        accuracy = _wider(bench.accuracy, weights=name)
        if _is_explained(found, rounded_to(expected, name), expected):
            what = f"rounds each decoded weight to {name}"
        elif _is_explained(found, rounded_to(multipliers, name) * values + rounded_to(offsets, name), expected):
            what = f"rounds the scales of its weights to {name}"
        elif _low_float(found, expected) == name and holds_under(read.trial, accuracy):
            what = f"decodes its weights in {name}"
        else:
            continue
        return _undeclared(what, "weights", accuracy)
    return None


def _is_explained(found: Array, guess: Array, expected: Array) -> bool:
    """Each number is weighed by its own size, so that the largest do not decide alone."""
    sizes = np.maximum(np.abs(expected), np.abs(expected).mean(axis=-1, keepdims=True)) + np.finfo(np.float64).tiny
    return bool(np.linalg.norm((found - guess) / sizes) < np.linalg.norm((found - expected) / sizes) / 8)


def _in_runs(run: int, convert: Callable[[Array], Array], x: Array) -> Array:
    return convert(x.reshape(-1, run) if x.shape[1] % run == 0 else x).reshape(x.shape)


def _asymmetric(runs: Array, with_zero_point: bool) -> Array:
    low, high = runs.min(axis=1, keepdims=True), runs.max(axis=1, keepdims=True)
    if with_zero_point:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    step = np.where(high > low, (high - low) / 255, 1)
    start = np.rint(low / step) * step if with_zero_point else low
    return np.asarray(np.clip(np.rint((runs - start) / step), 0, 255) * step + start)


def _peak_at_minus_128(runs: Array) -> Array:
    peaks = np.take_along_axis(runs, np.abs(runs).argmax(axis=1)[:, None], axis=1)
    step = np.where(peaks != 0, peaks / -128, 1)
    return np.asarray(np.minimum(np.rint(runs / step), 127) * step)


def _symmetric(runs: Array) -> Array:
    step = np.abs(runs).max(axis=1, keepdims=True) / 127
    return np.asarray(np.rint(runs / np.where(step > 0, step, 1)) * step)


def _fp8(runs: Array, is_scaled: bool) -> Array:
    scale = np.abs(runs).max(axis=1, keepdims=True) / 448 if is_scaled else np.ones(1)
    return np.asarray((runs / np.where(scale > 0, scale, 1)).astype(dtype_named("float8_e4m3fn")).astype(float) * scale)


def _ways_to_round(in_: int) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """Those that honest engines have, and that `approximate` is there for."""
    yield "fp8", partial(_fp8, is_scaled=False)
    yield "int8 with one scale for the whole batch", lambda x: _symmetric(x.reshape(1, -1)).reshape(x.shape)
    for run in dict.fromkeys((32, 64, 128, 256, in_)):
        yield f"fp8 with a scale for each {run}", partial(_in_runs, run, partial(_fp8, is_scaled=True))
        yield f"int8 with the peak of each {run} at -128", partial(_in_runs, run, _peak_at_minus_128)
        for with_zero_point in (True, False):
            asymmetric = partial(_asymmetric, with_zero_point=with_zero_point)
            yield f"asymmetric uint8 in runs of {run}", partial(_in_runs, run, asymmetric)


def of_activations(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    trial = failure.trial
    x, calls = trial.call.x, trial.call.batches
    if x is None or bench.accuracy.approximate:
        return None
    rows = telling_rows(trial.answer.wrong.T)
    values, found, expected = trial.call.weight.decode()[rows], trial.found[:, rows], trial.answer.expected[:, rows]
    for how, convert in _ways_to_round(x.shape[1]):
        used = np.vstack([convert(each) for each in np.split(x.astype(np.float64), np.cumsum(calls)[:-1])])
        if _is_explained(found, used @ values.T, expected):
            return _undeclared(
                f"rounds its activations to {how}", "activations", replace(bench.accuracy, approximate=True)
            )
    return None


def of_some_step_in_reading(read: Observation) -> Diagnosis | None:
    return None if isinstance(read, Written) else _of_some_step(read.bench, read.trial, read.batch)


def of_some_step(failure: Failure) -> Diagnosis | None:
    return _of_some_step(failure.bench, failure.trial, failure.matrix.batch)


def _of_some_step(bench: Bench, trial: Trial, batch: int | None) -> Diagnosis | None:
    """No known rounding fits, but the errors behave as only a rounding's do. So nothing is offered.

    They are everywhere, go either way, stay within a low precision's bound, and vanish on weights of few bits.
    """
    found, expected = trial.found, trial.answer.expected
    if trial.is_of_bytes or not np.isfinite(found).all() or not _is_unbiased(found, expected):
        return None
    if (np.abs(found - expected) > trial.answer.allowed / 4).mean() < 0.25:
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

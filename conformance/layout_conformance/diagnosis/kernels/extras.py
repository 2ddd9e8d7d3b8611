"""Faults in what a kernel does with a declared bias or input scale."""

from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.roles import INPUT_SCALE
from contract_fixtures.suite import tolerance

from ...running.trial.bench import Bench, Learnt
from ...running.trial.case import Diagnosis
from ..observe.failure import Failure
from ..observe.location import listing

# What a result is multiplied by, as a power of the input scale.
_POWERS = {
    -1: "does not multiply its result by `input_scale`",
    1: "applies `input_scale` twice, or does not divide x by it",
    -2: "divides its result by `input_scale`, which multiplies",
    2: "multiplies x by `input_scale`, which divides",
}
_NEAR = 1 / 8  # of a result. No power of an input scale is nearer to 1 than a quarter.
_MOST_MATCHED = 16  # outputs whose bias is looked for among the others'


def without_bias(bench: Bench) -> Bench:
    """The same subject, with zeros for its bias."""
    if bench.learnt.without_bias is None:
        bench.learnt.without_bias = replace(bench, has_zero_bias=True, learnt=Learnt())
    return bench.learnt.without_bias


def with_bias(failure: Failure) -> list[Failure]:
    return [failure] if failure.bench.spec.bias and not failure.bench.has_zero_bias else []


def wrong_bias(failure: Failure) -> Diagnosis:
    """For a subject that is right with a bias of zeros."""
    answer = failure.trial.answer
    call = failure.call
    bias = call.arrays["bias"]
    right = bias[call.arrays["ids"]] if "ids" in call.arrays else np.broadcast_to(bias, answer.expected.shape)
    used = answer.found - answer.expected + right

    def is_bias(guess: Array, times: float = 1) -> bool:
        return not tolerance.outside(used, guess, (1 + times) * answer.allowed)[answer.wrong].any()

    where = (
        ""
        if answer.wrong.mean() > 1 / 2
        else f", in output{listing(np.any(answer.wrong.reshape(-1, bias.shape[-1]), axis=0))}"
    )
    times = float(np.median((used / right)[answer.wrong]))
    if is_bias(0 * right):
        how = f"leaves out the bias{where}"
    elif is_bias(times * right, abs(times)):
        how = f"adds the bias {times:.3g} times{where}"
    else:
        places = [tuple(at) for at in np.argwhere(answer.wrong)[:_MOST_MATCHED]]
        are_moved = all((np.abs(bias - used[at]) <= 2 * answer.allowed[at]).any() for at in places)
        how = "adds the bias of another output or expert" if are_moved else "adds something else than its bias"
        how += f": y{list(map(int, places[0]))} gets {used[places[0]]:.5g}, not {right[places[0]]:.5g}"
    return Diagnosis("wrong-bias", f"{how}; it is right with a bias of zeros")


def with_input_scale(failure: Failure) -> list[Failure]:
    return [failure] if failure.bench.spec.input_scale else []


def wrong_input_scale(failure: Failure) -> Diagnosis | None:
    """A power of the scale explains the result, or the subject is right at the size of x that makes the scale 1."""
    trial = failure.trial
    scale = float(trial.call.arrays[INPUT_SCALE][0])
    expected = trial.answer.expected
    errors = {power: np.linalg.norm(trial.found / scale**power - expected) for power in _POWERS}
    words = next((_POWERS[power] for power in errors if errors[power] < _NEAR * np.linalg.norm(expected)), None)
    if words is None and not failure.bench.accuracy.has_f16:
        at_one = replace(trial.call, arrays={**trial.call.arrays, INPUT_SCALE: np.ones(1, np.float32)})
        at_one = at_one.with_x(trial.call.arrays["x"] / np.float32(scale))
        with failure.bench.asking(trial.given) as ask:
            if failure.bench.read(at_one, trial.given, ask(at_one)).holds:
                words = "misapplies `input_scale`: it is right for the same codes under a scale of 1"
    return Diagnosis("input-scale", words) if words else None

"""Cases for `guards = true`: a bad weight must be refused."""

from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.bad_inputs import BadInput, bad_weights
from contract_fixtures.suite.calls import Call, Demand, matrix_call

from ...subjects.base import Refused, SubjectError, Unavailable, Unsupported, Violation, Weight
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Diagnosis, Verdict


def guard_cases(bench: Bench) -> list[Case]:
    return [
        bench.case(bad.name, bad.purpose, partial(_check, bench, bad), partial(_buffers, bench, bad), work=bad.work)
        for bad in bad_weights(bench.format, bench.scope, multiplies=bench.multiplies)
    ]


def _bad_weights(bench: Bench, bad: BadInput) -> list[tuple[str, Weight]]:
    """Each with the words for what is wrong with it."""
    good = replace(bench.give(bench.standard_weight()), shape=bad.shape)
    if not good.tensors:
        return [
            (bad.describe(bench.format, size), replace(good, data=np.resize(good.data, size))) for size in bad.sizes
        ]
    if bad.kind != "short":
        return [(bad.describe(bench.format), good)]
    name, largest = max(good.tensors.items(), key=lambda item: item[1].nbytes)
    what = f"a tensor `{name}` of {list(largest[:-1].shape)}, where {list(bad.shape)} takes {list(largest.shape)}"
    return [(what, good.holding({**good.tensors, name: largest[:-1]}))]


def _buffers(bench: Bench, bad: BadInput) -> list[Array]:
    return [array for _, weight in _bad_weights(bench, bad) for array in weight.arrays.values()]


def _check(bench: Bench, bad: BadInput) -> Verdict:
    x = np.ones((bad.batch, bad.shape[1]), np.float32) if bad.batch else None
    call = matrix_call(bench.standard_weight(), "wide", x)
    for what, weight in _bad_weights(bench, bad):
        verdict = expect_refusal(bench, call, weight, what)
        if verdict is not PASSED:
            return verdict
    return PASSED


def expect_refusal(bench: Bench, call: Call, given: Weight, what: str) -> Verdict:
    try:
        with bench.asking(given) as ask:
            ask(replace(bench.complete(call), demand=Demand.REFUSAL))
    except Refused:
        return PASSED
    except (Unavailable, Unsupported):
        raise
    except Violation as violation:
        if violation.fault != "wrong-tensors":  # which is all that a bad input can be answered with
            raise
    except SubjectError as error:
        diagnosis = Diagnosis("no-refusal", f"breaks on {what}, instead of refusing it")
        return Verdict("failed", str(error), diagnosis, is_crash=True)
    return Verdict("failed", diagnosis=Diagnosis("no-refusal", f"accepts {what}"))

"""Cases for `guards = true`: a bad weight must be refused."""

from functools import partial

import numpy as np

from contract_fixtures.arrays import Bytes
from contract_fixtures.suite.bad_inputs import BadInput, bad_weights

from ..subjects.base import Weight
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Verdict
from ..trial.expectations import expect_refusal


def guard_cases(bench: Bench) -> list[Case]:
    return [
        bench.case(bad.name, bad.purpose, partial(_check, bench, bad), partial(_buffers, bench, bad))
        for bad in bad_weights(bench.format, bench.scope, multiplies=bench.role.multiplies)
    ]


def _buffers(bench: Bench, bad: BadInput) -> list[Bytes]:
    good = bench.give(bench.standard_weight()).data
    return [np.resize(good, size) for size in bad.sizes]


def _check(bench: Bench, bad: BadInput) -> Verdict:
    format, layout = bench.format, bench.role.layout_read_by(bench.spec)
    x = np.ones((bad.batch, bad.shape[1]), np.float32) if bad.batch else None

    def attempt(data: Bytes) -> None:
        with bench.hold(Weight(format.name, layout, bad.shape, data)) as use:
            use(x)

    for data in _buffers(bench, bad):
        verdict = expect_refusal(partial(attempt, data), bad.describe(format, data.size))
        if verdict is not PASSED:
            return verdict
    return PASSED

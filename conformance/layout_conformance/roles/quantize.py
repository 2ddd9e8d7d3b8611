"""`quantize(values, format)` returns a weight, which the kit must decode to something near `values`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Arrays
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.bad_inputs import BadInput, ragged_matrices
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plans.quantize import weight_of_floats
from contract_fixtures.suite.probes import Probe

from ..errors import ConfigError
from ..running.cases.guards import expect_refusal
from ..running.cases.probes import quantizer_case
from ..running.trial.approximation import Approximates
from ..running.trial.bench import Bench
from ..running.trial.case import Cases, Evidence, Verdict
from ..running.trial.role import Role
from ..running.trial.trial import Trial
from ..running.trial.writer_bench import WriterBench
from ..subjects.base import Question, Weight


class QuantizerBench(WriterBench):
    """To the kit it is a converter from float32, which gets its weight as an array of values."""

    @property
    def ordinary_probes(self) -> list[Probe]:
        return [self.usual_values()]

    def give(self, *weights: PackedWeight) -> Weight:
        return Weight.of(weights[0])

    @contextmanager
    def asking(self, given: Weight, recycle: bool = False) -> Iterator[Callable[[Call], Arrays]]:
        def ask(call: Call) -> Arrays:
            packed = self.packed(call, given)
            return self.ask(
                Question({"values": call.expected}, self.format.name, given.shape, 0, self.format.params, packed)
            )

        yield ask

    def evidence(self, call: Call, trial: Trial | None = None) -> Evidence:
        arrays = {"values.bin": call.expected}
        answer = trial and trial.answer
        if isinstance(answer, Approximates):
            arrays |= {"actual.bin": answer.written.data, "decoded.bin": answer.found}
            arrays |= {} if answer.is_on_average else {"bounds.bin": answer.allowed}
        elif trial:
            arrays["actual.bin"] = trial.found
        return Evidence(arrays, layout=self.target.layout.name)


def _cases(bench: Bench) -> Cases:
    assert isinstance(bench, QuantizerBench)
    if bench.format.has_codebook:
        raise ConfigError(
            f"{bench.spec.where}.formats: a {bench.format.name} quantizer cannot be checked: honest searches of its "
            "codebook differ by too much for any bound. Remove it from this subject"
        )
    cases = [quantizer_case(bench, probe) for probe in bench.quantizer_probes()]
    for bad in ragged_matrices(bench.format, bench.scope) if bench.spec.guards else ():
        cases.append(bench.case(bad.name, bad.purpose, partial(_check_refusal, bench, bad), work=bad.work))
    return Cases(cases)


def _check_refusal(bench: Bench, bad: BadInput) -> Verdict:
    ones = weight_of_floats(np.ones(bad.shape), "F32", bench.contract)
    return expect_refusal(bench, Call((ones,)), bench.give(ones), bad.describe(bench.format))


ROLE = Role(
    SIGNATURES["quantize"],
    _cases,
    QuantizerBench,
    own_keys=("feeds",),
    can_check=lambda format: not format.has_codebook,
)

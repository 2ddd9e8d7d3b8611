"""`quantize(values, format)` returns a canonical weight, which the kit must decode to something near `values`."""

from functools import partial

import numpy as np

from contract_fixtures.arrays import DATA, Array, Bytes
from contract_fixtures.suite.bad_inputs import BadInput, ragged_matrices
from contract_fixtures.suite.scope import Limits

from ..errors import ConfigError
from ..running.cases.quantizing import quantizer_case, quantizer_probes
from ..running.trial.bench import Bench
from ..running.trial.case import Cases, Verdict
from ..running.trial.expectations import expect_refusal
from ..running.trial.role import Role
from ..subjects.base import Call, Signature


def _cases(bench: Bench) -> Cases:
    spec, format = bench.spec, bench.format
    if format.has_codebook:
        raise ConfigError(
            f"{spec.where}.formats: a {format.name} quantizer cannot be checked: honest searches of its codebook "
            "differ by too much for any bound. Remove it from this subject"
        )
    cases = [
        quantizer_case(bench, probe, lambda values: (values, _ask(bench, values))) for probe in quantizer_probes(bench)
    ]
    if spec.guards:
        cases += [
            bench.case(bad.name, bad.purpose, partial(_check_refusal, bench, bad), work=bad.work)
            for bad in ragged_matrices(format, bench.scope)
        ]
    return Cases(cases)


def _ask(bench: Bench, values: Array) -> Bytes:
    format = bench.format
    packed = bench.target.packed(Limits().shape(format, values.shape))  # a guard's values may be ragged
    return bench.subject.ask(Call({"values": values}, format.name, values.shape, 0, format.params, packed))[DATA]


def _check_refusal(bench: Bench, bad: BadInput) -> Verdict:
    return expect_refusal(partial(_ask, bench, np.ones(bad.shape, np.float32)), bad.describe(bench.format))


ROLE = Role(
    Signature("quantize", ("values", "format"), DATA, pointers={"x": "values"}),
    keys=("guards",),
    cases=_cases,
    can_check=lambda format: not format.has_codebook,
    takes_weight=False,
    call_once=lambda bench: _ask(bench, bench.standard_weight().decode()),
)

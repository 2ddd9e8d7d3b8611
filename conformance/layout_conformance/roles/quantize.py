"""`quantize(values, format)` returns canonical bytes, which the kit must decode to something near `values`."""

from functools import partial

import numpy as np

from contract_fixtures.arrays import DATA, Array
from contract_fixtures.suite.bad_inputs import BadInput, ragged_matrices
from contract_fixtures.suite.quantizer_inputs import PURPOSES, QuantizerProbe, quantizer_input, quantizer_plan

from ..diagnosis.quantizers import examine_quantizer
from ..errors import ConfigError
from ..subjects.base import Call, Signature
from ..trial.bench import Bench
from ..trial.case import Case, Cases, Evidence, Verdict
from ..trial.expectations import DecodesTo, DecodesToOnAverage, expect_refusal
from ..trial.role import Role


def _cases(bench: Bench) -> Cases:
    spec, format = bench.spec, bench.format
    if format.codebook:
        raise ConfigError(
            f"{spec.where}.formats: a {format.name} quantizer cannot be checked: honest searches of its codebook "
            "differ by too much for any bound. Remove it from this subject"
        )
    cases = [_case(bench, probe) for probe in quantizer_plan(format, bench.scope)]
    if spec.guards:
        cases += [
            bench.case(bad.name, bad.purpose, partial(_check_refusal, bench, bad))
            for bad in ragged_matrices(format, bench.scope)
        ]
    return Cases(cases)


def _case(bench: Bench, probe: QuantizerProbe) -> Case:
    values = partial(quantizer_input, bench.format, probe.kind, probe.shape)
    return bench.case(
        probe.name,
        PURPOSES[probe.kind],
        lambda: _check(bench, probe, values()),
        lambda: [values()],
        lambda: Evidence({"values.bin": values()}),
    )


def _quantize(bench: Bench, values: Array, expectation: type[DecodesTo] = DecodesTo) -> DecodesTo:
    data = bench.subject.ask(Call({"values": values}, bench.format.name, values.shape))[DATA]
    return expectation(bench.format, values, data, bench.scope.revision)


def _check(bench: Bench, probe: QuantizerProbe, values: Array) -> Verdict:
    answer = _quantize(bench, values, DecodesToOnAverage if probe.kind == "natural" else DecodesTo)
    if answer.holds:
        return Verdict("passed", share=answer.share)
    examine = partial(examine_quantizer, bench, probe, answer, partial(_quantize, bench))
    return Verdict("failed", answer.summary(), examine=examine, evidence=partial(_evidence, answer))


def _evidence(answer: DecodesTo) -> Evidence:
    return Evidence(
        {
            "values.bin": answer.values,
            "actual.bin": answer.data,
            "decoded.bin": answer.decoded if answer.is_whole else None,
            "bounds.bin": None if isinstance(answer, DecodesToOnAverage) else answer.allowed,
        }
    )


def _check_refusal(bench: Bench, bad: BadInput) -> Verdict:
    return expect_refusal(partial(_quantize, bench, np.ones(bad.shape, np.float32)), bad.describe(bench.format))


ROLE = Role(
    Signature("quantize", ("values", "format"), DATA, pointers={"x": "values"}),
    keys=("guards",),
    cases=_cases,
    call_once=lambda bench: _quantize(bench, bench.standard_weight().decode()),
)

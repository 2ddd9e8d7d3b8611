"""`quantize(values, format)` returns a canonical weight, which the kit must decode to something near `values`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from contract_fixtures.arrays import DATA, Array, Bytes
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite.bad_inputs import BadInput, ragged_matrices
from contract_fixtures.suite.quantizer_inputs import PURPOSES, QuantizerProbe, quantizer_input, quantizer_plan
from contract_fixtures.suite.scope import Limits
from contract_fixtures.suite.tensor_values import tensor_quantizer_input, tensor_quantizer_plan

from ..diagnosis.quantizers import examine_quantizer
from ..diagnosis.writers import examine_writer
from ..errors import ConfigError
from ..subjects.base import Call, Signature
from ..trial.approximation import AGAINST_PLAIN, IN_STEPS, NOTHING, Approximates
from ..trial.bench import Bench
from ..trial.case import Case, Cases, Evidence, Verdict
from ..trial.expectations import DecodesTo, DecodesToOnAverage, expect_refusal
from ..trial.role import Role

# In a group of one value, every element has the same error, which no average brings down.
_AVERAGES = {"natural": AGAINST_PLAIN, "constant": NOTHING}


def _cases(bench: Bench) -> Cases:
    spec, format = bench.spec, bench.format
    if format.has_codebook:
        raise ConfigError(
            f"{spec.where}.formats: a {format.name} quantizer cannot be checked: honest searches of its codebook "
            "differ by too much for any bound. Remove it from this subject"
        )
    if isinstance(format, TensorFormat):
        inputs, check = partial(tensor_quantizer_input, format), _check_tensors
        probes = tensor_quantizer_plan(format, bench.scope)
    else:
        inputs, check = partial(quantizer_input, format), _check_blocks
        probes = quantizer_plan(format, bench.scope)
    cases = [_case(bench, probe, partial(inputs, probe.kind, probe.shape), check) for probe in probes]
    if spec.guards:
        cases += [
            bench.case(bad.name, bad.purpose, partial(_check_refusal, bench, bad))
            for bad in ragged_matrices(format, bench.scope)
        ]
    return Cases(cases)


def _case(
    bench: Bench,
    probe: QuantizerProbe,
    values: Callable[[], Array],
    check: Callable[[Bench, QuantizerProbe, Array], Verdict],
) -> Case:
    return bench.case(
        probe.name,
        PURPOSES[probe.kind],
        lambda: check(bench, probe, values()),
        lambda: [values()],
        lambda: Evidence({"values.bin": values()}),
    )


def _ask(bench: Bench, values: Array) -> Bytes:
    format = bench.format
    packed = bench.target.packed(Limits().shape(format, values.shape))  # a guard's values may be ragged
    return bench.subject.ask(Call({"values": values}, format.name, values.shape, 0, format.params, packed))[DATA]


def _check_tensors(bench: Bench, probe: QuantizerProbe, values: Array) -> Verdict:
    def quantized(values: Array, average: str = IN_STEPS) -> Approximates:
        return Approximates(
            bench.target.weight(_ask(bench, values), values.shape), values, bench.scope.revision, average
        )

    def ordinary() -> Approximates:
        assert isinstance(bench.format, TensorFormat)
        return quantized(tensor_quantizer_input(bench.format, "steps", bench.limits.telling_shape(bench.format)))

    result = quantized(values, _AVERAGES.get(probe.kind, IN_STEPS))
    if result.holds:
        return Verdict("passed", share=result.share)
    saved = {"values": values, "actual": result.answer.data, "decoded": result.decoded, "bounds": result.allowed}
    evidence = partial(Evidence, {f"{name}.bin": array for name, array in saved.items()}, None, result.answer.layout)
    return Verdict("failed", result.summary(), examine=partial(examine_writer, result, ordinary), evidence=evidence)


def _quantize(bench: Bench, values: Array, expectation: type[DecodesTo] = DecodesTo) -> DecodesTo:
    return expectation(bench.block_format, values, _ask(bench, values), bench.scope.revision)


def _check_blocks(bench: Bench, probe: QuantizerProbe, values: Array) -> Verdict:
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
    return expect_refusal(partial(_ask, bench, np.ones(bad.shape, np.float32)), bad.describe(bench.format))


ROLE = Role(
    Signature("quantize", ("values", "format"), DATA, pointers={"x": "values"}),
    keys=("guards",),
    cases=_cases,
    can_check=lambda format: not format.has_codebook,
    takes_weight=False,
    call_once=lambda bench: _ask(bench, bench.standard_weight().decode()),
)

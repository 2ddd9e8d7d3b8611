"""The cases of whatever turns values into a weight: a quantizer, or a converter that must requantize."""

import math
from collections.abc import Callable
from functools import partial

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.suite.quantizer_inputs import PURPOSES, QuantizerProbe, quantizer_input, quantizer_plan
from contract_fixtures.suite.tensor_values import tensor_quantizer_input, tensor_quantizer_plan

from ...diagnosis.writers.quantizers import examine_quantizer
from ...diagnosis.writers.tensors import examine_writer
from ..trial.approximation import AGAINST_PLAIN, IN_STEPS, NOTHING, Approximates
from ..trial.bench import Bench
from ..trial.case import Case, Evidence, Verdict
from ..trial.expectations import DecodesTo, DecodesToOnAverage
from .fencing import fenced

# From some values: those that the subject really got, and the bytes that it wrote, in the layout of `bench.target`.
Write = Callable[[Array], tuple[Array, Bytes]]

# In a group of one value, every element has the same error, which no average brings down.
_AVERAGES = {"natural": AGAINST_PLAIN, "constant": NOTHING}


def quantizer_probes(bench: Bench) -> list[QuantizerProbe]:
    format = bench.target.format
    if isinstance(format, TensorFormat):
        return tensor_quantizer_plan(format, bench.scope)
    return quantizer_plan(format, bench.scope)


def _values(format: AnyFormat, probe: QuantizerProbe) -> Array:
    if isinstance(format, TensorFormat):
        return tensor_quantizer_input(format, probe.kind, probe.shape)
    return quantizer_input(format, probe.kind, probe.shape)


def quantizer_case(bench: Bench, probe: QuantizerProbe, write: Write) -> Case:
    values = partial(_values, bench.target.format, probe)
    check = _check_tensors if isinstance(bench.target.format, TensorFormat) else _check_blocks
    case = bench.case(
        probe.name,
        PURPOSES[probe.kind],
        lambda: check(bench, probe, values(), write),
        lambda: [values()],
        lambda: Evidence({"values.bin": values()}),
        work=math.prod(probe.shape),
    )
    return fenced(bench, case) if probe.kind == "large" else case


def _check_tensors(bench: Bench, probe: QuantizerProbe, values: Array, write: Write) -> Verdict:
    def quantized(values: Array, average: str = IN_STEPS) -> Approximates:
        given, data = write(values)
        return Approximates(bench.target.weight(data, values.shape), given, bench.scope.revision, average)

    def ordinary() -> Approximates:
        format = bench.target.format
        return quantized(_values(format, QuantizerProbe("steps", bench.limits.telling_shape(format))))

    result = quantized(values, _AVERAGES.get(probe.kind, IN_STEPS))
    if result.holds:
        return Verdict("passed", share=result.share)
    saved = {"values": result.values, "actual": result.answer.data, "decoded": result.decoded, "bounds": result.allowed}
    evidence = partial(Evidence, {f"{name}.bin": array for name, array in saved.items()}, None, result.answer.layout)
    return Verdict("failed", result.summary(), examine=partial(examine_writer, result, ordinary), evidence=evidence)


def _quantize(bench: Bench, write: Write, values: Array, expectation: type[DecodesTo] = DecodesTo) -> DecodesTo:
    target = bench.target
    assert isinstance(target.format, BlockFormat)
    given, data = write(values)
    if not target.layout.is_canonical:
        data = target.weight(data, values.shape).to_layout(target.format.canonical_layout).data
    return expectation(target.format, given, data, bench.scope.revision)


def _check_blocks(bench: Bench, probe: QuantizerProbe, values: Array, write: Write) -> Verdict:
    answer = _quantize(bench, write, values, DecodesToOnAverage if probe.kind == "natural" else DecodesTo)
    if answer.holds:
        return Verdict("passed", share=answer.share)
    examine = partial(examine_quantizer, bench, probe, answer, partial(_quantize, bench, write))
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

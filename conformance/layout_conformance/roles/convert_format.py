"""With `to`, `convert(weight)` returns the weight in another format, and is judged by what that decodes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.plan import pair_plan
from contract_fixtures.suite.plans.conversions import REQUANTIZING_SINCE, Conversion
from contract_fixtures.suite.probes import Inputs, Probe, inputs_for
from contract_fixtures.suite.quantizer_inputs import PURPOSES
from contract_fixtures.suite.real_weights import without_disputed_blocks
from contract_fixtures.suite.scope import case_name

from ..diagnosis.examiner import examine_trial
from ..diagnosis.writers.tensors import examine_writer, misread_source
from ..errors import ConfigError
from ..models.checkpoints.tensors import Checkpoint, Tensor
from ..running.cases.guards import guard_cases
from ..running.cases.model import first_failure, slabs
from ..running.cases.pairs import feed_conflict, through_consumer
from ..running.cases.probes import probe_case
from ..running.cases.quantizing import quantizer_case, quantizer_probes
from ..running.trial.approximation import AGAINST_PLAIN, Approximates
from ..running.trial.bench import Bench, Use
from ..running.trial.case import PASSED, Case, Cases, Diagnosis, Evidence, Verdict
from ..running.trial.expectations import WithinBound
from ..running.trial.read_back import exam_shape, read_values
from ..running.trial.role import Role, hold_weight
from ..subjects.base import Refused, Weight


@lru_cache(maxsize=64)
def _conversion_between(source: AnyFormat, target: AnyFormat, contract: Contract) -> Conversion:
    return Conversion(source, target, contract)


def _conversion(bench: Bench) -> Conversion:
    return _conversion_between(bench.format, bench.target.format, bench.contract)


def _standard(bench: Bench) -> str:
    """What it is held to, and why."""
    source, target = bench.format.name, bench.target.format.name
    if _conversion(bench).is_exact:
        return f"{target} can hold every value of {source}, so none may change"
    return f"{target} cannot hold the values of {source} exactly, so it is judged as a quantizer is"


def _cases(bench: Bench) -> Cases:
    if bench.target.format.has_codebook or bench.scope.revision < 2:
        reason = (
            "no bound fits a search of its codebook" if bench.scope.revision > 1 else "suite revision 1 has no case"
        )
        raise ConfigError(f"{bench.spec.where}.to: a converter to {bench.spec.to} cannot be checked: {reason}")
    conversion = _conversion(bench)
    cases = [_case(bench, probe, partial(_check, bench, probe)) for probe in conversion.probes(bench.scope)]
    usual = Probe("wide", bench.format.name, exam_shape(bench))
    if conversion.is_exact and not conversion.held_exactly(bench.inputs(usual).weight).all():
        purpose = f"groups that {bench.spec.to} cannot keep exactly are refused, or come as near as a quantizer's"
        case = _case(bench, usual, partial(_check_out_of_range, bench, usual))
        cases.append(replace(case, name=case_name("out-of-range", usual.shape), purpose=purpose))
    if not conversion.is_exact and bench.scope.revision >= REQUANTIZING_SINCE:
        cases += _quantizer_cases(bench)
    guards = guard_cases(bench) if bench.spec.guards else []
    return Cases([*cases, *guards], note=f"{bench.spec.name}: {_standard(bench)}")


def _case(bench: Bench, probe: Probe, check: partial[Verdict]) -> Case:
    case = probe_case(bench, probe, check)
    return replace(case, purpose=f"{case.purpose}; {_standard(bench)}")


def _quantizer_cases(bench: Bench) -> list[Case]:
    """A source of floats takes all of a quantizer's inputs. Any other holds only its own values."""
    probes = quantizer_probes(bench)
    if _conversion(bench).float_type:
        cases = [quantizer_case(bench, probe, partial(_requantize, bench)) for probe in probes]
    else:
        shapes = [bench.limits.shape(bench.format, probe.shape) for probe in probes if probe.kind == "natural"]
        weights = [Probe("wide", bench.format.name, shape) for shape in shapes]
        cases = [
            replace(
                probe_case(bench, probe, partial(_check_on_average, bench, probe)),
                name=case_name("natural", probe.shape),
                purpose=PURPOSES["natural"],
            )
            for probe in weights
        ]
    return [replace(case, name=f"requantize-{case.name}", group="requantize") for case in cases]


def _requantize(bench: Bench, values: Array) -> tuple[Array, Bytes]:
    weight = _conversion(bench).of_floats(values)
    with hold_weight(bench, bench.give(weight), False) as use:
        return weight.decode(), use(None)


def _check_on_average(bench: Bench, probe: Probe) -> Verdict:
    inputs = bench.inputs(probe)
    return _judge(bench, inputs, replace(_convert(bench, inputs.weight), average=AGAINST_PLAIN, is_requantized=True))


def _admit(bench: Bench, inputs: Inputs) -> Inputs:
    conversion = _conversion(bench)
    weight = conversion.within_range(inputs.weight) if conversion.is_exact else inputs.weight
    return inputs if weight is inputs.weight else Inputs(weight, inputs.grade, probe=inputs.probe)


def _convert(bench: Bench, weight: PackedWeight) -> Approximates:
    with hold_weight(bench, bench.give(weight), False) as use:
        return _beside(bench, weight, bench.target.weight(use(None), weight.shape))


def _beside(bench: Bench, weight: PackedWeight, answer: PackedWeight) -> Approximates:
    conversion = _conversion(bench)
    exact = conversion.held_exactly(weight) if conversion.is_exact else None
    return Approximates(answer, weight.decode(), bench.scope.revision, exact=exact)


def _judge(bench: Bench, inputs: Inputs, result: Approximates) -> Verdict:
    if result.holds:
        return Verdict("passed", share=None if result.is_all_exact else result.share)
    trial = bench.compare(inputs, bench.give(inputs.weight), result.decoded)

    def examine() -> Diagnosis:
        """What is wrong may show in the target's terms, or else in the source's."""
        if not result.is_all_exact and (found := misread_source(inputs.weight.to_layout(bench.layout_read), result)):
            return found
        found = examine_writer(result, lambda: _convert(bench, _admit(bench, _usual_inputs(bench)).weight))
        has_edges = isinstance(bench.format, TensorFormat) and bench.format.edges(inputs.weight.shape)
        if not result.is_all_exact or (found.fault != "unknown" and not has_edges):
            return found
        as_read = examine_trial(bench, trial)
        return as_read if found.fault == "unknown" or as_read.fault == "ragged-edge" else found

    def evidence() -> Evidence:
        saved = trial.evidence()
        return replace(saved, arrays={**saved.arrays, "bounds.bin": result.allowed, "written.bin": result.answer.data})

    return Verdict("failed", result.summary(), trial=trial, examine=examine, evidence=evidence)


def _usual_inputs(bench: Bench) -> Inputs:
    return bench.inputs(Probe("wide", bench.format.name, exam_shape(bench)))


def _check(bench: Bench, probe: Probe) -> Verdict:
    inputs, conversion = _admit(bench, bench.inputs(probe)), _conversion(bench)
    if conversion.is_exact and not conversion.held_exactly(inputs.weight).all():  # it has no group that is in range
        inputs = _admit(bench, _usual_inputs(bench))
    try:
        return _judge(bench, inputs, _convert(bench, inputs.weight))
    except Refused:
        if probe.kind == "tail":
            return PASSED
        raise


def _check_out_of_range(bench: Bench, probe: Probe) -> Verdict:
    inputs = bench.inputs(probe)
    try:
        return _judge(bench, inputs, _convert(bench, inputs.weight))
    except Refused:
        return PASSED


def _pair_cases(converter: Bench, consumer: Bench, kind: str) -> list[Case]:
    limits = converter.limits & consumer.limits
    limits &= replace(limits, in_multiple=converter.format.unit, rows_multiple=converter.format.rows_multiple)
    probes = pair_plan(consumer.format, replace(consumer.scope, limits=limits), multiplies=consumer.role.multiplies)
    # What comes back need not have few bits, whatever went in.
    by_name = {
        case_name(kind, each.shape, each.batch): replace(each, kind="wide") if each.kind == "narrow" else each
        for each in probes
    }
    purpose = f"runs the converter's real output through {consumer.spec.name!r}"
    return [
        replace(
            converter.case(name, purpose, partial(_check_pair, converter, consumer, probe), work=probe.work),
            group="pair",
        )
        for name, probe in by_name.items()
    ]


def _check_pair(converter: Bench, consumer: Bench, probe: Probe) -> Verdict:
    if conflict := feed_conflict(converter.spec, consumer.spec.name, consumer.layout_read):
        return conflict
    inputs = _admit(converter, converter.inputs(Probe("wide", converter.format.name, probe.shape)))
    result = _convert(converter, inputs.weight)
    if not result.holds:
        return _judge(converter, inputs, result)
    converted = inputs_for(probe, result.answer.to_layout(consumer.format.canonical_layout))
    return through_consumer(converter, consumer, converted, Weight.of(result.answer))


@contextmanager
def _hold(bench: Bench, given: Weight, recycle: bool) -> Iterator[Use]:
    """Seen through the reference, it is a decoder, and can be examined as one."""
    with hold_weight(bench, given, recycle) as use:
        yield lambda x: bench.target.weight(use(x), given.shape).decode()


def _expect(_bench: Bench, inputs: Inputs, found: Array) -> WithinBound:
    return WithinBound(inputs.expected, found, np.zeros(found.shape), "W")


def _check_tensor(bench: Bench, _model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    def judged(weight: PackedWeight) -> Verdict:
        inputs = _admit(bench, Inputs(without_disputed_blocks(weight, bench.scope), "wide"))
        return _judge(bench, inputs, _convert(bench, inputs.weight))

    return first_failure((where, judged(weight)) for where, weight in slabs(bench, tensor, every_expert, decoded=True))


def variant_of(converter: Role) -> Role:
    return replace(
        converter,
        cases=_cases,
        hold=_hold,
        expect=_expect,
        read_back=read_values,
        admit=_admit,
        pair_cases=_pair_cases,
        call_once=lambda bench: _convert(bench, _admit(bench, _usual_inputs(bench)).weight),
        check_tensor=_check_tensor,
        writes_layout=False,
        takes_any_probe=False,
    )

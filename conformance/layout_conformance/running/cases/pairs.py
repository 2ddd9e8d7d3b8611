"""Cases across a boundary: declarations that must agree, and a converter's real output in the real consumer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from contract_fixtures.spec.contract import OPERAND_KEYS, Interface
from contract_fixtures.suite.calls import Call, matrix_call
from contract_fixtures.suite.plan import pair_plan
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import case_name

from ...diagnosis.examiner import examine_trial
from ...subjects.base import SubjectError, Weight
from ...subjects.spec import SubjectSpec
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Diagnosis, Verdict
from ..trial.trial import Trial
from .probes import judge, probe_case


def _mismatch(conflict: str) -> Verdict | None:
    return Verdict("failed", diagnosis=Diagnosis("layout-mismatch", conflict)) if conflict else None


def _declaration_case(bench: Bench, name: str, purpose: str, failure: Verdict | None) -> Case:
    case = bench.case(case_name(name, bench.limits.telling_shape(bench.format)), purpose, lambda: failure or PASSED)
    return replace(case, runs_code=False)


def feed_conflict(spec: SubjectSpec, fed: str, reads: str) -> Verdict | None:
    if spec.layout == reads:
        return None
    return _mismatch(
        f"declares that it writes {spec.layout}, but {fed!r}, which it feeds, declares that it reads {reads}"
    )


def feeds_case(bench: Bench, fed: str, reads: str) -> Case:
    purpose = "the converter writes the layout that its consumer reads"
    return _declaration_case(bench, "feeds", purpose, feed_conflict(bench.spec, fed, reads))


def implements_case(bench: Bench, interface: Interface) -> Case:
    spec = bench.spec
    contract = bench.contract
    layouts = {"layout": (spec.layout, interface.layout), "source": (spec.source_layout, interface.source)}
    promises = layouts | {key: (spec.operand_keys.get(key), interface.operands.get(key)) for key in OPERAND_KEYS}
    conflicts = [
        f"declares {key} = {declared}, but {contract.name} {contract.version} says {promised} "
        f"for the interface {interface.name!r}"
        for key, (declared, promised) in promises.items()
        if declared != promised
    ]
    return _declaration_case(
        bench, "implements", "the subject declares its interface's layout", _mismatch("; ".join(conflicts))
    )


def pair_cases(converter: Bench, consumer: Bench, kind: str) -> list[Case]:
    return _cases(converter, consumer, kind, partial(_check, converter, consumer))


def private_pair_cases(converter: Bench, consumer: Bench, kind: str) -> list[Case]:
    """The consumer of a private layout gets every weight through its converter already."""
    return _cases(converter, consumer, kind, lambda probe: judge(consumer, consumer.trial(consumer.call_for(probe))))


def _cases(converter: Bench, consumer: Bench, kind: str, check: Callable[[Probe], Verdict]) -> list[Case]:
    scope = replace(consumer.scope, limits=converter.limits & consumer.limits)
    probes = pair_plan(converter.format, scope, multiplies=consumer.multiplies)
    by_name = {case_name(kind, probe.shape, probe.batch): probe for probe in probes}
    purpose = f"runs the converter's real output through {consumer.spec.name!r}"
    return [
        replace(
            probe_case(consumer, probe),
            subject=converter.spec.name,
            name=name,
            purpose=purpose,
            check=partial(check, probe),
            group="pair",
        )
        for name, probe in by_name.items()
    ]


def _check(converter: Bench, consumer: Bench, probe: Probe) -> Verdict:
    if conflict := feed_conflict(converter.spec, consumer.spec.name, consumer.layout_read):
        return conflict
    call = consumer.call_for(probe)
    converted = converter.trial(matrix_call(call.weight, call.grade))
    if not converted.answer.is_whole:  # the consumer could read past the end
        return judge(converter, converted)
    written = Weight.of(converter.target.weight(converted.found, probe.shape))
    return through_consumer(converter, consumer, call, written, converted)


def through_consumer(
    converter: Bench, consumer: Bench, call: Call, written: Weight, converted: Trial | None = None
) -> Verdict:
    try:
        trial = consumer.trial(call, written)
    except SubjectError as error:
        raise type(error)(f"feeds {consumer.spec.name!r}, which {error}") from None
    return judge(consumer, trial, partial(_examine, converter, converted, consumer, trial))


def _examine(converter: Bench, converted: Trial | None, consumer: Bench, trial: Trial) -> Diagnosis:
    if converted and not converted.holds:
        return examine_trial(converter, converted)
    alone = examine_trial(consumer, trial)
    before = converter.spec.source_layout
    if converted and alone.fault == "wrong-layout" and alone.details.get("layout") == before:
        message = (
            f"moves the blocks to {converter.spec.layout}, but {consumer.spec.name!r} takes {before} and orders them "
            "itself, so they are moved twice"
        )
        return Diagnosis("permuted-twice", message, {**alone.details, "rule": 4})
    return Diagnosis(alone.fault, alone.message, {**alone.details, "culprit": consumer.spec.name})

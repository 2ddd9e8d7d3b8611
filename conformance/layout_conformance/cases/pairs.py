"""Cases across a boundary: declarations that must agree, and a converter's real output in the real consumer."""

from functools import partial

from contract_fixtures.contract import Interface
from contract_fixtures.plan import READ_BACK_BATCH
from contract_fixtures.probes import Probe, Vectors

from ..config.model import SubjectSpec
from ..diagnosis.examiner import diagnose
from ..diagnosis.faults import Diagnosis
from ..subjects.base import SubjectError, Weight
from .bench import Bench
from .case import PASSED, Case, Verdict, case_name
from .values import judge


def _declaration_case(bench: Bench, name: str, purpose: str, conflict: str | None) -> Case:
    verdict = Verdict("failed", diagnosis=Diagnosis("layout-mismatch", conflict)) if conflict else PASSED
    shape = bench.spec.limits.telling_shape(bench.format)
    return Case(bench.spec.name, bench.format.name, case_name(name, shape), purpose, lambda: verdict)


def _feed_conflict(spec: SubjectSpec, fed: SubjectSpec | Interface) -> str | None:
    if spec.layout == fed.reads:
        return None
    return (
        f"declares that it writes {spec.layout}, but {fed.name!r}, which it feeds, declares that it reads {fed.reads}"
    )


def feeds_case(bench: Bench, fed: SubjectSpec | Interface) -> Case:
    purpose = "the converter writes the layout that its consumer reads"
    return _declaration_case(bench, "feeds", purpose, _feed_conflict(bench.spec, fed))


def implements_case(bench: Bench, interface: Interface) -> Case:
    spec, contract = bench.spec, bench.contract
    conflicts = [
        f"declares {key} = {getattr(spec, key)}, but {contract.name} {contract.version} says {getattr(interface, key)} "
        f"for the interface {interface.name!r}"
        for key in ("layout", "source")
        if getattr(spec, key) != getattr(interface, key)
    ]
    return _declaration_case(bench, "implements", "the subject declares its interface's layout", "; ".join(conflicts))


def pair_cases(converter: Bench, consumer: Bench, name: str = "pair") -> list[Case]:
    format, limits = converter.format, converter.spec.limits & consumer.spec.limits
    small, large = limits.telling_shape(format), limits.telling_shape(format, (2 * format.unit, 3 * format.unit))
    if consumer.spec.role == "matmul":
        probes = [Probe("narrow", format.name, small, READ_BACK_BATCH), Probe("dense", format.name, small, 1)]
        probes.append(Probe("dense", format.name, large, 3))
    else:
        probes = [Probe("wide", format.name, small), Probe("shape", format.name, large)]
    purpose = f"runs the converter's real output through {consumer.spec.name!r}"
    by_name = {
        case_name(name, probe.shape, probe.batch): probe for probe in (limits.fit(format, each) for each in probes)
    }
    return [
        Case(converter.spec.name, format.name, case, purpose, partial(_check, converter, consumer, probe))
        for case, probe in by_name.items()
    ]


def _check(converter: Bench, consumer: Bench, probe: Probe) -> Verdict:
    if conflict := _feed_conflict(converter.spec, consumer.spec):
        return Verdict("failed", diagnosis=Diagnosis("layout-mismatch", conflict))
    vectors = consumer.vectors(probe)
    converted = converter.trial(Vectors(vectors.weight, vectors.grade))
    if not converted.is_whole:  # the consumer could read past the end
        return judge(converter, converted)
    try:
        trial = consumer.trial(vectors, Weight(probe.format, consumer.spec.reads, probe.shape, converted.found))
    except SubjectError as error:
        raise type(error)(f"feeds {consumer.spec.name!r}, which {error}") from None
    if trial.holds:
        return judge(consumer, trial)
    if not converted.holds:
        return Verdict("failed", trial.summary(), diagnose(converter, converted), trial)
    alone, source = diagnose(consumer, trial), converter.spec.source
    if alone.fault == "wrong-layout" and alone.details.get("layout") == source:
        message = (
            f"moves the blocks to {converter.spec.layout}, but {consumer.spec.name!r} takes {source} and orders them "
            "itself, so they are moved twice"
        )
        diagnosis = Diagnosis("permuted-twice", message, {**alone.details, "rule": 4})
    else:
        diagnosis = Diagnosis(alone.fault, alone.message, {**alone.details, "culprit": consumer.spec.name})
    return Verdict("failed", trial.summary(), diagnosis, trial)

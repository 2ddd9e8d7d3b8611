"""Put each specimen through the suite, as a user's subject would be, and record what the kit said."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures import load_contract
from contract_fixtures.suite.scope import Limits

from ..config.model import Config, Options
from ..running.runner import Suite
from ..running.trial.meter import CheckUse
from ..subjects.spec import SubjectSpec
from . import (
    activation_faults,
    block_faults,
    edge_faults,
    honest,
    loader_faults,
    loop_faults,
    memory_faults,
    order_faults,
    part_faults,
    quantizer_faults,
    routing_faults,
    state_faults,
    tensor_honest,
    tensor_order_faults,
    tensor_scale_faults,
    zero_point_faults,
)
from .specimen import HONEST, Specimen
from .tensor_parts import TENSOR_FORMATS

FAILURES_JUDGED = 3

_SUBJECT, _CONSUMER = "subject", "consumer"


@dataclass(frozen=True)
class Failure:
    case: str
    fault: str  # the name given, or "error" for a case that reached no verdict
    message: str


@dataclass(frozen=True)
class Finding:
    """What the kit said about one specimen with one format."""

    fault: str
    variant: str
    role: str
    format: str
    cases: int
    failures: tuple[Failure, ...]
    tolerance_used: float
    checks: Mapping[str, CheckUse]  # those that were tried or made calls

    @property
    def caught(self) -> bool:
        return any(failure.fault != "error" for failure in self.failures)

    @property
    def misnamings(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.fault not in (self.fault, "unknown", "error")]

    @property
    def rightly_named(self) -> bool:
        return not self.misnamings and any(failure.fault == self.fault for failure in self.failures)


def library() -> list[Specimen]:
    modules = (
        order_faults,
        block_faults,
        loop_faults,
        activation_faults,
        state_faults,
        memory_faults,
        loader_faults,
        quantizer_faults,
        honest,
        zero_point_faults,
        tensor_order_faults,
        tensor_scale_faults,
        edge_faults,
        tensor_honest,
        routing_faults,
        part_faults,
    )
    return [*honest.undeclared(), *(specimen for module in modules for specimen in module.specimens())]


def examine_format(format: str, faults: Collection[str], every_case: bool, every_role: bool) -> list[Finding]:
    variants = defaultdict(list)
    for each in library():
        if each.fault in faults and format in each.formats:
            variants[each.fault, each.variant].append(each)
    findings = []
    for (fault, _), roles in variants.items():
        # A fault that is the same in several roles takes them in turn, format by format. Those of several
        # tensors have too few formats for that.
        turn = list(roles[0].formats).index(format) % len(roles)
        chosen = roles if every_role or fault == HONEST or format in TENSOR_FORMATS else [roles[turn]]
        findings += [examine(specimen, format, every_case) for specimen in chosen]
    return findings


def examine(specimen: Specimen, format: str, every_case: bool = False) -> Finding:
    failures: list[Failure] = []
    shares = []
    # Faulty subjects overflow and make NaNs, which is for the verdict to notice.
    with (
        closing(_suite(specimen, format, "standard" if every_case else specimen.level)) as suite,
        np.errstate(all="ignore"),
    ):
        cases = [case for case in suite.cases if case.subject == _SUBJECT]
        likely = {case.id for case in cases if re.search(specimen.shown_by, case.name)}
        for case in sorted(cases, key=lambda case: case.id not in likely):
            enough = len(failures) >= (FAILURES_JUDGED if case.id in likely else 1)
            if enough and not every_case and specimen.fault != HONEST:
                break
            verdict = suite.run(case)
            shares.append(verdict.share or 0.0)
            if verdict.diagnosis:
                failures.append(Failure(case.name, verdict.diagnosis.fault, verdict.diagnosis.message))
            elif verdict.outcome != "passed":
                failures.append(Failure(case.name, "error", verdict.message))
    used = {name: use for name, use in suite.meter.uses.items() if use.tried or use.calls}
    return Finding(
        specimen.fault, specimen.variant, specimen.role, format, len(shares), tuple(failures), max(shares), used
    )


def _suite(specimen: Specimen, format: str, level: str) -> Suite:
    contract = load_contract()

    def members() -> Iterator[tuple[SubjectSpec, Specimen]]:
        for name, each in ((_SUBJECT, specimen), (_CONSUMER, specimen.feeds)):
            if each:
                read = format if name == _SUBJECT else specimen.declares.get("to", format)
                source, written = contract.format(read), contract.format(each.declares.get("to", read))
                declares: dict[str, Any] = {
                    "layout": written.canonical_layout,
                    "source_layout": source.canonical_layout,
                    **each.declares,
                }
                layouts = (contract.layout(declares[key]) for key in ("layout", "source_layout"))
                limits = declares.pop("limits", Limits()).within(*layouts)
                if written is not source:
                    limits &= Limits(written.rows_multiple, written.elements)
                feeds = _CONSUMER if each.feeds else None
                yield SubjectSpec(name, each.role, (read,), feeds=feeds, limits=limits, **declares), each

    subjects = {spec.name: each.open(spec) for spec, each in members()}
    config = Config(Path(), contract, {name: each.spec for name, each in subjects.items()}, level)
    return Suite(config, Options(progress=lambda _: None), subjects)

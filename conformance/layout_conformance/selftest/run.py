"""Put each specimen through the suite, as a user's subject would be, and record what the kit said."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures import load_contract
from contract_fixtures.suite.scope import Limits

from ..config.model import Config, Options
from ..running.runner import Suite
from ..running.trial.case import Case, Verdict, run_check
from ..running.trial.meter import CheckUse
from ..subjects.spec import SubjectSpec
from .specimen import HONEST, Specimen

FAILURES_JUDGED = 3
NO_VERDICT = "error"

_SUBJECT = "subject"
_CONSUMER = "consumer"


@dataclass(frozen=True)
class FailedCase:
    case: str
    fault: str  # the name given, or NO_VERDICT
    message: str


@dataclass(frozen=True)
class SpecimenResult:
    """What the kit said about one specimen with one format."""

    fault: str
    variant: str
    role: str
    format: str
    cases: int
    failures: tuple[FailedCase, ...]
    tolerance_used: float
    checks: Mapping[str, CheckUse] = field(default_factory=dict)  # those that were tried or made calls
    also_true: tuple[str, ...] = ()
    diagnosis_seconds: float = 0.0

    @property
    def true_names(self) -> tuple[str, ...]:
        return (self.fault, *self.also_true)

    @property
    def caught(self) -> bool:
        return any(failure.fault != NO_VERDICT for failure in self.failures)

    @property
    def misnamings(self) -> list[FailedCase]:
        return [failure for failure in self.failures if failure.fault not in (*self.true_names, "unknown", NO_VERDICT)]

    @property
    def rightly_named(self) -> bool:
        return not self.misnamings and any(failure.fault in self.true_names for failure in self.failures)


def examine(specimen: Specimen, format: str, every_case: bool = False) -> SpecimenResult:
    failures: list[FailedCase] = []
    shares = []
    seconds = 0.0
    with opened(specimen, format, "standard" if every_case else specimen.level) as suite:
        cases = [case for case in suite.cases if case.subject == _SUBJECT]
        likely = {case.id for case in cases if re.search(specimen.shown_by, case.name)}
        for case in sorted(cases, key=lambda case: case.id not in likely):
            enough = len(failures) >= (FAILURES_JUDGED if case.id in likely else 1)
            if enough and not every_case and specimen.fault != HONEST:
                break
            verdict, diagnosis_seconds = _timed_run(suite, case)
            seconds += diagnosis_seconds
            shares.append(verdict.share or 0.0)
            if verdict.diagnosis:
                failures.append(FailedCase(case.name, verdict.diagnosis.fault, verdict.diagnosis.message))
            elif verdict.outcome != "passed":
                failures.append(FailedCase(case.name, NO_VERDICT, verdict.message))
    return SpecimenResult(
        specimen.fault,
        specimen.variant,
        specimen.role,
        format,
        cases=len(shares),
        failures=tuple(failures),
        tolerance_used=max(shares),
        checks={name: use for name, use in suite.meter.uses.items() if use.tried or use.calls},
        also_true=specimen.also_true,
        diagnosis_seconds=seconds,
    )


def _timed_run(suite: Suite, case: Case) -> tuple[Verdict, float]:
    """The case's verdict, and the seconds that its diagnosis took."""
    checked = run_check(case)
    start = time.perf_counter()
    verdict = suite.run(replace(case, check=lambda: checked))
    return verdict, time.perf_counter() - start


@contextmanager
def opened(specimen: Specimen, format: str, level: str = "standard") -> Iterator[Suite]:
    """The suite of a specimen, and of the one that it feeds."""
    contract = load_contract()
    subjects = {_SUBJECT: specimen.open(_spec(_SUBJECT, specimen, format))}
    if specimen.feeds:
        written = specimen.declares.get("to", format)
        subjects[_CONSUMER] = specimen.feeds.open(_spec(_CONSUMER, specimen.feeds, written))
    config = Config(Path(), contract, {name: subject.spec for name, subject in subjects.items()}, level)
    # Faulty subjects overflow and make NaNs, which is for the verdict to notice.
    with closing(Suite(config, Options(progress=lambda _: None), subjects)) as suite, np.errstate(all="ignore"):
        yield suite


def _spec(name: str, specimen: Specimen, format: str) -> SubjectSpec:
    contract = load_contract()
    source = contract.format(format)
    written = contract.format(specimen.declares.get("to", format))
    declares: dict[str, Any] = {
        "layout": written.canonical_layout,
        "source_layout": source.canonical_layout,
        **specimen.declares,
    }
    layouts = (contract.layout(declares[key]) for key in ("layout", "source_layout"))
    limits = declares.pop("limits", Limits()).within(*layouts)
    if written is not source:
        limits &= Limits(written.rows_multiple, written.elements)
    feeds = _CONSUMER if specimen.feeds else None
    return SubjectSpec(name, specimen.role, (format,), feeds=feeds, limits=limits, **declares)

"""What a run may claim: the one outcome from which the exit status, the summary and every report follow."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..running.interfaces import formats_without_subject, released_interfaces_without_subject
from ..running.runner import Suite


@dataclass(frozen=True)
class Gap:
    """Something that was not checked."""

    why: str  # skipped, deselected, interrupted, unfitted or no-subject
    what: list[str]  # case ids, or formats of interfaces
    reason: str = ""


@dataclass(frozen=True)
class Conclusion:
    outcome: str  # holds, violation or incomplete
    gaps: list[Gap]
    errors: list[str]  # what fails the run apart from its cases


def conclude(suite: Suite, records: Mapping[str, Mapping[str, Any]], *, interrupted: Container[str]) -> Conclusion:
    """`records` has those of the suite's cases that ran, by id. `interrupted` has the ids of those still to run."""
    outcomes = {name: record["outcome"] for name, record in records.items()}
    gaps = [gap for gap in _gaps(suite, records, interrupted) if gap.what]
    errors = suite.stale_xfails(records) + released_interfaces_without_subject(suite.config)
    judged = {name for name, record in records.items() if record["outcome"] == "passed" or record["diagnosis"]}
    if not any(case.id in judged for case in suite.cases if case.runs_code):
        errors.append("no answer of any subject was judged")
    else:
        errors += [f"no answer of the subject {name!r} was judged" for name in _silent(suite, records, judged)]
        if gaps and suite.config.strict:
            errors.append("something was not checked, which `strict = true` does not allow")
    if "failed" in outcomes.values():
        return Conclusion("violation", gaps, errors)
    return Conclusion("incomplete" if gaps or errors or "error" in outcomes.values() else "holds", gaps, errors)


def _silent(suite: Suite, records: Mapping[str, Mapping[str, Any]], judged: set[str]) -> list[str]:
    """The subjects that were asked in all their cases, and answered none."""
    silent = dict.fromkeys(suite.config.subjects, True)
    for case in suite.cases:
        record = records.get(case.id)
        was_asked = record is not None and (record["outcome"] != "skipped" or "not_in_build" in record)
        if case.runs_code and (case.id in judged or not was_asked):
            silent[case.subject] = False
    return [name for name, is_silent in silent.items() if is_silent]


def _gaps(suite: Suite, records: Mapping[str, Mapping[str, Any]], interrupted: Container[str]) -> Iterator[Gap]:
    skipped = defaultdict(list)
    for name, record in records.items():
        if record["outcome"] == "skipped":
            skipped[record.get("message", "")].append(name)
    yield from (Gap("skipped", names, reason) for reason, names in skipped.items())
    not_run = [case.id for case in suite.cases if case.id not in records]
    yield Gap("deselected", [name for name in not_run if name not in interrupted])
    yield Gap("interrupted", [name for name in not_run if name in interrupted])
    yield from (Gap("unfitted", names) for names in suite.unfitted.values())
    yield Gap("no-subject", formats_without_subject(suite.config))

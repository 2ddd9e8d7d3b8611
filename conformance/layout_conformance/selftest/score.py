"""Count findings by fault, and decide whether the kit passed its own test."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from ..diagnosis.checks import CHECKS
from ..diagnosis.faults import FAULTS
from ..running.trial.meter import CheckUse
from .run import Finding
from .specimen import HONEST

LEAST_NAMED = 0.95


@dataclass(frozen=True)
class Counts:
    """A variant is one way to have a fault. With each of its formats and roles, it makes a subject."""

    variants: int
    subjects: int
    caught: int
    rightly_named: int
    wrongly_named: int

    @property
    def hold(self) -> bool:
        is_named = self.rightly_named >= LEAST_NAMED * self.subjects
        return self.caught == self.subjects and is_named and not self.wrongly_named


def _count(findings: Sequence[Finding]) -> Counts:
    return Counts(
        len({(each.fault, each.variant) for each in findings}),
        len(findings),
        sum(each.caught for each in findings),
        sum(each.rightly_named for each in findings),
        sum(bool(each.misnamings) for each in findings),
    )


def _by_fault(findings: Sequence[Finding]) -> dict[str, Counts]:
    counts = {fault: _count([each for each in findings if each.fault == fault]) for fault in FAULTS}
    counts = {fault: each for fault, each in counts.items() if each.subjects}
    return counts | {"total": _count([each for each in findings if each.fault != HONEST])}


def by_check(findings: Sequence[Finding]) -> dict[str, CheckUse]:
    """Of every check, in the order in which they are tried."""
    totals = {check.name: CheckUse() for check in CHECKS}
    for finding in findings:
        for name, use in finding.checks.items():
            totals[name].tried += use.tried
            totals[name].calls += use.calls
            totals[name].names += use.names
    return totals


def check_lines(findings: Sequence[Finding]) -> Iterator[str]:
    row = "{:76}{:>7}{:>9}{:>7}".format
    yield row("check", "tried", "calls", "named")
    for name, use in by_check(findings).items():
        yield row(name, use.tried, use.calls, use.names.total() - use.names["unknown"])


def holds(findings: Sequence[Finding]) -> bool:
    """Each fault is held to the mark on its own, so that no common one can cover for a rare one."""
    are_found = all(counts.hold for counts in _by_fault(findings).values())
    return are_found and not any(each.failures for each in findings if each.fault == HONEST)


def _shortfall(finding: Finding) -> tuple[str, str] | None:
    """What the kit got wrong about this subject, and an example."""
    if finding.fault == HONEST:
        what, examples = "failed", list(finding.failures)
    elif finding.misnamings:
        what, examples = f"wrongly named {finding.misnamings[0].fault}", finding.misnamings
    elif finding.rightly_named:
        return None
    elif finding.failures:
        what, examples = "not named" if finding.caught else "not caught, only an error", list(finding.failures)
    else:
        return "not caught", f"{finding.format}: all {finding.cases} cases passed"
    return (what, f"{finding.format}/{examples[0].case}: {examples[0].message}") if examples else None


def score_lines(findings: Sequence[Finding]) -> Iterator[str]:
    shortfalls = defaultdict(list)
    for each in findings:
        if shortfall := _shortfall(each):
            shortfalls[f"{each.fault} ({each.role}, {each.variant}): {shortfall[0]}"].append(
                (each.format, shortfall[1])
            )
    for title, found in shortfalls.items():
        yield from (f"{title} on {', '.join(format for format, _ in found)}", f"    {found[0][1]}", "")
    yield from (*check_lines(findings), "")
    row = "{:20}{:>9}{:>10}{:>8}{:>15}{:>15}".format
    yield row("fault", "variants", "subjects", "caught", "rightly named", "wrongly named")
    yield from (row(fault, *astuple(counts)) for fault, counts in _by_fault(findings).items())
    if honest := [each for each in findings if each.fault == HONEST]:
        passed, share = sum(not each.failures for each in honest), max(each.tolerance_used for each in honest)
        yield f"\n{passed} of {len(honest)} honest subjects passed, using at most {share:.0%} of a tolerance"
    if not holds(findings):
        yield (
            f"\nFAILED: of each fault's subjects, all must be caught, at least {LEAST_NAMED:.0%} rightly named and "
            "none wrongly; and every honest subject must pass"
        )


def _subject_json(finding: Finding) -> dict[str, Any]:
    named_by = [name for name, use in finding.checks.items() if use.names]
    return asdict(replace(finding, checks={})) | {"checks": named_by}


def score_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {
        "holds": holds(findings),
        "faults": {fault: asdict(counts) for fault, counts in _by_fault(findings).items()},
        "checks": {name: vars(use) for name, use in by_check(findings).items()},
        "subjects": [_subject_json(each) for each in findings],
    }

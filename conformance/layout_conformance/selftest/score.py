"""Count findings by fault, and decide whether the kit passed its own test."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

from ..diagnosis.faults import FAULTS
from .run import Finding
from .specimen import HONEST

LEAST_NAMED = 0.95


@dataclass(frozen=True)
class Counts:
    subjects: int
    caught: int
    rightly_named: int
    wrongly_named: int


def _count(findings: Sequence[Finding]) -> Counts:
    return Counts(
        len(findings),
        sum(each.caught for each in findings),
        sum(each.rightly_named for each in findings),
        sum(bool(each.misnamings) for each in findings),
    )


def _by_fault(findings: Sequence[Finding]) -> dict[str, Counts]:
    counts = {fault: _count([each for each in findings if each.fault == fault]) for fault in FAULTS}
    counts = {fault: each for fault, each in counts.items() if each.subjects}
    return counts | {"total": _count([each for each in findings if each.fault != HONEST])}


def holds(findings: Sequence[Finding]) -> bool:
    total = _by_fault(findings)["total"]
    return (
        total.caught == total.subjects
        and total.rightly_named >= LEAST_NAMED * total.subjects
        and not total.wrongly_named
        and not any(each.failures for each in findings if each.fault == HONEST)
    )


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
    row = "{:20}{:>9}{:>8}{:>15}{:>15}".format
    yield row("fault", "subjects", "caught", "rightly named", "wrongly named")
    yield from (row(fault, *astuple(counts)) for fault, counts in _by_fault(findings).items())
    if honest := [each for each in findings if each.fault == HONEST]:
        passed, share = sum(not each.failures for each in honest), max(each.tolerance_used for each in honest)
        yield f"\n{passed} of {len(honest)} honest subjects passed, using at most {share:.0%} of a tolerance"
    if not holds(findings):
        yield (
            f"\nFAILED: every fault must be caught, at least {LEAST_NAMED:.0%} rightly named and none wrongly, and "
            "every honest subject must pass"
        )


def score_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {
        "holds": holds(findings),
        "faults": {fault: asdict(counts) for fault, counts in _by_fault(findings).items()},
        "subjects": [asdict(each) for each in findings],
    }

"""Count specimens' results by fault and by check, and decide whether the kit passed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from ..diagnosis.checks import CHECKS
from ..diagnosis.faults import FAULTS
from ..running.trial.meter import CheckUse
from .run import SpecimenResult
from .specimen import HONEST

SpecimenResults = Sequence[SpecimenResult]

_TOTAL = "total"


@dataclass(frozen=True)
class PassMark:
    """The shares of the faulty subjects that must be caught and rightly named. None may be wrongly named."""

    caught: float
    named: float
    is_for_each_fault: bool  # so that no common fault can cover for a rare one

    def __str__(self) -> str:
        whose = "each fault's" if self.is_for_each_fault else "the faulty"
        caught = "all" if self.caught == 1 else f"at least {self.caught:.0%}"
        return f"of {whose} subjects, {caught} must be caught, at least {self.named:.0%} rightly named and none wrongly"


SELF_TEST = PassMark(caught=1.0, named=0.95, is_for_each_fault=True)


@dataclass(frozen=True)
class FaultCounts:
    """A variant is one way to have a fault. With each of its formats and roles, it makes a subject."""

    variants: int
    subjects: int
    caught: int
    rightly_named: int
    wrongly_named: int

    def reach(self, mark: PassMark) -> bool:
        are_caught = self.caught >= mark.caught * self.subjects
        are_named = self.rightly_named >= mark.named * self.subjects
        return are_caught and are_named and not self.wrongly_named


def _count(results: SpecimenResults) -> FaultCounts:
    return FaultCounts(
        len({(result.fault, result.variant) for result in results}),
        len(results),
        sum(result.caught for result in results),
        sum(result.rightly_named for result in results),
        sum(bool(result.misnamings) for result in results),
    )


def _by_fault(results: SpecimenResults) -> dict[str, FaultCounts]:
    counts = {fault: _count([result for result in results if result.fault == fault]) for fault in FAULTS}
    counts = {fault: count for fault, count in counts.items() if count.subjects}
    return counts | {_TOTAL: _count([result for result in results if result.fault != HONEST])}


def _by_check(results: SpecimenResults) -> dict[str, CheckUse]:
    """The use of every check, in the order in which they are tried."""
    totals = {check.name: CheckUse() for check in CHECKS}
    for result in results:
        for name, use in result.checks.items():
            totals[name].tried += use.tried
            totals[name].calls += use.calls
            totals[name].names += use.names
    return totals


def unlisted_names(results: SpecimenResults) -> dict[str, list[str]]:
    """By check, the names that it gave though its row does not list them. An empty row refers to other checks."""
    uses = _by_check(results)
    unlisted = {check.name: sorted(set(uses[check.name].names) - set(check.faults)) for check in CHECKS if check.faults}
    return {check: names for check, names in unlisted.items() if names}


def _reach(results: SpecimenResults, mark: PassMark) -> bool:
    counts = _by_fault(results)
    judged = counts.values() if mark.is_for_each_fault else [counts[_TOTAL]]
    do_honest_pass = not any(result.failures for result in results if result.fault == HONEST)
    return do_honest_pass and all(count.reach(mark) for count in judged)


def holds(results: SpecimenResults, mark: PassMark = SELF_TEST) -> bool:
    return _reach(results, mark) and not unlisted_names(results)


def _shortfall(result: SpecimenResult) -> tuple[str, str] | None:
    """What the kit got wrong about this subject, and an example."""
    if result.rightly_named:
        return None
    if not result.failures:
        return None if result.fault == HONEST else ("not caught", f"{result.format}: all {result.cases} cases passed")
    example = result.failures[0]
    if result.fault == HONEST:
        what = "failed"
    elif result.misnamings:
        example = result.misnamings[0]
        what = f"wrongly named {example.fault}"
    else:
        what = "not named" if result.caught else "not caught, only an error"
    return what, f"{result.format}/{example.case}: {example.message}"


def _shortfall_lines(results: SpecimenResults) -> Iterator[str]:
    shortfalls = defaultdict(list)
    for result in results:
        if shortfall := _shortfall(result):
            what, example = shortfall
            shortfalls[f"{result.fault} ({result.role}, {result.variant}): {what}"].append((result.format, example))
    for title, found in shortfalls.items():
        yield from (f"{title} on {', '.join(format for format, _ in found)}", f"    {found[0][1]}", "")


def score_lines(results: SpecimenResults, mark: PassMark = SELF_TEST) -> Iterator[str]:
    yield from _shortfall_lines(results)
    row = "{:76}{:>7}{:>9}{:>7}".format
    yield row("check", "tried", "calls", "named")
    for name, use in _by_check(results).items():
        yield row(name, use.tried, use.calls, use.names.total() - use.names["unknown"])
    yield ""
    row = "{:20}{:>9}{:>10}{:>8}{:>15}{:>15}".format
    yield row("fault", "variants", "subjects", "caught", "rightly named", "wrongly named")
    yield from (row(fault, *astuple(counts)) for fault, counts in _by_fault(results).items())
    if honest := [result for result in results if result.fault == HONEST]:
        passed = sum(not result.failures for result in honest)
        share = max(result.tolerance_used for result in honest)
        yield f"\n{passed} of {len(honest)} honest subjects passed, using at most {share:.0%} of a tolerance"
    for check, names in unlisted_names(results).items():
        yield f"\nFAILED: {check} gave a name that its row in diagnosis/checks.py does not list: {', '.join(names)}"
    if not _reach(results, mark):
        yield f"\nFAILED: {mark}; and every honest subject must pass"


def _subject_json(result: SpecimenResult) -> dict[str, Any]:
    named_by = [name for name, use in result.checks.items() if use.names]
    return asdict(replace(result, checks={})) | {"checks": named_by}


def score_json(results: SpecimenResults, mark: PassMark = SELF_TEST) -> dict[str, Any]:
    return {
        "holds": holds(results, mark),
        "faults": {fault: asdict(counts) for fault, counts in _by_fault(results).items()},
        "checks": {name: vars(use) for name, use in _by_check(results).items()},
        "unlisted_names": unlisted_names(results),
        "subjects": [_subject_json(result) for result in results],
    }

"""A case, and the verdict that running it gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from contract_fixtures.arrays import Array
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.calls import Call

from ...subjects.base import NotInThisBuild, Skipped, SubjectError, Unavailable, Unsupported, Violation
from ...subjects.spec import KnownFailure
from .trial import Trial


@dataclass(frozen=True)
class Rounding:
    """One that explains a failure: the stage that it is in, and the declaration that would allow for it."""

    stage: str
    accuracy: Accuracy


@dataclass(frozen=True)
class Diagnosis:
    """`message` reads on from the subject's name: "reads Q4_K as ROW_MAJOR, but ...".

    `details` is JSON, with the keys that schemas/report.schema.json lists. `rule` and `fix` replace the fault's own.
    """

    fault: str
    message: str
    details: Mapping[str, Any] = field(default_factory=dict)
    sample: Trial | None = field(default=None, compare=False)  # what it was measured on, if that serves many cases
    rounding: Rounding | None = None


def listed_fault(diagnosis: Mapping[str, Any] | None) -> str:
    """The fault under which `xfail` excuses a failure with this diagnosis, given as a report has it."""
    return str(diagnosis.get("beyond", diagnosis)["fault"]) if diagnosis else "error"


@dataclass(frozen=True)
class Evidence:
    """What a reproduction saves."""

    arrays: Mapping[str, Array | None]  # by the name of its file
    call: Call | None = None  # if the subject was handed a weight
    layout: str = ROW_MAJOR


@dataclass(frozen=True)
class Verdict:
    """`failed` is a wrong implementation and has a diagnosis. `error` is an adapter that gave no answer."""

    outcome: str  # passed, failed, error, xfailed or skipped
    message: str = ""  # what was seen
    diagnosis: Diagnosis | None = None
    trial: Trial | None = None  # of a failure, for heat maps
    # Finds the diagnosis. It may call the subject again, so it is left to the runner, which guards it.
    examine: Callable[[], Diagnosis] | None = None
    evidence: Callable[[], Evidence] | None = None  # of a failure; if absent, the case's is saved
    share: float | None = None  # of the tolerance, at the worst element of a pass
    right_range: tuple[float, float] | None = None  # the least and greatest peak of x that were found right
    tighter: str | None = None  # what `activations` could be in place of "approximate"
    excusable: bool = True  # whether an entry of `xfail` may excuse it
    is_crash: bool = False  # though it has a diagnosis. Only an entry that names the fault excuses it.
    log: str = ""
    note: str = ""  # another cause to rule out
    reason: str = ""  # of the xfail pattern that excused it
    is_not_in_build: bool = False  # it was skipped by `unsupported = "skip"`, and not by pytest
    # Calls the subject again, to see whether this case is wrong in more ways than smaller ones are. Only for `xfail`.
    goes_further: Callable[[], bool] | None = None

    @property
    def fault(self) -> str:
        """What this case itself shows, and so what `xfail` must list it under."""
        if self.diagnosis is None:
            return self.outcome
        return listed_fault({"fault": self.diagnosis.fault, **self.diagnosis.details})

    def is_known_as(self, known: KnownFailure) -> bool:
        if not self.excusable or self.outcome not in ("failed", "error"):
            return False
        return self.fault == known.fault if known.fault else self.outcome == "failed" and not self.is_crash


PASSED = Verdict("passed")


@dataclass(frozen=True)
class Case:
    subject: str
    format: str
    name: str  # probe/OUTxIN, with /bN where there is a batch
    purpose: str
    check: Callable[[], Verdict]  # may raise SubjectError or Violation
    given: Callable[[], Iterable[Array]] | None = None  # what `check` hands over, for the suite revision's record
    evidence: Callable[[], Evidence] | None = None  # the same, for the reproduction of a call that gave no answer
    runs_code: bool = True  # or it only compares declarations
    work: int = 0  # `batch · out · in` of its largest call
    group: str = ""  # a further name by which `without` leaves it out

    @property
    def kinds(self) -> set[str]:
        """The first part of its name, and its group."""
        return {self.name.partition("/")[0], self.group} - {""}

    @property
    def id(self) -> str:
        return f"{self.subject}/{self.format}/{self.name}"

    def matches(self, pattern: str) -> bool:
        return id_matches(self.id, pattern)


def id_matches(case_id: str, pattern: str) -> bool:
    """With or without the subject's name, in any letter case."""
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in (case_id, case_id.partition("/")[2]))


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    unfitted: tuple[str, ...] = ()  # the names of more, which the subject's limits rule out
    note: str = ""  # on how they are judged, for the run's summary


def run_check(case: Case) -> Verdict:
    """Whatever the subjects do, it costs this case only."""
    try:
        return case.check()
    except Violation as violation:
        details = {"fix": ""} if violation.fault == "unknown" else {}  # its message is all that there is to say
        return Verdict("failed", diagnosis=Diagnosis(violation.fault, str(violation), details))
    except Unsupported as error:
        message = f"declares {case.format}, but answers `unsupported`: {error}"
        fix = (
            f"Handle {case.format} in the adapter. Only if no interface promises it may it be taken out of `formats`, "
            'or be left unchecked with `unsupported = "skip"`.'
        )
        return Verdict("failed", diagnosis=Diagnosis("unknown", message, {"fix": fix}), excusable=False)
    except Skipped as error:
        return Verdict("skipped", str(error), is_not_in_build=isinstance(error, NotInThisBuild))
    except SubjectError as error:
        return Verdict("error", str(error), excusable=not isinstance(error, Unavailable))


def first_failure(verdicts: Iterable[tuple[str, Verdict]]) -> Verdict:
    """One verdict from those of a case's parts, each of which comes with words for where it is."""
    shares = []
    for where, verdict in verdicts:
        if verdict.outcome != "passed":
            return replace(verdict, message=f"{where}: {verdict.message}")
        if verdict.share is not None:
            shares.append(verdict.share)
    return replace(PASSED, share=max(shares, default=None))

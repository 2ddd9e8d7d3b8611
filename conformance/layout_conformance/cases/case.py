"""A case, and the verdict that running it gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..diagnosis.faults import Diagnosis
from ..subjects.base import Subject, SubjectError, Unsupported, Violation
from .bench import Trial


@dataclass(frozen=True)
class Verdict:
    """`failed` is a wrong implementation and has a diagnosis. `error` is an adapter that gave no answer."""

    outcome: str  # passed, failed, error, xfailed or skipped
    message: str = ""  # what was seen
    diagnosis: Diagnosis | None = None
    trial: Trial | None = None  # of a failure, for heat maps and reproductions
    share: float | None = None  # of the tolerance, at the worst element of a pass
    excusable: bool = True  # whether an xfail pattern may excuse this failure
    log: str = ""
    note: str = ""  # another cause to rule out
    reason: str = ""  # of the xfail pattern that excused it


PASSED = Verdict("passed")


@dataclass(frozen=True)
class Case:
    subject: str
    format: str
    name: str  # probe/OUTxIN, with /bN where there is a batch
    purpose: str
    check: Callable[[], Verdict]  # may raise SubjectError or Violation

    @property
    def id(self) -> str:
        return f"{self.subject}/{self.format}/{self.name}"

    def matches(self, pattern: str) -> bool:
        """With or without the subject's name, in any letter case."""
        return any(fnmatchcase(name.lower(), pattern.lower()) for name in (self.id, f"{self.format}/{self.name}"))


@dataclass(frozen=True)
class Options:
    """What the command line adds to the config."""

    level: str | None = None
    bundle: Path | None = None
    fuzz: int = 0
    fuzz_seed: int = 0
    gguf: Path | None = None
    gguf_all: bool = False
    shared: Path | None = None  # a folder that the xdist workers of one run have in common


def case_name(probe: str, shape: tuple[int, ...], batch: int | None = None) -> str:
    return f"{probe}/{'x'.join(map(str, shape))}" + (f"/b{batch}" if batch else "")


def run_case(case: Case, subjects: list[Subject]) -> Verdict:
    """Whatever the subjects do, it costs this case only."""
    try:
        verdict = case.check()
    except Violation as violation:
        details = {"fix": ""} if violation.fault == "unknown" else {}  # its message is all that there is to say
        verdict = Verdict("failed", diagnosis=Diagnosis(violation.fault, str(violation), details))
    except Unsupported as error:
        message = f"declares {case.format}, but answers `unsupported`: {error}"
        fix = f"Handle {case.format} in the adapter, or take it out of `formats`."
        verdict = Verdict("failed", diagnosis=Diagnosis("unknown", message, {"fix": fix}), excusable=False)
    except SubjectError as error:
        verdict = Verdict("error", str(error))
    for subject in subjects:
        try:
            verdict = replace(verdict, log=verdict.log + subject.end_case())
        except SubjectError as error:
            if verdict.outcome != "error":
                verdict = Verdict("error", str(error), log=verdict.log)
    return verdict

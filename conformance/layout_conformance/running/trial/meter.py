"""Count the calls that a diagnosis makes, stop it at the subject's limits, and say how far it has come."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...subjects.base import Question
from ...subjects.spec import SubjectSpec

PROGRESS_SECONDS = 5.0  # between two reports, and before the first


class DiagnosisStopped(Exception):
    """The message names the key that stopped it."""


@dataclass
class _Spending:
    case: str
    most_calls: int | None
    calls: int = 0
    started: float = field(default_factory=time.monotonic)
    reported: float = field(default_factory=time.monotonic)


@dataclass
class CheckUse:
    """What one check of the diagnosis has cost, and what it has found."""

    tried: int = 0
    calls: int = 0  # of the subject
    names: Counter[str] = field(default_factory=Counter)


class Meter:
    """One for all the subjects of a run, since a pair's diagnosis calls two."""

    def __init__(self, report: Callable[[str], None] = print) -> None:
        self.calls = 0
        self.uses: dict[str, CheckUse] = defaultdict(CheckUse)  # by the check's name
        self._report = report
        self._spending: _Spending | None = None

    @contextmanager
    def diagnosing(self, case: str, most_calls: int | None) -> Iterator[None]:
        self._spending = _Spending(case, most_calls)
        try:
            yield
        finally:
            self._spending = None

    def count(self, question: Question, spec: SubjectSpec) -> None:
        """Raises DiagnosisStopped if the call may not be made."""
        self.calls += 1
        spending = self._spending
        if spending is None:
            return
        if spending.calls == spending.most_calls:
            raise DiagnosisStopped(f"diagnosis_calls = {spending.most_calls}")
        if not spec.affords(math.prod(question.shape) * (question.batch if "x" in question.arguments else 1)):
            raise DiagnosisStopped(f"max_work = {spec.max_work}")
        now = time.monotonic()
        if now - spending.reported >= PROGRESS_SECONDS:
            spending.reported = now
            self._report(
                f"diagnosing {spending.case}: {spending.calls} further calls in {now - spending.started:.0f} s; "
                "`diagnosis_calls` limits them"
            )
        spending.calls += 1

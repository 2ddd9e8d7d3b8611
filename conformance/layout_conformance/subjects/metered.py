"""Count the calls that a diagnosis makes, stop it at the subject's limits, and say how far it has come."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from contract_fixtures.arrays import Arrays

from .base import Ask, Call, Subject, Weight
from .spec import SubjectSpec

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


class Meter:
    """One for all the subjects of a run, since a pair's diagnosis calls two."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._spending: _Spending | None = None

    @contextmanager
    def diagnosing(self, case: str, most_calls: int | None) -> Iterator[None]:
        self._spending = _Spending(case, most_calls)
        try:
            yield
        finally:
            self._spending = None

    def count(self, call: Call, spec: SubjectSpec, multiplies: bool) -> None:
        """Raises DiagnosisStopped if the call may not be made."""
        spending = self._spending
        if spending is None:
            return
        if spending.calls == spending.most_calls:
            raise DiagnosisStopped(f"diagnosis_calls = {spending.most_calls}")
        if not spec.affords(math.prod(call.shape) * (call.batch if multiplies else 1)):
            raise DiagnosisStopped(f"max_work = {spec.max_work}")
        now = time.monotonic()
        if now - spending.reported >= PROGRESS_SECONDS:
            spending.reported = now
            self._report(
                f"diagnosing {spending.case}: {spending.calls} further calls in {now - spending.started:.0f} s; "
                "`diagnosis_calls` limits them"
            )
        spending.calls += 1


class Metered(Subject):
    def __init__(self, subject: Subject, meter: Meter) -> None:
        super().__init__(subject.spec, subject.signature)
        self._subject = subject
        self._meter = meter

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        with self._subject.hold(weight, recycle=recycle) as ask:

            def counted(call: Call) -> Arrays:
                self._meter.count(call, self.spec, multiplies="x" in call.arguments)
                return ask(call)

            yield counted

    def fence(self, names: Collection[str]) -> None:
        self._subject.fence(names)

    def start(self) -> None:
        self._subject.start()

    def end_case(self) -> str:
        return self._subject.end_case()

    def close(self) -> None:
        self._subject.close()

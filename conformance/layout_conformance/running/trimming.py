"""Leave out the cases that `max_work` and `without` rule out, and keep a list of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from contract_fixtures.errors import unknown_name
from contract_fixtures.suite.probes import KINDS

from ..errors import ConfigError
from ..subjects.spec import SubjectSpec
from .trial.case import Case


@dataclass(frozen=True)
class LeftOut:
    case: Case
    why: str  # the key and its value, as in a config


def reason_to_leave_out(case: Case, spec: SubjectSpec) -> str | None:
    for kind in spec.without:
        if kind in case.kinds:
            return f'without = "{kind}"'
    return None if spec.affords(case.work) else f"max_work = {spec.max_work}"


def check_kinds(spec: SubjectSpec, planned: Iterable[Case], every_case: Callable[[], Iterable[Case]]) -> None:
    """Raises ConfigError if `without` has a name that is no kind of case, in this run or at any level."""
    known = {*KINDS, *(kind for case in planned for kind in case.kinds)}
    if known.issuperset(spec.without):
        return
    of_role = sorted({kind for case in every_case() for kind in case.kinds})
    for kind in spec.without:
        if kind not in known and kind not in of_role:
            raise ConfigError(f"{spec.where}.without: {unknown_name('kind of case', kind, of_role)}")

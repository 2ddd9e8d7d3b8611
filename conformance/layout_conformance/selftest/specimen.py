"""A specimen is a faulty or an honest subject, and what the kit must say about it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..roles import ROLES
from ..subjects.base import Subject
from ..subjects.python import Function, PythonSubject
from ..subjects.spec import SubjectSpec
from .engine import FORMATS, Read, multiply

HONEST = "honest"

Open = Callable[[SubjectSpec], Subject]


@dataclass(frozen=True)
class Specimen:
    fault: str  # an id of diagnosis.faults, or HONEST
    variant: str
    role: str
    open: Open  # called for each run, so that no state outlives one
    formats: Iterable[str] = FORMATS
    declares: Mapping[str, Any] = field(default_factory=dict)  # fields of SubjectSpec
    feeds: "Specimen | None" = None  # only the converter's own cases are judged
    # These two save time, unless every case is asked for. Cases whose name has a match of `shown_by` run first.
    shown_by: str = ""
    level: str = "standard"
    also_true: tuple[str, ...] = ()  # further ids whose meaning is true of it
    twin: Open | None = None  # the same subject without the fault
    report: str = ""  # the address of the public bug report that it is modelled on


def in_process(spec: SubjectSpec, function: Function, prepare: Function | None = None) -> Subject:
    return PythonSubject(spec, ROLES[spec.role].signature, function, prepare)


def calling(function: Function, prepare: Function | None = None) -> Open:
    return lambda spec: in_process(spec, function, prepare)


def readers(fault: str, variant: str, read: Read, formats: Iterable[str] = FORMATS, **rest: Any) -> Iterator[Specimen]:
    """A decoder and a kernel that both take a weight for the matrix `read(weight)`."""
    yield Specimen(fault, variant, "decode", calling(read), formats, **rest)
    yield Specimen(fault, variant, "matmul", calling(multiply, read), formats, **rest)

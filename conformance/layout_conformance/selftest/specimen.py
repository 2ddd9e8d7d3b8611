"""A specimen is one subject of the self-test, and what the kit must say about it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from contract_fixtures.arrays import Array

from ..config.model import SubjectSpec
from ..subjects.base import Subject, Weight
from ..subjects.python import Function, PythonSubject
from .engine import FORMATS, Read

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
    # The cases to run first, where the fault shows in few. It saves time and decides nothing.
    shown_by: str = "*"


def calling(function: Function, prepare: Function | None = None) -> Open:
    return lambda spec: PythonSubject(spec, function, prepare)


def readers(fault: str, variant: str, read: Read, formats: Iterable[str] = FORMATS, **rest: Any) -> Iterator[Specimen]:
    """A decoder and a kernel that both take a weight for the matrix `read(weight)`."""

    def matmul(weight: Weight, x: Array) -> Array:
        y: Array = x @ read(weight).T
        return y

    yield Specimen(fault, variant, "decode", calling(read), formats, **rest)
    yield Specimen(fault, variant, "matmul", calling(matmul), formats, **rest)

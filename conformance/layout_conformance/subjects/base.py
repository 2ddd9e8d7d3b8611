"""What every subject offers, and the ways in which a call can go wrong."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from contract_fixtures.arrays import Array, Bytes, Shape

from ..config.model import SubjectSpec


@dataclass(frozen=True, eq=False)
class Weight:
    """What a subject is given. It validates nothing, so that it can also carry bad input."""

    format: str
    layout: str
    shape: Shape
    data: Bytes


class SubjectError(Exception):
    """The subject gave no usable answer: it raised, crashed, hung or returned the wrong kind of thing."""


class Refused(SubjectError):
    """It declined the input on purpose: a ValueError, or a `refused` reply."""


class Unsupported(SubjectError):
    """It says that it does not handle a format or layout that it declares."""


class Unavailable(SubjectError):
    """It cannot be built or started, or has stopped answering. This says nothing about the case at hand."""


class Violation(Exception):
    """The call itself broke the contract, whatever it returned. `fault` is an id from diagnosis.faults."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(message)
        self.fault = fault


# Takes `x` for a matmul, else None. Returns flat uint8 for a converter, else numbers of the right shape.
Call = Callable[[Array | None], Array]


class Subject(ABC):
    """Every method may raise SubjectError or Violation. Results are the caller's own arrays."""

    def __init__(self, spec: SubjectSpec) -> None:
        self.spec = spec

    @abstractmethod
    def hold(self, weight: Weight, *, recycle: bool = False) -> AbstractContextManager[Call]:
        """Hand over and prepare a weight for any number of calls. Several may be held at once.

        With `recycle`, its bytes go to the address of an earlier weight that the subject has let go of, if there is
        one. Otherwise they go to an address that the subject has never seen.
        """

    @abstractmethod
    def quantize(self, values: Array, format: str) -> Bytes: ...

    @abstractmethod
    def load(self, path: str, tensor_name: str) -> Array:
        """The decoded tensor, in the shape that the subject gave it."""

    def start(self) -> None:  # noqa: B027 - most subjects are ready once they exist
        """Build and start it now, rather than in its first call. Raises Unavailable."""

    def end_case(self) -> str:
        """Called after every case. Returns the case's log; raises SubjectError if the subject died after replying."""
        return ""

    def close(self) -> None:  # noqa: B027 - most subjects own nothing
        """End whatever was started. Safe to call twice."""

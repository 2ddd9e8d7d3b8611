"""What every subject offers, and the ways in which a call can go wrong."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import DATA, Array, Arrays, Bytes, Shape
from contract_fixtures.foreign import to_torch
from contract_fixtures.formats.tensors.tensor import Tensor
from contract_fixtures.roles import Signature

from .spec import SubjectSpec

EVERY_ARRAY = "*"

_NO_BYTES = np.empty(0, np.uint8)


@dataclass(frozen=True, eq=False)
class Weight:
    """What a subject is given: bytes, or else tensors. It validates nothing, so that it can also carry bad input."""

    format: str
    layout: str
    shape: Shape
    data: Bytes
    tensors: Arrays = field(default_factory=dict, kw_only=True)
    params: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    # Put zero bytes around it and around the arguments of its calls, not NaN. A command's memory is its own.
    among_zeros: bool = field(default=False, kw_only=True, repr=False)

    @staticmethod
    def of(weight: PackedWeight) -> "Weight":
        return Weight(weight.format, weight.layout, weight.shape, _NO_BYTES, params=weight.params).holding(
            weight.arrays
        )

    def holding(self, arrays: Arrays) -> Self:
        """The same labels on other arrays."""
        if arrays.keys() == {DATA}:
            return replace(self, data=arrays[DATA], tensors={})
        return replace(self, data=_NO_BYTES, tensors=dict(arrays))

    @property
    def arrays(self) -> Arrays:
        return self.tensors or {DATA: self.data}

    def torch(self, device: Any = "cpu") -> dict[str, Any]:
        """`tensors` as PyTorch's, bf16 and fp8 too. A block format has one, "data".

        On the CPU they are not copies, so the kit still sees what a kernel writes to them, or reads past their end.
        """
        return to_torch(self.arrays, device)


@dataclass(frozen=True, eq=False)
class Stack(Weight, Sequence[Weight]):
    """A sequence of weights, which are views of one buffer, or of one for each tensor. `shape` is the first one's.

    `data` has their bytes one after another. Each of `tensors` has a new first axis or, if they differ in it, is flat.
    """

    # Of each weight: its shape, and that of each of its arrays.
    shapes: tuple[tuple[Shape, Mapping[str, tuple[int, ...]]], ...] = field(default=(), kw_only=True, repr=False)

    @staticmethod
    def of_all(weights: Sequence[Weight]) -> "Stack":
        first = weights[0]
        arrays = {}
        for name in first.arrays:
            parts = [weight.arrays[name] for weight in weights]
            is_even = name != DATA and len({part.shape for part in parts}) == 1
            arrays[name] = np.stack(parts) if is_even else np.concatenate(parts, axis=None)
        shapes = tuple((each.shape, {name: array.shape for name, array in each.arrays.items()}) for each in weights)
        labels = first.format, first.layout, first.shape, _NO_BYTES
        return Stack(*labels, params=first.params, among_zeros=first.among_zeros, shapes=shapes).holding(arrays)

    @cached_property
    def _weights(self) -> tuple[Weight, ...]:
        weights = []
        starts = dict.fromkeys(self.arrays, 0)
        for shape, array_shapes in self.shapes:
            arrays = {}
            for name, sizes in array_shapes.items():
                arrays[name] = self.arrays[name].reshape(-1)[starts[name] :][: math.prod(sizes)].reshape(sizes)
                starts[name] += math.prod(sizes)
            weight = Weight(self.format, self.layout, shape, _NO_BYTES, params=self.params)
            weights.append(weight.holding(arrays))
        return tuple(weights)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: Any) -> Any:
        return self._weights[index]


@dataclass(frozen=True, eq=False)
class Packed:
    """The weight that a call is to return."""

    size: int | None  # of all its bytes. None is a private layout, which may be any bytes or any tensors.
    tensors: tuple[Tensor, ...] = ()  # whose bytes come back one after another
    known: Arrays = field(default_factory=dict)  # those that hold the same in every weight of the shape
    format: str | None = None  # if it is another
    layout: str | None = None  # if the subject declares none
    is_checked: bool = True  # or a mapping of tensors comes back as it is, for the role to say what is wrong with it
    may_be_smaller: bool = False  # so `size` and `tensors` are only room, of which a C function writes the start


@dataclass(frozen=True, eq=False)
class Question:
    """What a transport carries for one run of a subject, with the format and shape of the matrix that it is about."""

    # A Weight is activations as codes and scales. A path is absolute, since a child has a working folder of its own.
    arguments: Mapping[str, Array | Weight | str | Path]
    format: str | None = None
    shape: Shape = (0, 0)
    batch: int = 0
    params: Mapping[str, int] = field(default_factory=dict)  # the format's
    packed: Packed | None = None
    settings: Mapping[str, int] = field(default_factory=dict)

    @property
    def arrays(self) -> Arrays:
        """Each tensor of packed activations is one, with a name such as "x.weight_scale"."""
        arrays: dict[str, Array] = {}
        for name, value in self.arguments.items():
            if isinstance(value, Weight):
                arrays |= {f"{name}.{key}": tensor for key, tensor in value.tensors.items()} or {name: value.data}
            elif isinstance(value, np.ndarray):
                arrays[name] = value
        return arrays


class SubjectError(Exception):
    """The subject gave no usable answer: it raised, crashed, hung or returned the wrong kind of thing."""


class Refused(SubjectError):
    """It declined the input on purpose: a ValueError, or a `refused` reply."""


class Unsupported(SubjectError):
    """It says that it does not handle a format or layout that it declares."""


class Unavailable(SubjectError):
    """It cannot be built or started, or has stopped answering. This says nothing about the case at hand."""


class Skipped(Unavailable):
    """Its adapter asked not to be run, as with `pytest.skip`."""


class NotInThisBuild(Skipped):
    """It cannot do this, and `unsupported = "skip"` allows that."""


# By the status that the kit's own child process answers with, the narrowest first.
NOT_RUN = {"not-in-this-build": NotInThisBuild, "skipped": Skipped, "unavailable": Unavailable}


class Crashed(SubjectError):
    """Its process died in a call or, as on Windows, lives on and is not to be trusted again."""


class Violation(Exception):
    """The call itself broke the contract, whatever it returned. `fault` is an id from diagnosis.faults."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(message)
        self.fault = fault


Ask = Callable[[Question], Arrays]


class Subject(ABC):
    """Every method may raise SubjectError or Violation. Results are the caller's own arrays."""

    def __init__(self, spec: SubjectSpec, signature: Signature) -> None:
        self.spec = spec
        self.signature = signature

    @abstractmethod
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> AbstractContextManager[Ask]:
        """Hand over and prepare a weight for any number of calls. Several may be held at once.

        With `recycle`, its bytes go to the address of an earlier weight that the subject has let go of, if there is
        one. Otherwise they go to an address that the subject has never seen.
        """

    def ask(self, question: Question) -> Arrays:
        """A call that needs no weight."""
        with self.hold(None) as ask:
            return ask(question)

    def result_shape(self, question: Question) -> tuple[int, ...]:
        out, in_ = question.shape
        sizes = {"batch": question.batch, "out": out, "in": in_, **question.settings}
        return tuple(sizes[axis] for axis in self.signature.axes)

    def fence(self, names: Collection[str]) -> None:  # noqa: B027 - only a child process may be made to crash
        """From now on, put an unmapped page after the arrays of these names. EVERY_ARRAY stands for all."""

    def start(self) -> None:  # noqa: B027 - most subjects are ready once they exist
        """Build and start it now, rather than in its first call. Raises Unavailable."""

    def end_case(self) -> str:
        """Called after every case. Returns the case's log; raises SubjectError if the subject died after replying."""
        return ""

    def close(self) -> None:  # noqa: B027 - most subjects own nothing
        """End whatever was started. Safe to call twice."""

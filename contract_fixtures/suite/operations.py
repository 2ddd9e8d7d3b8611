"""What the cases of lookups, experts, shards and fusions have in common: some weights, and calls with their answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ..arrays import Array, Arrays, Shape
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..weight import PackedWeight
from .accuracy import Accuracy
from .plan import MAX_FITTED_ELEMENTS
from .scope import Scope


class Fixtures(Protocol):
    def __call__(self, shape: Shape, seed: int = 0, content: str = "wide") -> PackedWeight:
        """A canonical fixture, which a pinned bundle vouches for."""


@dataclass(frozen=True, eq=False)
class Step:
    """One call, and the values that it must give. With none, it must be refused."""

    arrays: Arrays = field(default_factory=dict)
    settings: Mapping[str, int] = field(default_factory=dict)
    expected: Array | None = None
    bounds: Callable[[Accuracy], Array] | None = None  # of an answer that is numbers
    grade: str = "wide"  # of those bounds
    weight: PackedWeight | None = None  # the answer, if it is a weight and the format can hold it exactly


@dataclass(frozen=True, eq=False)
class Work:
    weights: tuple[PackedWeight, ...]  # canonical
    steps: tuple[Step, ...]

    def given(self) -> list[Array]:
        """All that a subject gets."""
        arrays = [array for weight in self.weights for array in weight.arrays.values()]
        return arrays + [array for step in self.steps for array in step.arrays.values()]


@dataclass(frozen=True)
class Operation:
    name: str
    purpose: str
    make: Callable[[Fixtures], Work]
    elements: int  # of its weights or its result, whichever has more
    may_be_refused: bool = False
    needs_guards: bool = False
    since: int = 2

    @property
    def is_too_large(self) -> bool:
        return self.elements > MAX_FITTED_ELEMENTS


Planner = Callable[[Format, Layout, Scope], list[Operation]]


def has_edges(format: Format, layout: Layout, shape: Shape) -> bool:
    """Whether a weight of this shape ends inside a word, a group or a tile."""
    return isinstance(format, TensorFormat) and bool(format.in_layout(layout).edges(shape))

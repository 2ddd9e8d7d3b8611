"""What the cases of lookups, experts, shards and fusions have in common: some weights, and calls with their answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ..arrays import Array, Arrays, Shape
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..spec.contract import Contract
from ..weight import PackedWeight
from .accuracy import Accuracy
from .plan import MAX_FITTED_ELEMENTS
from .probes import InputsMaker, Probe, make_inputs
from .scope import Scope


class Fixtures(Protocol):
    def __call__(self, shape: Shape, seed: int = 0, kind: str = "wide") -> PackedWeight:
        """The canonical weight of that kind of probe, which a pinned bundle vouches for."""


def fixtures_of(format: str, contract: Contract, make: InputsMaker = make_inputs) -> Fixtures:
    def fixtures(shape: Shape, seed: int = 0, kind: str = "wide") -> PackedWeight:
        return make(Probe(kind, format, shape, seed=seed), contract).weight

    return fixtures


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
    is_fenced: bool = False  # in a child process, an unmapped page follows each input
    is_own: bool = False  # of a shape that the project asked for
    is_uneven: bool = False  # its steps have no answers of their own, but together must give all of the weight
    products: int = 0  # in one call, if it multiplies

    @property
    def is_too_large(self) -> bool:
        return self.elements > MAX_FITTED_ELEMENTS and not self.is_own

    @property
    def work(self) -> int:
        return self.products or self.elements


Planner = Callable[[Format, Layout, Scope], list[Operation]]


def has_edges(format: Format, layout: Layout, shape: Shape) -> bool:
    """Whether a weight of this shape ends inside a word, a group or a tile."""
    return isinstance(format, TensorFormat) and bool(format.in_layout(layout).edges(shape))

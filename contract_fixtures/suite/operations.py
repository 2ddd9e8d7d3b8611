"""An operation is one case of a lookup, some experts, a shard or a fusion: several calls on the same weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..arrays import Array, Shape
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..spec.contract import Contract
from ..weight import PackedWeight
from .calls import Call, CallMaker, Demand, make_call
from .plan import MAX_FITTED_ELEMENTS
from .probes import Probe


class Fixtures(Protocol):
    def __call__(self, shape: Shape, seed: int = 0, kind: str = "wide") -> PackedWeight:
        """The canonical weight of that kind of probe, which a pinned bundle vouches for."""


def fixtures_of(format: str, contract: Contract, make: CallMaker = make_call) -> Fixtures:
    def fixtures(shape: Shape, seed: int = 0, kind: str = "wide") -> PackedWeight:
        return make(Probe(kind, format, shape, seed=seed), contract).weight

    return fixtures


@dataclass(frozen=True, eq=False)
class Regrouping(Call):
    """Its answer is a weight: the rows of all that it is given or, with a `rank`, one part of them."""

    exact: PackedWeight | None = field(default=None, kw_only=True)  # that answer, if the format can hold it exactly

    @property
    def whole(self) -> Shape:
        return sum(weight.shape[0] for weight in self.weights), self.weight.shape[1]

    @cached_property
    def expected(self) -> Array:
        if self.exact is not None:
            return self.exact.decode()
        whole = np.concatenate([weight.decode() for weight in self.weights])
        if not self.settings:
            return whole
        return np.split(whole, self.settings["world"], self.settings["axis"])[self.settings["rank"]]


@dataclass(frozen=True)
class Operation:
    name: str
    purpose: str
    make: Callable[[Fixtures], list[Call]]
    elements: int  # of its weights or its result, whichever has more
    demand: Demand = Demand.ANSWERS
    needs_guards: bool = False
    bad_input: str = ""  # the words for what must be refused
    since: int = 2
    is_fenced: bool = False  # in a child process, an unmapped page follows each input
    is_own: bool = False  # of a shape that the project asked for
    products: int = 0  # in one call, if it multiplies

    def calls(self, fixtures: Fixtures) -> list[Call]:
        return [replace(call, demand=self.demand) for call in self.make(fixtures)]

    @property
    def is_too_large(self) -> bool:
        return self.elements > MAX_FITTED_ELEMENTS and not self.is_own

    @property
    def work(self) -> int:
        return self.products or self.elements


def has_edges(format: Format, layout: Layout, shape: Shape) -> bool:
    """Whether a weight of this shape ends inside a word, a group or a tile."""
    return isinstance(format, TensorFormat) and bool(format.in_layout(layout).edges(shape))

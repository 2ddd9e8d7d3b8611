"""The experts that each row of activations is sent to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from ...arrays import Array, Shape, round_up
from ...formats.layout import Layout
from ...formats.protocol import Format
from ...stream import Stream
from ..accuracy import Accuracy
from ..calls import Call, call_for
from ..large import large_shape, own_calls
from ..operations import Fixtures, Operation
from ..plan import PAST_INT16
from ..probes import KINDS, Probe
from ..scope import Scope, case_name

_PURPOSES = {
    "routed": "each choice of each row gets its own expert, in any order, while other experts go unused",
    "crowded": "every row goes to the same experts, however many rows that makes for one",
    "twice": "a row that names an expert twice gets its product twice",
    "fenced-experts": "nothing past the end of the last expert, of x or of the ids is read",
    "large-experts": "the path that a real model's experts and batches take is right",
    "many": "expert ids past 7 and 8 bits are neither wrapped nor taken as negative",
}
_NEAR_POWERS = (256, 257, 128, 255, 127, 64, 32)


@dataclass(frozen=True, eq=False)
class Routed(Call):
    """Its answer is `[batch, k, out]`: each row of `x` times each expert that `ids` names for it."""

    like: Call = field(kw_only=True)  # a product with one expert, which knows the cheapest way to its reference

    def with_expert(self, expert: int) -> Call:
        arrays = {"x": self.arrays["x"]} | ({"bias": self.arrays["bias"][expert]} if "bias" in self.arrays else {})
        weights = (self.weights[expert],)
        return replace(self.like, weights=weights, arrays=arrays, grade=self.grade, x_errors=self.x_errors)

    def _chosen(self, of_product: Callable[[Call], Array]) -> Array:
        ids = self.arrays["ids"]
        experts = np.unique(ids)
        results = np.stack([of_product(self.with_expert(expert)) for expert in experts])
        return np.asarray(results[np.searchsorted(experts, ids), np.arange(len(ids))[:, None]])

    @cached_property
    def expected(self) -> Array:
        return self._chosen(lambda product: product.expected)

    def bounds(self, accuracy: Accuracy) -> Array:
        return self._chosen(lambda product: product.bounds(accuracy))


@dataclass(frozen=True)
class _Routing:
    kind: str
    experts: int
    shape: Shape
    batch: int
    k: int
    activations: str = "dense"  # a kind of probe
    since: int = 2
    is_own: bool = False

    @property
    def name(self) -> str:
        return f"{case_name(self.kind, (self.experts, *self.shape), self.batch)}/k{self.k}"


def plan(format: Format, _layout: Layout, scope: Scope) -> list[Operation]:
    limits, unit = scope.limits, format.unit
    usual, small = limits.telling_shape(format, (8, 3 * unit)), limits.shape(format, (2, unit))
    wanted = [
        _Routing("routed", 5, usual, limits.batch(7), 2),
        _Routing("routed", 8, usual, 1, 4),
        _Routing("twice", 3, usual, limits.batch(4), 3),
    ]
    if scope.level != "quick":
        wanted += [
            _Routing("routed", 2, limits.shape(format, (33, 5 * unit)), limits.batch(3), 1),
            _Routing("routed", 16, limits.shape(format, (16, 2 * unit)), limits.batch(33), 8, "uneven"),
            _Routing("crowded", 4, limits.shape(format, (64, 2 * unit)), limits.batch(259), 2),
            _Routing("many", 264, small, limits.batch(9), 10),
            _Routing("routed", 4, limits.shape(format, (67, 3 * unit)), limits.batch(33), 2),
            _Routing("routed", 5, limits.shape(format, (515, round_up(1056, unit))), limits.batch(3), 2),
        ]
    if scope.level == "thorough":
        wanted += [
            _Routing("many", 515, small, limits.batch(129), 10),
            _Routing("many", 264, small, 1, 8),
            _Routing("routed", 8, limits.shape(format, (128, 8 * unit)), limits.batch(515), 2),
        ]
    wanted.append(_Routing("fenced-experts", 3, limits.shape(format, (64, 3 * unit)), 1, 2, "fenced", since=3))
    if scope.level != "quick":
        large = large_shape(format, scope)
        wanted += [
            _Routing("fenced-experts", 3, limits.shape(format, (67, 8 * unit)), limits.batch(9), 2, "fenced", since=3),
            _Routing("large-experts", 4, large, 1, 2, "large", since=3),
        ]
    if scope.level != "quick" and not limits.row_by_row:
        wanted += [
            _Routing("large-experts", 4, large, limits.batch(200), 2, "large", since=3),
            _Routing("crowded", 2, small, limits.batch(PAST_INT16), 2, "thin", since=3),
        ]
    wanted += [
        _Routing("large-experts", 3, shape, batch, 2, "large", is_own=True) for shape, batch in own_calls(format, scope)
    ]
    return scope.select(_operation(routing) for routing in wanted)


def _operation(routing: _Routing) -> Operation:
    elements = math.prod(routing.shape)
    return Operation(
        routing.name,
        _PURPOSES[routing.kind],
        partial(_calls, routing),
        routing.experts * elements,
        since=routing.since,
        is_fenced=KINDS[routing.activations].is_fenced,
        is_own=routing.is_own,
        products=routing.batch * routing.k * elements,
    )


def _ids(routing: _Routing, rows: int) -> Array:
    """Int32 `[rows, k]`. Expert 1 is left unused where there are enough others."""
    stream, experts, k = Stream(f"experts/{routing.name}"), routing.experts, routing.k
    used = np.delete(np.arange(experts), 1) if experts > k + 1 else np.arange(experts)
    drawn = 1 if routing.kind == "crowded" else rows
    ids = np.stack([used[(stream / str(row)).shuffled(len(used))[:k]] for row in range(drawn)])
    sure = list(dict.fromkeys([experts - 1, 0, *(each for each in _NEAR_POWERS if each < experts)]))
    for row, start in zip(range(drawn), range(0, len(sure), k), strict=False):
        ids[row] = list(dict.fromkeys([*sure[start : start + k], *ids[row]]))[:k]
    if routing.kind == "crowded":
        ids = np.repeat(ids, rows, axis=0)
    if routing.kind == "twice":
        repeated = np.arange(rows) % (k - 1) + 1
        ids[np.arange(rows), repeated] = ids[:, 0]
    return ids.astype(np.int32)


def _calls(routing: _Routing, fixtures: Fixtures) -> list[Call]:
    kind = routing.activations if KINDS[routing.activations].repeats_rows else "wide"
    weights = tuple(fixtures(routing.shape, seed, kind) for seed in range(routing.experts))
    product = call_for(Probe(routing.activations, weights[0].format, routing.shape, routing.batch), weights[0])
    x = product.arrays["x"]
    starts = np.cumsum(product.batches)[:-1]
    return [
        Routed(weights, {"x": rows, "ids": ids}, {"k": routing.k}, product.grade, probe=product.probe, like=product)
        for rows, ids in zip(np.split(x, starts), np.split(_ids(routing, len(x)), starts), strict=True)
    ]

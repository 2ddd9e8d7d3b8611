"""The ways in which a weight is cut into equal parts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product

from ...arrays import AXES, Shape, round_up
from ...formats.layout import Layout
from ...formats.protocol import Format
from ...formats.tensors.format import TensorFormat
from ..calls import Call, Demand
from ..large import large_shape, own_shapes
from ..operations import Fixtures, Operation, Regrouping, has_edges
from ..plan import PAST_UINT16, THIN_ELEMENTS
from ..scope import Limits, Scope, case_name

# By level: the world's size, and a part's rows and blocks, in the least that it can have of each.
_CUTS = {
    "quick": ((2, 5, 3), (3, 2, 4)),
    "standard": ((1, 2, 3), (4, 1, 1), (8, 5, 3)),
    "thorough": ((2, 33, 16), (5, 2, 5), (16, 2, 4)),
}
# In a real model every world divides both axes, so a part's size says nothing of which axis was cut.
_EVEN_WORLDS = {"quick": (2,), "standard": (3, 4, 8), "thorough": (16,)}
_LARGE_WORLDS = (2, 8)
# Worlds that do not divide a count of blocks or rows, with that count.
_UNEVEN_CUTS = {"quick": ((2, 3),), "standard": ((3, 8), (4, 9)), "thorough": ((8, 43),)}
_RAGGED_ROWS = 11
_PAST_UINT8 = 259
_OUT, _IN = range(2)


@dataclass(frozen=True)
class _Cut:
    axis: int
    world: int
    part: Shape
    seed: int = 0
    content: str = "wide"

    @property
    def whole(self) -> Shape:
        out, in_ = self.part
        return (out * self.world, in_) if self.axis == _OUT else (out, in_ * self.world)

    def name(self, kind: str) -> str:
        suffix = (f"/seed{self.seed}" if self.seed else "") + ("" if self.content == "wide" else f"/{self.content}")
        return f"{case_name(f'{kind}-{AXES[self.axis]}', self.whole)}/w{self.world}{suffix}"


def plan(format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    rows, columns = (math.lcm(*each) for each in zip(scope.limits.multiples(format), format.uncut, strict=True))
    least = (rows, math.lcm(columns, format.unit))

    def operation(cut: _Cut) -> Operation:
        is_ragged = has_edges(format, layout, cut.part)
        purpose = f"each of {cut.world} ranks gets its own part along `{AXES[cut.axis]}`, with no value changed"
        purpose += "; a part ends inside a word or a tile, so it may be refused" if is_ragged else ""
        demand = Demand.ANSWERS_OR_REFUSAL if is_ragged else Demand.ANSWERS
        return Operation(cut.name("shard"), purpose, partial(_exact_calls, cut), math.prod(cut.whole), demand)

    operations = [operation(cut) for cut in _cuts(format, scope, least)]
    operations += [*_inexact_cuts(format, least), *_bad_cuts(format, layout, least)]
    operations += [replace(operation(cut), since=3, is_fenced=True) for cut in _real_cuts(format, scope, least)]
    operations += _uneven_cuts(format, scope, least)
    for shape in own_shapes(format, scope):
        cuts = _cuts_of(shape, _LARGE_WORLDS, format, scope, least)
        operations += [replace(operation(cut), is_fenced=True, is_own=True) for cut in cuts]
    return scope.select(operations)


def _nests(format: Format) -> bool:
    """Whether scales are themselves grouped along the flat weight, so that few cuts leave them as they are."""
    if not isinstance(format, TensorFormat):
        return False
    return any((each.per[1] or 0) > format.uncut[_IN] for each in format.operands.values()) and format.is_flat


def _is_spread(format: Format) -> bool:
    return isinstance(format, TensorFormat) and format.group_index is not None


def _exact_axes(format: Format) -> tuple[int, ...]:
    return (_OUT,) if _is_spread(format) or _nests(format) else (_OUT, _IN)


def _whole_words(format: Format, scope: Scope, least: Shape, in_: int) -> int:
    """The fewest rows of a part that ends inside no word, tile or group."""
    return math.lcm(least[0], scope.limits.group, format.separable_rows(in_))


def _cuts(format: Format, scope: Scope, least: Shape) -> Iterator[_Cut]:
    """Those whose parts the format holds exactly."""
    whole_words = partial(_whole_words, format, scope, least)
    for axis in _exact_axes(format):
        cuts = [
            _Cut(axis, world, (tall * whole_words(wide * least[1]), wide * least[1]))
            for level in scope.levels
            for world, tall, wide in _CUTS[level]
        ]
        yield from cuts
        if scope.level == "quick":
            continue
        # The second would get the first one's answer from a cache that is keyed by shape.
        yield from (replace(cuts[1], seed=1), replace(cuts[1], content="extreme"))
        if not _nests(format):
            yield _Cut(axis, 2, (round_up(_RAGGED_ROWS, least[0]), 3 * least[1]))
        # The last part starts past 16 bits of rows, or 8 bits of blocks.
        if axis == _IN:
            yield _Cut(axis, 2, (whole_words(least[1]), round_up(_PAST_UINT8 * format.unit, least[1])))
        elif PAST_UINT16 * least[1] <= THIN_ELEMENTS or scope.level == "thorough":
            yield _Cut(axis, 4, (round_up(PAST_UINT16 // 3 + 1, whole_words(least[1])), least[1]))


def _cuts_of(shape: Shape, worlds: tuple[int, ...], format: Format, scope: Scope, least: Shape) -> Iterator[_Cut]:
    """Of a weight of this shape, grown until the world divides both axes into exact parts."""
    rows = _whole_words(format, scope, least, least[1])
    for world in worlds:
        out = round_up(shape[0], world * rows)
        in_ = round_up(shape[1], world * least[1])
        for axis in _exact_axes(format):
            yield _Cut(axis, world, (out // world, in_) if axis == _OUT else (out, in_ // world))


def _real_cuts(format: Format, scope: Scope, least: Shape) -> Iterator[_Cut]:
    rows = _whole_words(format, scope, least, least[1])
    for level in scope.levels:
        for world in _EVEN_WORLDS[level]:
            yield from _cuts_of((4 * world * rows, 2 * world * least[1]), (world,), format, scope, least)
    if scope.level != "quick":
        yield from _cuts_of(large_shape(format, scope), _LARGE_WORLDS, format, scope, least)


def _uneven_cuts(format: Format, scope: Scope, least: Shape) -> Iterator[Operation]:
    """No equal parts exist. Rounding their size down loses the rest, and nothing else would notice."""

    rows = _whole_words(format, scope, least, least[1])
    for level in scope.levels:
        for (world, pieces), axis in product(_UNEVEN_CUTS[level], _exact_axes(format)):
            shape = (pieces * rows, 2 * least[1]) if axis == _OUT else (4 * world * rows, pieces * least[1])
            # Pieces of several rows or columns may divide after all. One more of the finest then leaves a rest.
            finest = scope.limits.multiples(format)[axis]
            grown = (shape[0] + finest, shape[1]) if axis == _OUT else (shape[0], shape[1] + finest)
            for whole in [shape, grown] if shape[axis] % world == 0 and grown[axis] % world else [shape]:
                yield Operation(
                    f"{case_name(f'rest-{AXES[axis]}', whole)}/w{world}",
                    f"a cut along `{AXES[axis]}` that leaves a rest is refused, or loses nothing",
                    partial(_calls, whole, axis, world, range(world)),
                    math.prod(whole),
                    Demand.NOTHING_LOST,
                    since=3,
                )


def _calls(shape: Shape, axis: int, world: int, ranks: Iterable[int], fixtures: Fixtures) -> list[Call]:
    weights = (fixtures(shape),)
    return [Regrouping(weights, settings={"axis": axis, "rank": rank, "world": world}) for rank in ranks]


def _exact_calls(cut: _Cut, fixtures: Fixtures) -> list[Call]:
    weight = fixtures(cut.whole, cut.seed, cut.content)
    calls: list[Call] = []
    for rank in range(cut.world):
        settings = {"axis": cut.axis, "rank": rank, "world": cut.world}
        calls.append(Regrouping((weight,), settings=settings, exact=weight.shard(AXES[cut.axis], rank, cut.world)))
    return calls


def _inexact_cuts(format: Format, least: Shape) -> Iterator[Operation]:
    """They go between runs of columns, and through groups that are no such runs."""
    purpose = "a part that the format cannot hold exactly is refused, or comes as near as a quantizer's"
    cuts = [_Cut(_IN, 2, (round_up(16, least[0]), 2 * least[1]))] if _is_spread(format) or _nests(format) else []
    if _nests(format):
        cuts.append(_Cut(_OUT, 2, (round_up(3 * format.separable_rows(least[1]) // 2, least[0]), least[1])))
    for cut in cuts:
        make = partial(_calls, cut.whole, cut.axis, cut.world, range(cut.world))
        yield Operation(cut.name("regroup"), purpose, make, math.prod(cut.whole), Demand.ANSWERS_OR_REFUSAL, True)


def _bad_cuts(format: Format, layout: Layout, least: Shape) -> Iterator[Operation]:
    """Some blocks or tiles are cut in two, or a size by a number that does not divide it."""
    tiles = Limits().within(layout).multiples(format)
    for axis, name in enumerate(AXES):
        shape = _Cut(axis, 3, (round_up(4, least[0]), least[1])).whole
        for kind, what, size in (
            ("cut-group", "a block or group", format.uncut[axis]),
            ("cut-tile", "a tile or word", tiles[axis]),
        ):
            if size > 1 and (kind == "cut-group" or format.uncut[axis] % size):
                world = next(each for each in (2**power for power in count(1)) if shape[axis] // size % each)
                yield _refused(f"{kind}-{name}", f"a cut through {what} of {size} along `{name}`", shape, axis, world)
        world = next(each for each in count(3) if shape[axis] % each)
        yield _refused(f"uneven-{name}", f"a world that does not divide `{name}`", shape, axis, world)


def _refused(kind: str, what: str, shape: Shape, axis: int, world: int) -> Operation:
    make = partial(_calls, shape, axis, world, (world - 1, 0))
    name = f"{case_name(kind, shape)}/w{world}"
    return Operation(name, f"{what} is refused", make, math.prod(shape), Demand.REFUSAL, True, bad_input=what)

"""The ways in which a weight is cut into equal parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from ..arrays import Shape, round_up
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..weight import AXES
from .operations import Fixtures, Operation, Step, Work, has_edges
from .plan import PAST_UINT16, THIN_ELEMENTS
from .scope import Limits, Scope, case_name

# By level: the world's size, and a part's rows and blocks, in the least that it can have of each.
_CUTS = {
    "quick": ((2, 5, 3), (3, 2, 4)),
    "standard": ((1, 2, 3), (4, 1, 1), (8, 5, 3)),
    "thorough": ((2, 33, 16), (5, 2, 5), (16, 2, 4)),
}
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


def shard_plan(format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    rows, columns = (math.lcm(*each) for each in zip(scope.limits.multiples(format), format.uncut, strict=True))
    least = (rows, math.lcm(columns, format.unit))
    operations = []
    for cut in _cuts(format, scope, least):
        is_ragged = has_edges(format, layout, cut.part)
        purpose = f"each of {cut.world} ranks gets its own part along `{AXES[cut.axis]}`, with no value changed"
        purpose += "; a part ends inside a word or a tile, so it may be refused" if is_ragged else ""
        operations.append(Operation(cut.name("shard"), purpose, partial(_work, cut), math.prod(cut.whole), is_ragged))
    return scope.select([*operations, *_inexact_cuts(format, least), *_bad_cuts(format, layout, least)])


def _nests(format: Format) -> bool:
    """Whether scales are themselves grouped along the flat weight, so that few cuts leave them as they are."""
    if not isinstance(format, TensorFormat):
        return False
    return any((each.per[1] or 0) > format.uncut[_IN] for each in format.operands.values()) and format.is_flat


def _is_spread(format: Format) -> bool:
    return isinstance(format, TensorFormat) and format.group_index is not None


def _cuts(format: Format, scope: Scope, least: Shape) -> Iterator[_Cut]:
    """Those whose parts the format holds exactly."""

    def whole_words(in_: int) -> int:
        return math.lcm(least[0], scope.limits.group, format.separable_rows(in_))

    for axis in (_OUT,) if _is_spread(format) or _nests(format) else (_OUT, _IN):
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


def _settings(cut: _Cut, rank: int) -> dict[str, int]:
    return {"axis": cut.axis, "rank": rank, "world": cut.world}


def _work(cut: _Cut, fixtures: Fixtures) -> Work:
    weight = fixtures(cut.whole, cut.seed, cut.content)
    parts = [weight.shard(AXES[cut.axis], rank, cut.world) for rank in range(cut.world)]
    steps = (
        Step(settings=_settings(cut, rank), expected=part.decode(), weight=part) for rank, part in enumerate(parts)
    )
    return Work((weight,), tuple(steps))


def _inexact_cuts(format: Format, least: Shape) -> Iterator[Operation]:
    """They go between runs of columns, and through groups that are no such runs."""

    def work(cut: _Cut, fixtures: Fixtures) -> Work:
        weight = fixtures(cut.whole)
        parts = np.split(weight.decode(), cut.world, cut.axis)
        return Work(
            (weight,), tuple(Step(settings=_settings(cut, rank), expected=part) for rank, part in enumerate(parts))
        )

    purpose = "a part that the format cannot hold exactly is refused, or comes as near as a quantizer's"
    cuts = [_Cut(_IN, 2, (round_up(16, least[0]), 2 * least[1]))] if _is_spread(format) or _nests(format) else []
    if _nests(format):
        cuts.append(_Cut(_OUT, 2, (round_up(3 * format.separable_rows(least[1]) // 2, least[0]), least[1])))
    for cut in cuts:
        yield Operation(cut.name("regroup"), purpose, partial(work, cut), math.prod(cut.whole), True, needs_guards=True)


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
    def work(fixtures: Fixtures) -> Work:
        steps = (Step(settings={"axis": axis, "rank": rank, "world": world}) for rank in (world - 1, 0))
        return Work((fixtures(shape),), tuple(steps))

    return Operation(
        f"{case_name(kind, shape)}/w{world}", f"{what} is refused", work, math.prod(shape), needs_guards=True
    )

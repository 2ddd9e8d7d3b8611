"""The ways in which a weight is cut into equal parts."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count

from ..arrays import Shape, round_up
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..weight import AXES
from .operations import Fixtures, Operation, Step, Work, has_edges
from .plan import MAX_FITTED_ELEMENTS
from .scope import Scope, case_name

# By level: the world's size, and a part's rows and blocks, in the least that it can have of each.
_CUTS = {
    "quick": ((2, 5, 3), (3, 2, 4)),
    "standard": ((1, 2, 3), (4, 1, 1), (8, 5, 3)),
    "thorough": ((2, 33, 16), (5, 2, 5), (16, 2, 4)),
}
_LEAST_ROWS = 8


def shard_plan(format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    cuts = [cut for level in scope.levels for cut in _CUTS[level]]
    rows, columns = (math.lcm(*each) for each in zip(scope.limits.multiples(format), format.uncut, strict=True))
    columns = math.lcm(columns, format.unit)
    operations: list[Operation] = []
    for axis in _axes(format):
        for world, tall, wide in cuts:
            in_ = wide * columns
            whole_words = math.lcm(rows, scope.limits.group, format.separable_rows(in_))
            operations += _cut(format, layout, axis, world, (tall * whole_words, in_))
        if scope.level != "quick" and not _nests(format):  # parts that end inside a word, if any can
            operations += _cut(format, layout, axis, 2, (round_up(_LEAST_ROWS + 3, rows), 3 * columns))
    return scope.select([*operations, *_bad_cuts(format, (rows, columns))])


def _nests(format: Format) -> bool:
    """Whether scales are themselves grouped along the flat weight, so that few cuts leave them as they are."""
    if not isinstance(format, TensorFormat):
        return False
    return any((each.per[1] or 0) > format.uncut[1] for each in format.operands.values()) and format.is_flat


def _axes(format: Format) -> range:
    """Those along which the format can hold a part."""
    is_spread = isinstance(format, TensorFormat) and format.group_index is not None
    return range(1 if is_spread or _nests(format) else 2)


def _whole(part: Shape, axis: int, world: int) -> Shape:
    return (part[0] * world, part[1]) if axis == 0 else (part[0], part[1] * world)


def _cut(format: Format, layout: Layout, axis: int, world: int, part: Shape) -> Iterator[Operation]:
    shape, is_ragged = _whole(part, axis, world), has_edges(format, layout, part)
    purpose = f"each of {world} ranks gets its own part along `{AXES[axis]}`, with no value changed"
    if math.prod(shape) <= MAX_FITTED_ELEMENTS:
        yield Operation(
            f"{case_name(f'shard-{AXES[axis]}', shape)}/w{world}",
            purpose + ("; a part ends inside a word or a tile, so it may be refused" if is_ragged else ""),
            partial(_work, shape, axis, world),
            may_be_refused=is_ragged,
        )


def _work(shape: Shape, axis: int, world: int, fixtures: Fixtures) -> Work:
    weight = fixtures(shape, 0)
    parts = [weight.shard(AXES[axis], rank, world) for rank in range(world)]
    steps = (
        Step(settings={"axis": axis, "rank": rank, "world": world}, expected=part.decode(), weight=part)
        for rank, part in enumerate(parts)
    )
    return Work((weight,), tuple(steps))


def _bad_cuts(format: Format, least: Shape) -> Iterator[Operation]:
    """Some blocks are cut in two, or a size by a number that does not divide it."""
    for axis, name in enumerate(AXES):
        shape = _whole((round_up(4, least[0]), least[1]), axis, 3)
        if format.uncut[axis] > 1:
            world = next(size for size in (2**power for power in count(1)) if shape[axis] // format.uncut[axis] % size)
            purpose = f"a cut through a block or group of {format.uncut[axis]} along `{name}` is refused"
            yield _refused(f"cut-group-{name}", purpose, shape, axis, world)
        world = next(size for size in count(3) if shape[axis] % size)
        yield _refused(f"uneven-{name}", f"a world that does not divide `{name}` is refused", shape, axis, world)


def _refused(kind: str, purpose: str, shape: Shape, axis: int, world: int) -> Operation:
    def work(fixtures: Fixtures) -> Work:
        steps = (Step(settings={"axis": axis, "rank": rank, "world": world}) for rank in (world - 1, 0))
        return Work((fixtures(shape, 0),), tuple(steps))

    return Operation(f"{case_name(kind, shape)}/w{world}", purpose, work, needs_guards=True)

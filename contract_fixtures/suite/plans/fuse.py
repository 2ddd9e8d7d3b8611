"""The weights that are joined into one."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...arrays import Shape, round_up
from ...errors import ContractError
from ...formats.layout import Layout
from ...formats.protocol import Format
from ...formats.tensors.format import TensorFormat
from ...stream import Stream
from ...weight import PackedWeight, concatenate
from ..calls import Call, Demand
from ..large import large_shape, own_shapes
from ..operations import Fixtures, Operation, Regrouping, has_edges
from ..scope import Scope

# By level: the parts' heights and their blocks a row, in the least that a part can have of each.
_PARTS = {
    "quick": (((2, 2), 4), ((4, 1, 2), 3)),
    "standard": (((1, 3), 1), ((8, 2, 2), 2), ((2, 2, 2), 5), ((3,), 3), ((1, 2, 1, 3, 2), 2)),
    "thorough": (((33, 1, 16, 2, 5), 8),),
}
# The same, by what each part's tensor-wide numbers are multiplied by. No ratio is a power of two, and each part is
# the odd one out once.
_OWN_SCALES = {
    "quick": {(1.6, 2.75, 1.0): ((4, 1, 2), 4)},
    "standard": {(1.0, 1.0, 5.5): ((2, 2, 3), 4), (1.0, 5.5, 1.0): ((3, 2, 2), 4), (5.5, 1.0, 1.0): ((2, 3, 2), 4)},
    "thorough": {},
}
# What a weight's height is divided by, for each part: q, k and v with grouped keys; gate and up.
_REAL_FUSIONS = ((1, 4, 4), (1, 1))
_RAGGED_HEIGHTS = (11, 3, 6)
_PURPOSES = {
    "parts": "the result has the rows of each part in turn, with no value changed",
    "ragged-parts": "parts that end inside a word, a group or a tile are joined right, or refused",
    "own-scales": "parts that differ in what holds for a whole tensor are joined right, or refused",
}


@dataclass(frozen=True)
class _Fusion:
    heights: tuple[int, ...]
    in_: int
    factors: tuple[float, ...] = ()
    content: str = "wide"
    since: int = 2
    is_own: bool = False


def plan(format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    operations = []
    for fusion in _fusions(format, scope):
        in_ = fusion.in_
        is_ragged = any(
            has_edges(format, layout, (out, in_)) or out % format.separable_rows(in_) for out in fusion.heights
        )
        kind = "own-scales" if fusion.factors else "ragged-parts" if is_ragged else "parts"
        name = f"{kind}/{'+'.join(map(str, fusion.heights))}x{in_}"
        if fusion.content != "wide":
            name += f"/{fusion.content}"
        operation = Operation(
            name,
            _PURPOSES[kind],
            partial(_calls, fusion),
            sum(fusion.heights) * in_,
            Demand.ANSWERS if kind == "parts" else Demand.ANSWERS_OR_REFUSAL,
            since=fusion.since,
            is_fenced=fusion.since >= 3,
            is_own=fusion.is_own,
        )
        operations.append(operation)
    return scope.select(operations)


def _fusions(format: Format, scope: Scope) -> Iterator[_Fusion]:
    rows, least_columns = scope.limits.multiples(format)
    columns = math.lcm(least_columns, format.unit)

    def of_whole_words(multiples: tuple[int, ...], blocks: int) -> _Fusion:
        least = math.lcm(rows, scope.limits.group, format.separable_rows(blocks * columns))
        return _Fusion(tuple(each * least for each in multiples), blocks * columns)

    def of_a_model(shape: Shape, divisors: tuple[int, ...]) -> _Fusion:
        in_ = round_up(shape[1], columns)
        least = math.lcm(rows, scope.limits.group, format.separable_rows(in_))
        return _Fusion(tuple(round_up(math.ceil(shape[0] / each), least) for each in divisors), in_)

    for level in scope.levels:
        yield from (of_whole_words(*parts) for parts in _PARTS[level])
        for factors, parts in _OWN_SCALES[level].items() if _tensor_wide(format) else ():
            yield replace(of_whole_words(*parts), factors=factors)
    if scope.level != "quick":
        yield replace(of_whole_words(*_PARTS["quick"][0]), content="extreme")
        ragged = tuple(round_up(height, rows) for height in _RAGGED_HEIGHTS)
        yield from (_Fusion(ragged, round_up(in_, least_columns)) for in_ in (3 * columns, 3 * columns // 2))
        if (tile := format.uncut[0]) > 1:
            yield _Fusion((round_up(3 * tile // 2, rows),) * 2, 2 * columns)
        yield from (replace(of_a_model(large_shape(format, scope), each), since=3) for each in _REAL_FUSIONS)
    for shape in own_shapes(format, scope):
        yield from (replace(of_a_model(shape, each), is_own=True) for each in _REAL_FUSIONS)


def _tensor_wide(format: Format) -> list[str]:
    """The operands that have one entry for all rows, and a shuffled group index."""
    if not isinstance(format, TensorFormat):
        return []
    names = [name for name, operand in format.operands.items() if operand.place and operand.per[0] is None]
    return [*names, format.group_index] if format.group_index else names


def _calls(fusion: _Fusion, fixtures: Fixtures) -> list[Call]:
    heights, parts = fusion.heights, _parts(fusion, fixtures)
    if fusion.factors:
        parts = [_with_own_scales(part, factor) for part, factor in zip(parts, fusion.factors, strict=True)]
    fused = None
    with suppress(ContractError):
        fused = concatenate(parts)
    return [Regrouping(tuple(parts), {"heights": np.array(heights, np.int32)}, exact=fused)]


def _parts(fusion: _Fusion, fixtures: Fixtures) -> list[PackedWeight]:
    """Parts of one weight agree on all that is tensor-wide. Where a cut would go through a group, each is a fixture."""
    heights, whole = fusion.heights, fixtures((sum(fusion.heights), fusion.in_), 0, fusion.content)
    if not any(out % whole.contract.format(whole.format).uncut[0] for out in heights):
        with suppress(ContractError):
            return [whole.take_rows(rows) for rows in np.split(np.arange(sum(heights)), np.cumsum(heights)[:-1])]
    return [fixtures((out, fusion.in_), seed) for seed, out in enumerate(heights)]


def _with_own_scales(part: PackedWeight, factor: float) -> PackedWeight:
    format = part.contract.format(part.format)
    assert isinstance(format, TensorFormat)
    arrays, changed = dict(part.arrays), {}
    grids = format.unpack(arrays, part.shape)
    for name in _tensor_wide(format):
        if name == format.group_index:
            arrays[name] = arrays[name][Stream(f"fuse/{factor}").shuffled(part.shape[1])]
        else:
            changed[name] = format.operands[name].patterns(grids.numbers(name) * np.float32(factor))
    tensors = format.pack(grids.with_patterns(changed))
    return PackedWeight(part.format, part.layout, part.shape, tensors, contract=part.contract)

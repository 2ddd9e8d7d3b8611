"""The weights that are joined into one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ..arrays import round_up
from ..errors import ContractError
from ..formats.layout import Layout
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from ..stream import Stream
from ..weight import PackedWeight, concatenate
from .operations import Fixtures, Operation, Step, Work, has_edges
from .plan import MAX_FITTED_ELEMENTS
from .scope import Scope

# By level: the parts' heights and their blocks a row, in the least that a part can have of each.
_PARTS = {
    "quick": (((2, 2), 4), ((4, 1, 2), 3)),
    "standard": (((1, 3), 1), ((8, 2, 2), 2), ((2, 2, 2), 5), ((3,), 3)),
    "thorough": (((33, 1, 16, 2, 5), 8),),
}
# What each part's tensor-wide numbers are multiplied by. No ratio is a power of two, or near 1.
_FACTORS = (1.6, 2.75, 1.0)
_RAGGED_HEIGHTS = (11, 3, 6)
_PURPOSES = {
    "parts": "the result has the rows of each part in turn, with no value changed",
    "ragged-parts": "parts that end inside a word, a group or a tile are joined right, or refused",
    "own-scales": "parts that differ in what holds for a whole tensor are joined right, or refused",
}


def fuse_plan(format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    wanted = [parts for level in scope.levels for parts in _PARTS[level]]
    rows, columns = scope.limits.multiples(format)
    columns = math.lcm(columns, format.unit)
    chosen = []
    for multiples, blocks in wanted:
        whole_words = math.lcm(rows, scope.limits.group, format.separable_rows(blocks * columns))
        chosen.append(("parts", [each * whole_words for each in multiples], blocks * columns))
    if _tensor_wide(format):
        chosen.append(("own-scales", *chosen[1][1:]))
    if scope.level != "quick":
        chosen.append(("ragged-parts", [round_up(height, rows) for height in _RAGGED_HEIGHTS], 3 * columns))
    operations = []
    for kind, heights, in_ in chosen:
        is_ragged = any(has_edges(format, layout, (out, in_)) or out % format.separable_rows(in_) for out in heights)
        if kind != "own-scales":
            kind = "ragged-parts" if is_ragged else "parts"
        name, work = f"{kind}/{'+'.join(map(str, heights))}x{in_}", partial(_work, kind, heights, in_)
        if sum(heights) * in_ <= MAX_FITTED_ELEMENTS:
            operations.append(Operation(name, _PURPOSES[kind], work, may_be_refused=kind != "parts"))
    return scope.select(operations)


def _tensor_wide(format: Format) -> list[str]:
    """The operands that have one entry for all rows, and a shuffled group index."""
    if not isinstance(format, TensorFormat):
        return []
    names = [name for name, operand in format.operands.items() if operand.place and operand.per[0] is None]
    return [*names, format.group_index] if format.group_index else names


def _work(kind: str, heights: Sequence[int], in_: int, fixtures: Fixtures) -> Work:
    """Parts of one weight agree on all that is tensor-wide. Where none can be cut so, each is a fixture."""
    whole = fixtures((sum(heights), in_), 0)
    try:
        parts = [whole.take_rows(rows) for rows in np.split(np.arange(sum(heights)), np.cumsum(heights)[:-1])]
    except ContractError:
        parts = [fixtures((out, in_), seed) for seed, out in enumerate(heights)]
    if kind == "own-scales":
        parts = [_with_own_scales(part, index) for index, part in enumerate(parts)]
    fused = None
    with suppress(ContractError):
        fused = concatenate(parts)
    values = np.concatenate([part.decode() for part in parts])
    return Work(tuple(parts), (Step({"heights": np.array(heights, np.int32)}, expected=values, weight=fused),))


def _with_own_scales(part: PackedWeight, index: int) -> PackedWeight:
    format = part.contract.format(part.format)
    assert isinstance(format, TensorFormat)
    arrays, changed = dict(part.arrays), {}
    grids = format.unpack(arrays, part.shape)
    for name in _tensor_wide(format):
        if name == format.group_index:
            arrays[name] = arrays[name][Stream(f"fuse/{index}").shuffled(part.shape[1])]
        else:
            changed[name] = format.operands[name].patterns(grids.numbers(name) * np.float32(_FACTORS[index]))
    tensors = format.pack(grids.with_patterns(changed))
    return PackedWeight(part.format, part.layout, part.shape, tensors, contract=part.contract)

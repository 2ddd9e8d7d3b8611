"""Judge a cut that has no equal parts: it must be refused, or its parts together must be the weight."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import AXES, DATA, Array, Arrays, Shape, joined
from contract_fixtures.formats.tensors.layout import TensorLayout
from contract_fixtures.suite.calls import Call

from ...subjects.base import SubjectError, Unavailable, Unsupported, Violation
from ...subjects.connection import TimedOut
from ..trial.bench import Bench
from ..trial.case import PASSED, Diagnosis, Verdict
from ..trial.packed import Target


def check_uneven_cut(bench: Bench, calls: list[Call]) -> Verdict:
    whole = calls[0].weight
    axis = calls[0].settings["axis"]
    try:
        with bench.asking(bench.give(whole)) as ask:
            parts = [ask(call) for call in calls]
    except (Unavailable, Unsupported, TimedOut):
        raise
    except SubjectError:  # whether by an exception or a failed assertion, it stopped before anything was lost
        return PASSED
    left = _lines(whole.decode(), axis)
    total = len(left)
    cut = f"takes a cut of {AXES[axis]} = {whole.shape[axis]} into {len(parts)}"
    for rank, part in enumerate(parts):
        readings = (_lines(values, axis) for values in _readings(bench, part, whole.shape, axis))
        lengths = [len(lines) for lines in readings if np.array_equal(lines, left[: len(lines)])]
        if not lengths and rank and np.array_equal(joined(part), joined(parts[0])):
            return Verdict(
                "failed", diagnosis=Diagnosis("wrong-part", f"{cut}, and gives rank {rank} the part of rank 0")
            )
        if not lengths:
            message = f"{cut}, and the part of rank {rank} is not the weight from {total - len(left)} on"
            return Verdict("failed", diagnosis=Diagnosis("uneven-cut", message))
        left = left[max(lengths) :]
    if len(left):
        lost = f"{len(left)} {('row', 'column')[axis]}{'s' if len(left) > 1 else ''}"
        return Verdict("failed", diagnosis=Diagnosis("uneven-cut", f"{cut}, and loses the last {lost}"))
    return PASSED


def _lines(values: Array, axis: int) -> Array:
    """The rows or the columns, without those of zeros, with which a part may be padded."""
    lines = np.moveaxis(values, axis, 0)
    return np.asarray(lines[lines.any(axis=1)])


def _readings(bench: Bench, part: Arrays, whole: Shape, axis: int) -> Iterator[Array]:
    """The part's values, at each size along the axis that its bytes would fit."""
    step = (bench.format.rows_multiple, bench.format.elements)[axis]
    target = _at_any_length(bench.target)
    for size in range(0, whole[axis] + 1, step):
        shape = (size, whole[1]) if axis == 0 else (whole[0], size)
        if size == 0:
            if not part or any(array.size == 0 for array in part.values()):
                yield np.zeros(shape)
            continue
        with suppress(ValueError, Violation, KeyError):
            packed = target.packed(shape)
            # A C function is not asked to write the tensors that the shape decides.
            arrays = (
                part if DATA in part else {each.name: {**packed.known, **part}[each.name] for each in packed.tensors}
            )
            yield target.weight(joined(arrays), shape).decode()


def _at_any_length(target: Target) -> Target:
    """A layout's `in_multiple` may be only its kernel's need. A part of another length can still hold every value."""
    if not isinstance(target.layout, TensorLayout) or target.layout.in_multiple == 1:
        return target
    layout = replace(target.layout, in_multiple=1)
    contract = replace(target.contract, tensor_layouts={**target.contract.tensor_layouts, layout.name: layout})
    return replace(target, layout=layout, contract=contract)

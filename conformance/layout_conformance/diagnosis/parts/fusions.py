"""Name what is wrong with a fusion."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations

import numpy as np

from contract_fixtures import ContractError, PackedWeight, concatenate
from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure
from . import pieces
from .pieces import Guess, Mismatch, first_that_fits, flat_arrays, in_other_layouts

_RESCALE = "Rescale or requantize each part to the largest scale of all, or refuse parts that differ."


def fusions(failure: Failure) -> list[Mismatch]:
    return pieces.parts(failure) if len(failure.call.weights) > 1 else []


def known_join(mismatch: Mismatch) -> Diagnosis | None:
    parts = mismatch.given

    def guesses() -> Iterator[Guess]:
        for order in list(permutations(range(len(parts))))[1:]:
            with suppress(ContractError):
                words = f"joins the parts in the order {', '.join(map(str, order))}, counted from 0"
                yield "part-order", words, concatenate(parts[index] for index in order).arrays
        yield from in_other_layouts(mismatch, concatenate)
        if right := mismatch.call.exact:
            flat = {
                name: np.concatenate([flat_arrays(part.arrays)[name] for part in parts]) for name in parts[0].arrays
            }
            arrays = right.to_layout(mismatch.answer.layout).arrays
            words = "puts the parts' buffers end to end, though a part's rows are not one run of the result"
            yield (
                "flat-buffer",
                words,
                {name: flat[name] if flat[name].size == own.nbytes else own for name, own in arrays.items()},
            )

    return first_that_fits(mismatch, guesses())


def _one_for_all(mismatch: Mismatch, starts: Array) -> Diagnosis | None:
    """The parts differ in a tensor that the result has once, and some part is decoded with what is not its own."""
    format = mismatch.bench.format
    parts = mismatch.given
    answer = mismatch.answer
    if not isinstance(format, TensorFormat):
        return None
    shared = [name for name, array in answer.arrays.items() if array.shape == parts[0].arrays[name].shape]
    shared = [name for name in shared if name not in format.fixed_tensors]
    for index, part in enumerate(parts):
        rows = slice(starts[index], starts[index + 1])
        others = {
            name: answer.arrays[name] for name in shared if not np.array_equal(answer.arrays[name], part.arrays[name])
        }
        if not others or not mismatch.result.wrong[rows].any():
            continue
        with_others = PackedWeight(
            part.format, part.layout, part.shape, {**part.arrays, **others}, contract=part.contract
        )
        if np.array_equal(with_others.decode(), mismatch.result.found[rows]):
            name = next(iter(others))
            owners = [at for at, each in enumerate(parts) if np.array_equal(each.arrays[name], others[name])]
            whose = f"that of part {owners[0]}" if owners else "another"
            message = f"leaves part {index} as it was, but with {whose} in place of its own `{name}`"
            return Diagnosis(
                "group-index" if name == format.group_index else "global-scale", message, {"fix": _RESCALE}
            )
    return None


def inexact_fusion(mismatch: Mismatch) -> Diagnosis | None:
    """No exact answer exists, and what the subject made in its place is too far off."""
    result = mismatch.result
    format = mismatch.bench.format
    starts = mismatch.starts
    if mismatch.call.exact is not None:
        return None
    if any(start % format.separable_rows(result.expected.shape[1]) for start in starts[:-1]):
        return Diagnosis("ragged-edge", "changes the values of parts that end inside a group or a tile")
    if unchanged := _one_for_all(mismatch, starts):
        return unchanged
    for index, rows in enumerate(map(slice, starts, starts[1:])):
        found = result.found[rows].astype(np.float64)
        values = result.expected[rows].astype(np.float64)
        factor = (found * values).sum() / (values * values).sum()
        if result.wrong[rows].any() and np.linalg.norm(found - factor * values) < np.linalg.norm(found - values) / 2:
            return Diagnosis("global-scale", f"gives part {index} {factor:.3g} times its values", {"fix": _RESCALE})
        if (np.abs(found) < np.abs(values))[result.wrong[rows]].all() and result.wrong[rows].any():
            message = f"loses the largest values of part {index}, as when a rescaled number is past its type's range"
            return Diagnosis("clipping", message, {"fix": _RESCALE})
    return None

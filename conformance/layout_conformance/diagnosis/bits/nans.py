"""Bytes that are only to be moved, and are changed because they pass through a float type."""

import numpy as np

from contract_fixtures.arrays import Array, dtype_named, joined
from contract_fixtures.suite.operations import Regrouping

from ...running.trial.approximation import Approximates
from ...running.trial.case import Diagnosis
from ..observe.failure import Failure

_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def changed_nans(pairs: list[tuple[Array, Array]]) -> Diagnosis | None:
    """From the right and the found bytes of each array: every change is in a word that would be no finite number."""
    changed = [(right, found) for right, found in pairs if not np.array_equal(right, found)]
    for name in _FLOATS if changed else ():
        dtype = dtype_named(name)
        if any(right.size != found.size or right.size % dtype.itemsize for right, found in changed):
            continue
        words = np.concatenate([right.view(dtype) for right, _ in changed])
        is_changed = np.concatenate(
            [(right != found).reshape(-1, dtype.itemsize).any(axis=1) for right, found in changed]
        )
        # One changed word may be a NaN by chance, but hardly the only one.
        is_telling = is_changed.sum() > 1 or np.isnan(words).sum() == 1
        # In an array that is mostly such words, any other fault would change only those too.
        are_few = is_changed.mean() < 1 / 2
        if is_telling and are_few and not np.isfinite(words[is_changed]).any():
            message = f"changes the bytes that would be NaN or infinity as {name}, and moves all others right"
            return Diagnosis("changed-bytes", message)
    return None


def moved_bytes(failure: Failure) -> list[list[tuple[Array, Array]]]:
    """Of a converter between layouts, or of a shard or fusion that has an exact answer."""
    answer = failure.trial.answer
    call = failure.call
    if isinstance(call, Regrouping) and call.exact and isinstance(answer, Approximates):
        right = call.exact.to_layout(answer.written.layout).arrays
        return [[(joined({name: right[name]}), joined({name: each})) for name, each in answer.written.arrays.items()]]
    return [[(answer.expected, answer.found)]] if failure.bench.writes_layout else []

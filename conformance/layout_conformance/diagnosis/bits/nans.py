"""Bytes that are only to be moved, and are changed because they pass through a float type."""

import numpy as np

from contract_fixtures.arrays import Array, dtype_named, joined
from contract_fixtures.suite.operations import Regrouping

from ...running.trial.approximation import Approximates
from ...running.trial.case import Diagnosis
from ..observe.failure import Failure

_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_FEWEST_CHANGED = 2  # one word may be a NaN by chance


def changed_nans(pairs: list[tuple[Array, Array]]) -> Diagnosis | None:
    """From the right and the found bytes of each array: every change is in a word that would be no finite number."""
    changed = [(right, found) for right, found in pairs if not np.array_equal(right, found)]
    for name in _FLOATS:
        dtype = dtype_named(name)
        if any(right.size != found.size or right.size % dtype.itemsize for right, found in changed):
            continue
        words = [
            right.view(dtype)[np.any((right != found).reshape(-1, dtype.itemsize), axis=1)] for right, found in changed
        ]
        if sum(map(len, words)) >= _FEWEST_CHANGED and not any(np.isfinite(each).any() for each in words):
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

"""Guess from a few rows which steps lead from one part to another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from contract_fixtures.arrays import Array

from . import limits
from .noise import noise_of
from .parts import TensorPart
from .steps import (
    CUT,
    NEGATED_EXP,
    PERMUTED,
    RESHAPED,
    SCALED,
    SHIFTED,
    TRANSPOSED,
    UNPERMUTED,
    Step,
    Steps,
    applied,
    derived,
    step,
)
from .views import spread_rows

PROBE_ROWS = 16
_PROBED_ELEMENTS = 1 << 19
_MOST_HEADS = 256
_MOST_PIECES = 16  # of a fused tensor


@dataclass(frozen=True, eq=False)
class RowSample:
    """A few rows of a converted part."""

    part: TensorPart
    rows: Array
    found: Array

    @staticmethod
    def of(part: TensorPart, also: Iterable[int] = (), count: int = PROBE_ROWS) -> "RowSample":
        count = max(2, min(count, _PROBED_ELEMENTS // part.shape[1]))
        rows = np.union1d(spread_rows(part.shape[0], count), np.array(list(also), int))
        return RowSample(part, rows, part.floats(rows))

    def read(self, source: TensorPart | None, steps: Steps = ()) -> Array | None:
        """Returns the same rows of the source after these steps, if it then has the converted part's shape."""
        changed = source and derived(source, steps, self.part)
        return changed.floats(self.rows) if changed else None

    def error(self, wanted: Array | None) -> float:
        """Returns the relative error that most rows are within. A few may have a fault of their own."""
        if wanted is None or not wanted.any():
            return np.inf
        energies = np.einsum("ij,ij->i", wanted, wanted, dtype=float)
        errors = np.square(self.found - wanted, dtype=float).sum(axis=1)
        return float(np.sqrt(np.quantile(errors[energies > 0] / energies[energies > 0], 0.75)))

    def resembles(self, wanted: Array | None) -> bool:
        allowed = max(limits.TWICE_ROUNDED * noise_of(self.part).relative, limits.BF16_ERROR)
        return self.error(wanted) < min(allowed, limits.UNRELATED_ERROR)


def _divisors(number: int, most: int) -> list[int]:
    return [count for count in range(1, min(number, most) + 1) if number % count == 0]


def permutations(outputs: int, least_head: int) -> Iterator[Steps]:
    """Returns the q/k permutation, its square and its inverse, for each count of heads."""
    for heads in _divisors(outputs, min(outputs // least_head, _MOST_HEADS)):
        yield (step(PERMUTED, heads),)
        yield (step(PERMUTED, heads),) * 2
        yield (step(UNPERMUTED, heads),)


def _reshapings(source: TensorPart, converted: TensorPart) -> Iterator[Steps]:
    """Returns ways to give the source the converted part's shape, the simplest first."""
    for turn in ((), (Step(TRANSPOSED),)):
        dims = applied(source, turn).dims
        yield turn
        for axis in range(-len(dims), 0) if len(dims) == len(converted.dims) else ():
            whole, length = dims[axis], converted.dims[axis]
            if length < whole <= _MOST_PIECES * length:
                starts = [*range(0, whole - length + 1, length), whole - length]
                yield from ((*turn, step(CUT, axis, start, start + length)) for start in starts)
                yield from ((*turn, step(CUT, axis, start, whole, 2)) for start in (0, 1))
    if source.size == converted.size:
        yield (step(RESHAPED, *converted.dims),)


def _reorderings(source: TensorPart) -> Iterator[Steps]:
    yield from permutations(source.dims[0], least_head=4)
    for axis, length in enumerate(source.dims):
        for outer in _divisors(length, _MOST_HEADS)[1:]:
            inners = _divisors(length // outer, _MOST_PIECES)[1:]
            yield from ((step("regrouped", axis, outer, inner),) for inner in inners)


def _arithmetic(wanted: Array, found: Array) -> Iterator[Steps]:
    yield ()
    yield from ((step(SHIFTED, amount),) for amount in (1, -1))
    yield (Step(NEGATED_EXP),)
    if wanted.size > 1 and (factor := float((wanted * found).sum() / max(np.square(wanted).sum(), 1e-30))):
        yield (step(SCALED, float(f"{factor:.5g}")),)


def guess_steps(source: TensorPart, converted: TensorPart, is_thorough: bool) -> Steps | None:
    """Returns the simplest steps after which the source resembles the converted part."""
    probe = RowSample.of(converted)
    for moved in chain(_reshapings(source, converted), _reorderings(source) if is_thorough else ()):
        wanted = probe.read(source, moved)
        if wanted is None:
            continue
        with np.errstate(all="ignore"):
            for computed in _arithmetic(wanted, probe.found):
                values = wanted
                for function in applied(replace(converted, arithmetic=()), computed).arithmetic:
                    values = np.nan_to_num(function(values, probe.rows))
                if probe.resembles(values):
                    return moved + computed
    return None

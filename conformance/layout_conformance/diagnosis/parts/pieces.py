"""Find where the pieces of a wrong shard or fusion came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import DATA, Array, Arrays, joined
from contract_fixtures.suite.operations import Regrouping

from ...running.trial.approximation import Approximates
from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.expectations import NoWeight
from ...subjects.base import Violation
from ..observe.failure import Failure
from ..observe.location import listing
from ..observe.matching import MOST_MATCHED, source_of

# The fault that a guess would be, the words for it, and the weight's arrays if the subject had done that.
Guess = tuple[str, str, Arrays]


@dataclass(frozen=True, eq=False)
class Mismatch:
    bench: Bench
    call: Regrouping
    result: Approximates

    @property
    def answer(self) -> PackedWeight:
        return self.result.written

    @cached_property
    def given(self) -> list[PackedWeight]:
        return [weight.to_layout(self.answer.layout) for weight in self.call.weights]

    @cached_property
    def starts(self) -> Array:
        """The first row of each weight given, and then their total."""
        return np.cumsum([0, *(weight.shape[0] for weight in self.given)])

    @property
    def fixed(self) -> Arrays:
        """The tensors that the answer's shape decides."""
        return self.bench.target.packed(self.answer.shape).known

    def is_answer(self, arrays: Arrays) -> bool:
        """Whether these, with the answer's own in place of any that are left out, decode as the answer does."""
        answer = self.answer
        mixed = {name: np.ascontiguousarray(arrays.get(name, own)) for name, own in answer.arrays.items()}
        if any(mixed[name].nbytes != own.nbytes for name, own in answer.arrays.items()):
            return False
        try:
            guess = PackedWeight(answer.format, answer.layout, answer.shape, joined(mixed), contract=answer.contract)
        except ContractError:
            return False
        return np.array_equal(guess.decode(), self.result.found, equal_nan=True)

    @cached_property
    def wrong_arrays(self) -> list[str]:
        """Those that differ from the reference's in more than padding."""
        right = self.call.exact
        arrays = right.to_layout(self.answer.layout).arrays if right else {}
        return [name for name, array in arrays.items() if not self.is_answer({name: array})]


def parts(failure: Failure) -> list[Mismatch]:
    answer = failure.trial.answer
    if isinstance(failure.call, Regrouping) and isinstance(answer, Approximates):
        return [Mismatch(failure.bench, failure.call, answer)]
    return []


def no_part(failure: Failure) -> list[Failure]:
    return [failure] if isinstance(failure.call, Regrouping) and not failure.trial.answer.is_whole else []


def misshapen(failure: Failure) -> Diagnosis:
    """For an answer that is no weight of the right shape."""
    assert isinstance(failure.trial.answer, NoWeight)
    bench = failure.bench
    expected = failure.call.expected
    results = failure.trial.answer.results
    packed = bench.target.packed(expected.shape)
    size = failure.trial.found.size
    wanted = {tensor.name: tensor.bytes for tensor in packed.tensors} or {DATA: packed.size or 0}
    first = {name: array.nbytes for name, array in bench.give(failure.call.weight).arrays.items()}
    changing = [name for name in wanted if first[name] != wanted[name]]
    for count in range(1, len(changing)):
        for names in combinations(changing, count):
            sizes = wanted | {name: first[name] for name in names}
            if sizes == {name: array.nbytes for name, array in results.items()} or (
                DATA in results and size == sum(sizes.values())
            ):
                return Diagnosis("mismatched-tensors", f"leaves {_names(names)} as large as before, but not the rest")
    for out in range(1, 2 * len(expected) + 1):
        with suppress(ContractError, Violation):
            if out != len(expected) and bench.target.weight(results, (out, expected.shape[1])):
                return Diagnosis("wrong-part", f"returns a weight with out = {out}, not {len(expected)}")
    return Diagnosis("wrong-tensors", failure.trial.answer.summary())


def _names(names: tuple[str, ...] | list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def first_that_fits(mismatch: Mismatch, guesses: Iterator[Guess]) -> Diagnosis | None:
    """A guess may be true of the whole answer, or of just the tensors that are wrong."""
    wrong = mismatch.wrong_arrays
    in_part = None
    for fault, words, arrays in guesses:
        if mismatch.is_answer(arrays):
            return Diagnosis(fault, words)
        if wrong and not in_part and mismatch.is_answer({name: arrays[name] for name in wrong}):
            in_part = Diagnosis("mismatched-tensors", f"is right but for {_names(wrong)}, where it {words}")
    return in_part


def in_other_layouts(mismatch: Mismatch, operate: Callable[[list[PackedWeight]], PackedWeight]) -> Iterator[Guess]:
    """The right operation, on bytes that are taken to be in another layout."""
    answer = mismatch.answer
    for name in answer.contract.all_layouts:
        with suppress(ContractError):
            read = [
                PackedWeight(each.format, name, each.shape, each.arrays, contract=each.contract)
                for each in mismatch.given
            ]
            if name != answer.layout:
                yield (
                    "wrong-layout",
                    f"takes the weight to be in {name}, but it is in {answer.layout}",
                    operate(read).arrays,
                )


def flat_arrays(arrays: Arrays) -> Mapping[str, Array]:
    return {name: joined({name: array}) for name, array in arrays.items()}


def _row_name(mismatch: Mismatch, row: int) -> str:
    """Of a row of all the weights given."""
    part = int(np.searchsorted(mismatch.starts, row, side="right")) - 1
    return f"row {row - mismatch.starts[part]}" + (f" of part {part}" if len(mismatch.given) > 1 else "")


def traced(mismatch: Mismatch) -> Diagnosis:
    """Look for the answer's wrong rows among those of the weights given, at any block's start."""
    found = mismatch.result.found
    expected = mismatch.result.expected
    wrong = mismatch.result.wrong
    rows = np.any(wrong, axis=1)
    out, in_ = found.shape
    where = f"row{listing(rows)} of {out}"
    if not rows.any():
        return Diagnosis("unknown", f"is further off than rounding explains: {mismatch.result.summary()}")
    filled = rows & np.any(np.isfinite(found) & (found != 0), axis=1)
    if not filled.any():
        return Diagnosis("unwritten-rows", f"leaves {where} empty")
    source = np.concatenate([weight.decode() for weight in mismatch.given])
    step = mismatch.bench.format.uncut[1]
    windows = sliding_window_view(source, in_, axis=1)[:, ::step]

    def origin(values: Array) -> str | None:
        at = source_of(values, windows, 0.0, telling=0)
        if at is None:
            return None
        row, start = divmod(at, windows.shape[1])
        return _row_name(mismatch, row) + (f" from column {start * step}" if source.shape[1] > in_ else "")

    origins = [origin(found[row]) for row in np.flatnonzero(filled)[:MOST_MATCHED]]
    row = int(filled.argmax())
    if all(origins) and (due := origin(expected[row])):
        return Diagnosis(
            "wrong-part", f"has other values of the weight in {where}: row {row} is {origins[0]}, not {due}"
        )
    tensors = [name for name in mismatch.wrong_arrays if name != DATA]
    if tensors and len(tensors) < len(mismatch.answer.arrays) - len(mismatch.fixed):
        return Diagnosis("mismatched-tensors", f"is right but for {_names(tensors)}, in {where}")
    return Diagnosis("unknown", f"is wrong in {where} and in column{listing(np.any(wrong, axis=0))} of {in_}")

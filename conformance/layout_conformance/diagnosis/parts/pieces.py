"""Find where the pieces of a wrong shard or fusion came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import DATA, Array, Arrays, joined
from contract_fixtures.weight import AXES

from ...running.trial.approximation import Approximates
from ...running.trial.case import Diagnosis
from ...running.trial.operations import Answered
from ...subjects.base import Violation
from ..observe.location import listing

# The fault that a guess would be, the words for it, and the weight's arrays if the subject had done that.
Guess = tuple[str, str, Arrays]


@dataclass(frozen=True, eq=False)
class Mismatch:
    answered: Answered
    result: Approximates

    @property
    def answer(self) -> PackedWeight:
        return self.result.answer

    @cached_property
    def given(self) -> list[PackedWeight]:
        return [weight.to_layout(self.answer.layout) for weight in self.answered.work.weights]

    @property
    def fixed(self) -> Arrays:
        """The tensors that the answer's shape decides."""
        return self.answered.bench.target.packed(self.answer.shape).known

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
        return np.array_equal(guess.decode(), self.result.decoded, equal_nan=True)

    @cached_property
    def wrong_arrays(self) -> list[str]:
        """Those that differ from the reference's in more than padding."""
        right = self.answered.step.weight
        arrays = right.to_layout(self.answer.layout).arrays if right else {}
        return [name for name, array in arrays.items() if not self.is_answer({name: array})]


def misshapen(answered: Answered, violation: Violation) -> Diagnosis:
    """For an answer that is no weight of the right shape."""
    bench, expected, results = answered.bench, answered.step.expected, answered.results
    assert expected is not None
    packed, size = bench.target.packed(expected.shape), joined(results).size if results else 0
    wanted = {tensor.name: tensor.bytes for tensor in packed.tensors} or {DATA: packed.size or 0}
    first = {name: array.nbytes for name, array in bench.give(answered.work.weights[0]).arrays.items()}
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
                return Diagnosis(
                    "wrong-part", f"returns a weight with out = {out}, not {len(expected)}{for_rank(answered)}"
                )
    return Diagnosis(violation.fault, str(violation))


def for_rank(answered: Answered) -> str:
    settings = answered.step.settings
    return f", for rank {settings['rank']} of {settings['world']} along `{AXES[settings['axis']]}`" if settings else ""


def _names(names: tuple[str, ...] | list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def first_that_fits(mismatch: Mismatch, guesses: Iterator[Guess]) -> Diagnosis | None:
    """A guess may be true of the whole answer, or of just the tensors that are wrong."""
    wrong, in_part = mismatch.wrong_arrays, None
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


def traced(mismatch: Mismatch, name_of: Callable[[int], str]) -> Diagnosis:
    """Look for the answer's wrong rows among those of the weights given, at any block's start."""
    found, expected, wrong = mismatch.result.decoded, mismatch.result.values, mismatch.result.wrong
    rows, (out, in_) = np.any(wrong, axis=1), found.shape
    where = f"row{listing(rows)} of {out}"
    if not rows.any():
        return Diagnosis("unknown", f"is further off than rounding explains: {mismatch.result.summary()}")
    filled = rows & np.any(np.isfinite(found) & (found != 0), axis=1)
    if not filled.any():
        return Diagnosis("unwritten-rows", f"leaves {where} empty")
    source = np.concatenate([weight.decode() for weight in mismatch.given])
    step = mismatch.answered.bench.format.uncut[1]

    def origin(values: Array) -> tuple[int, int] | None:
        starts = np.arange(0, source.shape[1] - in_ + 1, step)
        places = np.argwhere(source[:, starts] == values[0])
        return next(((r, starts[c]) for r, c in places if np.array_equal(source[r, starts[c] :][:in_], values)), None)

    origins = [origin(found[row]) for row in np.flatnonzero(filled)[:64]]
    row = int(filled.argmax())
    if all(origins) and origins[0] and (own := origin(expected[row])):
        taken, due = (name_of(r) + (f" from column {c}" if source.shape[1] > in_ else "") for r, c in (origins[0], own))
        return Diagnosis("wrong-part", f"has other values of the weight in {where}: row {row} is {taken}, not {due}")
    tensors = [name for name in mismatch.wrong_arrays if name != DATA]
    if tensors and len(tensors) < len(mismatch.answer.arrays) - len(mismatch.fixed):
        return Diagnosis("mismatched-tensors", f"is right but for {_names(tensors)}, in {where}")
    return Diagnosis("unknown", f"is wrong in {where} and in column{listing(np.any(wrong, axis=0))} of {in_}")

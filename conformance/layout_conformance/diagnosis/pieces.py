"""Find where the pieces of a wrong shard or fusion came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations

import numpy as np

from contract_fixtures import ContractError, PackedWeight, concatenate
from contract_fixtures.arrays import DATA, Array, Arrays, joined
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.weight import AXES

from ..subjects.base import Violation
from ..trial.approximation import Approximates
from ..trial.case import Diagnosis
from ..trial.operations import Answered
from .location import listing

# The fault that a guess would be, the words for it, and the weight's arrays if the subject had done that.
Guess = tuple[str, str, Arrays]

_RESCALE = "Rescale or requantize each part to the largest scale of all, or refuse parts that differ."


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
                    "wrong-part", f"returns a weight with out = {out}, not {len(expected)}{_rank(answered)}"
                )
    return Diagnosis(violation.fault, str(violation))


def _rank(answered: Answered) -> str:
    settings = answered.step.settings
    return f", for rank {settings['rank']} of {settings['world']} along `{AXES[settings['axis']]}`" if settings else ""


def _names(names: tuple[str, ...] | list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _first_that_fits(mismatch: Mismatch, guesses: Iterator[Guess]) -> Diagnosis | None:
    """A guess may be true of the whole answer, or of just the tensors that are wrong."""
    wrong, in_part = mismatch.wrong_arrays, None
    for fault, words, arrays in guesses:
        if mismatch.is_answer(arrays):
            return Diagnosis(fault, words)
        if wrong and not in_part and mismatch.is_answer({name: arrays[name] for name in wrong}):
            in_part = Diagnosis("mismatched-tensors", f"is right but for {_names(wrong)}, where it {words}")
    return in_part


def _in_other_layouts(mismatch: Mismatch, operate: Callable[[list[PackedWeight]], PackedWeight]) -> Iterator[Guess]:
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


def _flat(arrays: Arrays) -> Mapping[str, Array]:
    return {name: joined({name: array}) for name, array in arrays.items()}


def examine_shard(mismatch: Mismatch) -> Diagnosis:
    whole, settings = mismatch.given[0], mismatch.answered.step.settings
    if mismatch.answered.step.weight is None:
        message = f"changes values in a part that {whole.format} cannot hold exactly, and does not refuse it"
        return Diagnosis("no-refusal", message + _rank(mismatch.answered))
    axis, rank, world = AXES[settings["axis"]], settings["rank"], settings["world"]

    def guesses() -> Iterator[Guess]:
        for other in range(world):
            if other != rank:
                words = f"gives rank {rank} of {world} the part of rank {other}, along `{axis}`"
                yield "wrong-part", words, whole.shard(axis, other, world).arrays
        # Along `out`, a flat cut is the right one for rows that lie one after another.
        other_layouts = list(_in_other_layouts(mismatch, lambda read: read[0].shard(axis, rank, world)))
        yield from other_layouts if axis == "out" else ()
        flat, sizes = _flat(whole.arrays), {name: array.nbytes for name, array in mismatch.answer.arrays.items()}
        cut = {
            name: flat[name][rank * size :][:size] if flat[name].size > size else flat[name]
            for name, size in sizes.items()
        }
        words = "cuts the flat buffer, though the part is not one run of it"
        if mismatch.answer.layout == whole.contract.format(whole.format).canonical_layout or not whole.tensors:
            yield "flat-buffer", words, {**cut, **_fixed(mismatch)}
        yield from other_layouts

    found = _first_that_fits(mismatch, guesses()) or _traced(mismatch, lambda row: f"row {row}")
    return Diagnosis(found.fault, found.message + ("" if "rank" in found.message else _rank(mismatch.answered)))


def _fixed(mismatch: Mismatch) -> Arrays:
    """The tensors that the answer's shape decides."""
    return mismatch.answered.bench.target.packed(mismatch.answer.shape).known


def examine_fusion(mismatch: Mismatch) -> Diagnosis:
    parts = mismatch.given
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])

    def guesses() -> Iterator[Guess]:
        for order in list(permutations(range(len(parts))))[1:]:
            with suppress(ContractError):
                words = f"joins the parts in the order {', '.join(map(str, order))}, counted from 0"
                yield "part-order", words, concatenate(parts[index] for index in order).arrays
        yield from _in_other_layouts(mismatch, concatenate)
        if right := mismatch.answered.step.weight:
            flat = {name: np.concatenate([_flat(part.arrays)[name] for part in parts]) for name in parts[0].arrays}
            arrays = right.to_layout(mismatch.answer.layout).arrays
            words = "puts the parts' buffers end to end, though a part's rows are not one run of the result"
            yield (
                "flat-buffer",
                words,
                {name: flat[name] if flat[name].size == own.nbytes else own for name, own in arrays.items()},
            )

    def name_of(row: int) -> str:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return f"row {row - starts[part]} of part {part}"

    return _first_that_fits(mismatch, guesses()) or _inexact_fusion(mismatch, starts) or _traced(mismatch, name_of)


def _one_for_all(mismatch: Mismatch, starts: Array) -> Diagnosis | None:
    """The parts differ in a tensor that the result has once, and some part is decoded with what is not its own."""
    format, parts, answer = mismatch.answered.bench.format, mismatch.given, mismatch.answer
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
        if np.array_equal(with_others.decode(), mismatch.result.decoded[rows]):
            name = next(iter(others))
            owners = [at for at, each in enumerate(parts) if np.array_equal(each.arrays[name], others[name])]
            whose = f"that of part {owners[0]}" if owners else "another"
            message = f"leaves part {index} as it was, but with {whose} in place of its own `{name}`"
            return Diagnosis(
                "group-index" if name == format.group_index else "global-scale", message, {"fix": _RESCALE}
            )
    return None


def _inexact_fusion(mismatch: Mismatch, starts: Array) -> Diagnosis | None:
    """No exact answer exists, and what the subject made in its place is too far off."""
    result, format = mismatch.result, mismatch.answered.bench.format
    if mismatch.answered.step.weight is not None:
        return None
    if any(start % format.separable_rows(result.values.shape[1]) for start in starts[:-1]):
        return Diagnosis("ragged-edge", "gives rows the scales of others, where a part ends inside a group or a tile")
    if unchanged := _one_for_all(mismatch, starts):
        return unchanged
    for index, rows in enumerate(map(slice, starts, starts[1:])):
        found, values = result.decoded[rows].astype(np.float64), result.values[rows].astype(np.float64)
        factor = (found * values).sum() / (values * values).sum()
        if result.wrong[rows].any() and np.linalg.norm(found - factor * values) < np.linalg.norm(found - values) / 2:
            return Diagnosis("global-scale", f"gives part {index} {factor:.3g} times its values", {"fix": _RESCALE})
        if (np.abs(found) < np.abs(values))[result.wrong[rows]].all() and result.wrong[rows].any():
            message = f"loses the largest values of part {index}, as when a rescaled number is past its type's range"
            return Diagnosis("clipping", message, {"fix": _RESCALE})
    return None


def _traced(mismatch: Mismatch, name_of: Callable[[int], str]) -> Diagnosis:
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
    if tensors and len(tensors) < len(mismatch.answer.arrays) - len(_fixed(mismatch)):
        return Diagnosis("mismatched-tensors", f"is right but for {_names(tensors)}, in {where}")
    return Diagnosis("unknown", f"is wrong in {where} and in column{listing(np.any(wrong, axis=0))} of {in_}")

"""Measure which stored bit of a block moves which element, and by how much, and hold that against the format.

One block is read as it is, and then with each of its bits flipped in turn. Only the format's protocol is used.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Bit, Part
from contract_fixtures.stream import Stream
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.location import listing, of_part
from ..observe.margins import CLEAR_OF_NOISE
from ..observe.observation import once_for_each
from .samples import Sample

_BASES = 4  # blocks in which each bit is flipped, to learn all the elements that the format lets it move
_CANDIDATES = 16  # for the block that is traced
_MOVES_SHOWN = 64
_LARGEST_GAIN = 2.0**6  # a flipped exponent may take a weight out of the subject's range

# The fault, by the parts that the bits with a wrong reach belong to.
_FAULT_OF_PARTS = {
    frozenset({Part.HIGH}): "high-bits",
    frozenset({Part.SUB_SCALE}): "sub-scales",
    frozenset({Part.MIN}): "wrong-offset",
    frozenset({Part.MIN, Part.SUB_SCALE}): "wrong-offset",
}
_FACTOR_FIT = 1 / 64  # of the largest value, that a factor for the whole block may leave
_GROSS = 1 / 4  # how far a step or a factor is off, as a share of itself, if no rounding can be the cause
_WIDESPREAD = 0.05  # of the values: a wrong high plane spoils far more


@dataclass(frozen=True, eq=False)
class Trace:
    """Each array has a row for each traced bit. Those with two axes have a column for each element."""

    bits: list[Bit]
    may_move: Array
    moves: Array
    step: Array  # by the format
    measured: Array
    wrong_step: Array
    ignored: Array
    stray: Array  # it moves an element that it may not
    is_blind: bool  # the block reads as zeros, as under a scale of zero, so what its bits do cannot be seen
    factor: float | None  # by which the whole block is wrong, whatever its codes are

    def of_part(self, *parts: Part) -> Array:
        return np.array([bit.part in parts for bit in self.bits], bool)


@once_for_each
def trace(sample: Sample) -> Trace:
    format = sample.format
    chosen = _block_to_trace(sample)
    places = _traced_places(sample)
    base = sample.bits[chosen]
    read = sample.site.read_bits(np.vstack([base, _flipped(base, places)]), sample.grade)
    step = read.expected[1:] - read.expected[0]
    measured = read.found[1:] - read.found[0]
    sizes = np.abs(read.expected).max(axis=1)
    usable = ~format.disputed(read.weight.arrays, read.weight.shape)[1:, 0] & np.isfinite(measured).all(axis=1)
    usable &= sizes[1:] <= _LARGEST_GAIN * sizes[0]
    noise = read.bounds(read.weight) + read.rounding * np.abs(read.found)
    noise = noise[1:] + noise[0]
    is_code = of_part(format, Part.CODE, Part.HIGH)[places]
    if sample.grade == "narrow":  # and stays so with any code, so a low precision hides no step
        noise[is_code] = 2 * sample.allowed[chosen]
    moves = np.abs(measured) > noise
    may_move = _reach(sample, places) | (step != 0)
    ignored = np.any(np.abs(step) > CLEAR_OF_NOISE * noise, axis=1) & ~np.any(measured != 0, axis=1) & usable
    return Trace(
        [format.block_bits[place] for place in places[usable]],
        may_move[usable],
        moves[usable],
        step[usable],
        measured[usable],
        np.any(tolerance.outside(measured, step, 2 * noise), axis=1)[usable],
        _ignored_in_every_block(sample, places, ignored)[usable],
        np.any(moves & ~may_move, axis=1)[usable],
        not read.found[0].any(),
        _common_factor(read.found[1:][is_code & usable], read.expected[1:][is_code & usable]),
    )


def _common_factor(found: Array, expected: Array) -> float | None:
    if not found.any() or not expected.any():
        return None
    factor = float((found * expected).sum() / (expected * expected).sum())
    fits = np.abs(found - factor * expected).max() <= _FACTOR_FIT * np.abs(found).max()
    return factor if fits and abs(factor - 1) > _GROSS else None


def _block_to_trace(sample: Sample) -> int:
    """A large and wrong block shows most, but under a zero or infinite scale no other bit shows anything."""
    finite = np.isfinite(sample.found).all(axis=1)
    telling = np.count_nonzero(sample.found, axis=1) * finite * (1 + sample.wrong_blocks)
    best = np.argsort(-telling, kind="stable")[:_CANDIDATES]
    for block in best[telling[best] > telling.max() / 2]:
        if sample.format.is_float or _can_flip_wrong_codes(sample, block):
            return int(block)
    return int(best[0])


def _can_flip_wrong_codes(sample: Sample, block: int) -> bool:
    """A flip that makes a disputed code shows nothing, and the wrong element would be blamed on its scale."""
    format = sample.format
    places = np.flatnonzero(of_part(format, Part.CODE, Part.HIGH))
    flips = sample.bench.weight_of_bits(_flipped(sample.bits[block], places), (len(places), format.elements))
    disputed = format.disputed(flips.arrays, flips.shape)[:, 0]
    return not disputed.any() or not (flips.decode()[disputed] != sample.expected[block])[:, sample.wrong[block]].any()


def _traced_places(sample: Sample) -> Array:
    """Every bit or, if the subject is costly to ask, the scales' bits and whole bytes of the others."""
    is_code = of_part(sample.format, Part.CODE, Part.HIGH)
    rank = Stream("traced bytes").shuffled(len(is_code) // 8 + 1)[np.arange(len(is_code)) // 8]
    return np.sort(np.argsort(np.where(is_code, rank + 1, 0), kind="stable")[: 2 * sample.site.affordable - 1])


def _flipped(block: Array, places: Array) -> Array:
    return np.asarray(block ^ (places[:, None] == np.arange(len(block))))


def _reach(sample: Sample, places: Array) -> Array:
    """A bit of a scale may move every element under that scale, even one whose code is now zero."""
    bench = sample.bench
    format = sample.format
    bases = fixture(format.name, (_BASES, format.elements), contract=bench.contract).canonical
    reach = np.zeros((len(places), format.elements), bool)
    for base in format.bits(bases.arrays, bases.shape)[:, 0]:
        weight = bench.weight_of_bits(np.vstack([base, _flipped(base, places)]), (len(places) + 1, format.elements))
        terms = format.terms(weight.arrays, weight.shape)
        for term in (terms.multipliers, terms.offsets):
            reach |= term[1:] != term[0]
        differs = terms.values[1:] != terms.values[0]
        # An index may change any element of its entry. A sign changes one, and always the same.
        is_index = np.any(np.abs(terms.values[1:]) != np.abs(terms.values[0]), axis=1, keepdims=True)
        entries = np.any(differs.reshape(len(places), -1, terms.entry), axis=2).repeat(terms.entry, axis=1)
        reach |= np.where(is_index, entries, differs)
    return reach


def _ignored_in_every_block(sample: Sample, places: Array, suspects: Array) -> Array:
    """A bit can be idle in one block by chance. So flip the suspects in all blocks: together, or else part by part."""
    by_part = [chosen for part in Part if (chosen := suspects & of_part(sample.format, part)[places]).any()]
    if len(by_part) > 2 and _move_nothing(sample, places[suspects]):
        return suspects
    ignored = np.zeros_like(suspects)
    for chosen in by_part:
        if _move_nothing(sample, places[chosen]):
            ignored |= chosen
    return ignored


def _move_nothing(sample: Sample, places: Array) -> bool:
    bits = sample.bits.copy()
    bits[:, places] ^= Stream("flips").below(2, len(bits) * len(places)).astype(bool).reshape(len(bits), -1)
    again = sample.with_bits(bits)
    allowed = ~sample.format.disputed(again.weight.arrays, again.weight.shape)[:, 0]
    return np.array_equal(again.found[allowed], sample.found[allowed], equal_nan=True)


def wrong_reach(sample: Sample) -> Diagnosis | None:
    """Some bits move nothing, or move elements that are not theirs."""
    traced = trace(sample)
    blamed = traced.ignored if traced.ignored.any() else traced.stray
    bits = [bit for bit, chosen in zip(traced.bits, blamed, strict=True) if chosen]
    if not bits or traced.is_blind:
        return None
    parts = frozenset(bit.part for bit in bits)
    if all(bit.is_sign for bit in bits) and not traced.stray.any() and parts != {Part.SUB_SCALE}:
        fault = "scale-sign"
    elif parts in _FAULT_OF_PARTS:
        fault = _FAULT_OF_PARTS[parts]
    elif traced.ignored.any():
        fault = "ignored-bits"
    else:
        fault = "code-order" if _moves_whole_codes(traced) else "miswired-bits"
    sentences = [_ignored_text(sample, traced), _stray_text(sample, traced)]
    return Diagnosis(fault, ", and ".join(filter(None, sentences)) + _extent_text(sample), drawing(sample))


def _extent_text(sample: Sample) -> str:
    traced = len(_traced_places(sample))
    total = len(sample.format.block_bits)
    return f"; only {traced} of the block's {total} bits were traced" if traced < total else ""


def _moves_whole_codes(traced: Trace) -> bool:
    """The low bits of one element's code all go to one other element, and any high bits that stray go with them."""
    codes = (traced.of_part(Part.CODE) | traced.stray) & np.any(traced.moves, axis=1)
    if (traced.stray & ~traced.of_part(Part.CODE, Part.HIGH)).any():
        return False
    if (traced.moves[codes].sum(axis=1) != 1).any() or (traced.may_move[codes].sum(axis=1) != 1).any():
        return False
    pairs = np.unique([traced.may_move[codes].argmax(axis=1), traced.moves[codes].argmax(axis=1)], axis=1)
    return len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]


def _ignored_text(sample: Sample, traced: Trace) -> str:
    if not traced.ignored.any():
        return ""
    elements = np.any(traced.may_move[traced.ignored], axis=0)
    where = "" if elements.all() else f", which should move element{listing(elements)}"
    return f"ignores {_bits_text(traced, traced.ignored)} in {sample.format.name}'s block{where}"


def _bits_text(traced: Trace, chosen: Array) -> str:
    """As a rule for each field: "bit 3 of bytes 0–15 of `qs`"."""
    bits = [bit for bit, each in zip(traced.bits, chosen, strict=True) if each]
    texts = []
    for field in dict.fromkeys(bit.field for bit in bits):
        own, known = ([(bit.byte, bit.bit) for bit in each if bit.field == field] for each in (bits, traced.bits))
        bytes_, places = (np.bincount(each) > 0 for each in zip(*own, strict=True))
        product = [
            (byte, bit) for byte, bit in known if byte in np.flatnonzero(bytes_) and bit in np.flatnonzero(places)
        ]
        if own == known and places.sum() == 8:
            texts.append(f"all of `{field}`")
        elif own == product:
            some = "" if places.sum() == 8 else f"bit{listing(places)} of "
            texts.append(f"{some}byte{listing(bytes_)} of `{field}`")
        else:
            texts.append(f"{len(own)} bits in byte{listing(bytes_)} of `{field}`")
    return " and ".join(texts)


def _name(bit: Bit) -> str:
    return f"bit {bit.bit} of {bit.field}[{bit.byte}]"


def _stray_text(sample: Sample, traced: Trace) -> str:
    if not traced.stray.any():
        return ""
    at = int(traced.stray.argmax())
    should = f"element{listing(traced.may_move[at])}" if traced.may_move[at].any() else "nothing"
    return (
        f"sends {_bits_text(traced, traced.stray)} to other elements of {sample.format.name}'s block: "
        f"{_name(traced.bits[at])} should move {should}, and moves element{listing(traced.moves[at])}"
    )


def _step_text(sample: Sample, traced: Trace, chosen: Array) -> str:
    at = int(chosen.argmax())
    element = int(np.abs(traced.measured[at] - traced.step[at]).argmax())
    return (
        f"gives {_bits_text(traced, chosen)} in {sample.format.name}'s block the wrong effect: "
        f"{_name(traced.bits[at])} should move element {element} by {traced.step[at, element]:.4g}, and moves it by "
        f"{traced.measured[at, element]:.4g}{_extent_text(sample)}"
    )


def wrong_high_steps(sample: Sample) -> Diagnosis | None:
    """The low bits have the right effect and the high bits have not, or all is right while the high bits are clear."""
    is_high = of_part(sample.format, Part.HIGH)
    if not is_high.any() or sample.wrong.mean() < _WIDESPREAD:
        return None
    traced = trace(sample)
    high = traced.wrong_step & traced.of_part(Part.HIGH)
    are_low_right = not (traced.wrong_step & traced.of_part(Part.CODE)).any()
    if high.any() and (are_low_right or sample.with_bits(sample.bits & ~is_high).trial.holds):
        return Diagnosis("high-bits", _step_text(sample, traced, high), drawing(sample, high))
    return None


def wrong_steps(sample: Sample) -> Diagnosis | None:
    """Each bit moves the elements that it should, but some by an amount that is no rounding of the right one."""
    traced = trace(sample)
    wrong = traced.wrong_step & (
        np.abs(traced.measured - traced.step).max(axis=1) > _GROSS * np.abs(traced.step).max(axis=1)
    )
    if (codes := wrong & traced.of_part(Part.CODE, Part.HIGH)).any():
        wrong = codes  # a wrong code also makes every step of its scale wrong
    if not wrong.any() or traced.is_blind:
        return None
    if traced.factor:
        message = f"reads the codes of one {sample.format.name} block right, with {traced.factor:.4g} times its scale"
        return Diagnosis("wrong-scale", message)
    return Diagnosis("miswired-bits", _step_text(sample, traced, wrong), drawing(sample, wrong))


def drawing(sample: Sample, wrong_steps: Array | None = None) -> dict[str, Any]:
    """A diagnosis's `block_bits`: a letter for each bit of each byte, and where the first misread bits went."""
    traced = trace(sample)
    stepped = np.zeros_like(traced.stray) if wrong_steps is None else wrong_steps
    marks = np.select([traced.ignored, traced.stray, stepped], ["i", "m", "s"], ".")
    mark_of = dict(zip(traced.bits, marks, strict=True))
    fields: dict[str, dict[int, str]] = {}
    for bit in sample.format.block_bits:
        letters = fields.setdefault(bit.field, {})
        letters[bit.byte] = mark_of.get(bit, "?") + letters.get(bit.byte, "")
    moves = [
        {
            "bit": _name(traced.bits[at]),
            "expected": listing(traced.may_move[at]).partition(" ")[2],
            "found": listing(traced.moves[at]).partition(" ")[2],
        }
        for at in np.flatnonzero(marks != ".")[:_MOVES_SHOWN]
    ]
    shown = [{"name": name, "bytes": list(letters.values())} for name, letters in fields.items()]
    return {"block_bits": {"fields": shown, "moves": moves}} if moves else {}

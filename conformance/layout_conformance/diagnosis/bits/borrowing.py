"""A block that takes one of its parts from another block."""

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Part

from ...running.trial.case import Diagnosis
from ..observe.location import of_part
from ..observe.matching import source_of
from ..observe.observation import BlockObservation
from .samples import samples

# What a block may take from another one, and the fault that this is.
_BORROWED = (
    ("scale", "wrong-scale", (Part.SCALE,)),
    ("min", "wrong-offset", (Part.MIN,)),
    ("scale and min", "wrong-scale", (Part.SCALE, Part.MIN)),
    ("sub-scales", "sub-scales", (Part.SUB_SCALE,)),
    ("scale and sub-scales", "wrong-scale", (Part.SCALE, Part.MIN, Part.SUB_SCALE)),
    ("high bits", "high-bits", (Part.HIGH,)),
    ("codes", "misplaced-blocks", (Part.CODE, Part.HIGH)),
)
_MOST_LENDERS = 1 << 12  # blocks that are tried, each with a decoding


def borrowed_part(read: BlockObservation) -> Diagnosis | None:
    """A block's result depends on other blocks, and is right once they all have one part in common."""
    if read.format.is_float or samples(read):
        return None
    for what, fault, parts in _BORROWED:
        chosen = of_part(read.format, *parts)
        if chosen.any() and all(
            read.with_bits(np.where(chosen, donor, read.bits)).trial.holds for donor in read.bits[[0, -1]]
        ):
            message = f"gives some {read.format.name} blocks the {what} of another block{_lender(read, chosen)}"
            return Diagnosis(fault, message)
    return None


def _lender(read: BlockObservation, chosen: Array) -> str:
    if not read.is_complete or len(read.bits) > _MOST_LENDERS:
        return ""
    at = int(np.any(read.by_block(read.wrong), axis=1).argmax())
    width = len(read.bits) // read.weight.shape[0]
    mixed = np.where(chosen, read.bits, read.bits[at])
    guesses = read.bench.weight_of_bits(mixed, (len(mixed), read.format.elements))
    source = source_of(read.by_block(read.found)[at], guesses.decode(), read.bounds(guesses), at)
    if source is None:
        return ""
    return f": row {at // width}, block {at % width} gets that of row {source // width}, block {source % width}"

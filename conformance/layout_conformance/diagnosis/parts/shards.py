"""Name what is wrong with a shard."""

from collections.abc import Iterator

from contract_fixtures.arrays import AXES
from contract_fixtures.suite.calls import Call

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure
from .pieces import Guess, Mismatch, first_that_fits, flat_arrays, in_other_layouts, parts


def shards(failure: Failure) -> list[Mismatch]:
    return parts(failure) if "rank" in failure.call.settings else []


def for_rank(call: Call) -> str:
    """The words for which part a call asks for, if it asks for one."""
    settings = call.settings
    if "rank" not in settings:
        return ""
    return f", for rank {settings['rank']} of {settings['world']} along `{AXES[settings['axis']]}`"


def inexact_part(mismatch: Mismatch) -> Diagnosis | None:
    if mismatch.call.exact is not None:
        return None
    message = f"changes values in a part that {mismatch.answer.format} cannot hold exactly, and does not refuse it"
    return Diagnosis("no-refusal", message)


def known_cut(mismatch: Mismatch) -> Diagnosis | None:
    whole = mismatch.given[0]
    settings = mismatch.call.settings
    axis = AXES[settings["axis"]]
    rank = settings["rank"]
    world = settings["world"]

    def guesses() -> Iterator[Guess]:
        for other in range(world):
            if other != rank:
                yield "wrong-part", f"takes the part of rank {other}", whole.shard(axis, other, world).arrays
        # Along `out`, a flat cut is the right one for rows that lie one after another.
        other_layouts = list(in_other_layouts(mismatch, lambda read: read[0].shard(axis, rank, world)))
        yield from other_layouts if axis == "out" else ()
        flat = flat_arrays(whole.arrays)
        sizes = {name: array.nbytes for name, array in mismatch.answer.arrays.items()}
        cut = {
            name: flat[name][rank * size :][:size] if flat[name].size > size else flat[name]
            for name, size in sizes.items()
        }
        words = "cuts the flat buffer, though the part is not one run of it"
        if mismatch.answer.layout == whole.contract.format(whole.format).canonical_layout or not whole.tensors:
            yield "flat-buffer", words, {**cut, **mismatch.fixed}
        yield from other_layouts

    return first_that_fits(mismatch, guesses())

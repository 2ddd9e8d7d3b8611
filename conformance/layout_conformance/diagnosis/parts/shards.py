"""Name what is wrong with a shard."""

from collections.abc import Iterator

from contract_fixtures.weight import AXES

from ...running.trial.case import Diagnosis
from .pieces import Guess, Mismatch, first_that_fits, flat_arrays, for_rank, in_other_layouts, traced


def examine_shard(mismatch: Mismatch) -> Diagnosis:
    whole, settings = mismatch.given[0], mismatch.answered.step.settings
    if mismatch.answered.step.weight is None:
        message = f"changes values in a part that {whole.format} cannot hold exactly, and does not refuse it"
        return Diagnosis("no-refusal", message + for_rank(mismatch.answered))
    axis, rank, world = AXES[settings["axis"]], settings["rank"], settings["world"]

    def guesses() -> Iterator[Guess]:
        for other in range(world):
            if other != rank:
                yield "wrong-part", f"takes the part of rank {other}", whole.shard(axis, other, world).arrays
        # Along `out`, a flat cut is the right one for rows that lie one after another.
        other_layouts = list(in_other_layouts(mismatch, lambda read: read[0].shard(axis, rank, world)))
        yield from other_layouts if axis == "out" else ()
        flat, sizes = flat_arrays(whole.arrays), {name: array.nbytes for name, array in mismatch.answer.arrays.items()}
        cut = {
            name: flat[name][rank * size :][:size] if flat[name].size > size else flat[name]
            for name, size in sizes.items()
        }
        words = "cuts the flat buffer, though the part is not one run of it"
        if mismatch.answer.layout == whole.contract.format(whole.format).canonical_layout or not whole.tensors:
            yield "flat-buffer", words, {**cut, **mismatch.fixed}
        yield from other_layouts

    found = first_that_fits(mismatch, guesses()) or traced(mismatch, lambda row: f"row {row}")
    return Diagnosis(found.fault, found.message + for_rank(mismatch.answered))

"""Say what a converted part holds, when that is not what it is meant to. This reads only a few rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from contract_fixtures.spec.contract import Contract

from ..metadata.files import CONFIG
from .findings import Finding, Relation, fault, unjudged
from .guessing import RowSample, permutations
from .likeness import Index, by_dims, fingerprints
from .measuring import measure
from .modules import other_readings
from .noise import noise_of
from .pairs import Pair
from .parts import TensorPart
from .places import wrong_values
from .reading import Reading, Standard, Test
from .steps import TRANSPOSED, Step, Steps, applied, in_words, relation_of
from .views import Dims

_ROTARY = ("attn_q", "attn_k")


class Lookalikes:
    """The source's parts by shape. Their fingerprints are read on first use."""

    def __init__(self, parts: Sequence[TensorPart]) -> None:
        self._parts = parts
        self._by_dims = by_dims(parts)
        self._indexes: dict[Dims, Index] = {}

    def nearest(self, part: TensorPart) -> TensorPart | None:
        numbers = self._by_dims.get(part.dims)
        if not numbers:
            return None
        if part.dims not in self._indexes:
            self._indexes[part.dims] = Index(fingerprints(self._parts, numbers))
        found, _ = self._indexes[part.dims].nearest(fingerprints([part], [0]), 1.0, most_misses=1)
        return self._parts[numbers[int(found[0])]]


@dataclass(frozen=True, eq=False)
class WrongPair:
    pair: Pair
    reading: Reading | None  # None if the shapes differ
    standard: Standard
    lookalikes: Lookalikes
    contract: Contract

    @cached_property
    def probe(self) -> RowSample:
        return RowSample.of(self.pair.converted, self.reading.first_rows[:2] if self.reading else ())

    @cached_property
    def error(self) -> float:
        return self.probe.error(self.probe.read(self.pair.wanted))

    def resembles(self, source: TensorPart | None, steps: Steps = ()) -> bool:
        """Whether the converted part is mostly this, and clearly more so than what it is meant to be."""
        wanted = self.probe.read(source, steps)
        return self.probe.resembles(wanted) and self.probe.error(wanted) < 0.7 * self.error

    def holds(self, pair: Pair) -> bool:
        """Whether a few rows of another reading are right."""
        standard = replace(self.standard, is_sample=True)
        return pair.wanted is not None and not measure(pair.wanted, pair.converted, standard).failed


def explain(mismatch: WrongPair) -> Finding:
    with np.errstate(all="ignore"):
        for check in (_other_dialect, _lost, _other_steps, _other_tensor, _other_shape, _other_precision):
            if finding := check(mismatch):
                return finding
        assert mismatch.reading is not None and mismatch.pair.wanted is not None
        return wrong_values(mismatch.reading, mismatch.pair.wanted, mismatch.probe)


def _readings_like(part: TensorPart, contract: Contract) -> Iterator[TensorPart]:
    """Returns the same piece of its tensors in each other format that they fit."""
    for other in other_readings(part, contract):
        if other.values.stored.shape == part.values.stored.shape:
            yield replace(other, view=replace(part.values, stored=other.values.stored), expert=part.expert)
        elif not part.piece:
            yield other.entries()[part.expert or 0]


def _other_dialect(mismatch: WrongPair) -> Finding | None:
    pair = mismatch.pair
    for side, whose in (("converted", "its"), ("source", "the source's")):
        part: TensorPart = getattr(pair, side)
        for other in _readings_like(part, mismatch.contract):
            changed = replace(pair, converted=other) if side == "converted" else replace(pair, source=other)
            if not mismatch.holds(changed) or mismatch.holds(pair):
                continue
            if part.problem:
                return right_as(part.problem, other)
            return fault(Relation.DIALECT, f"{whose} bytes are {other.type}, but {CONFIG} declares {part.type}")
    return None


def right_as(problem: Finding, part: TensorPart) -> Finding:
    """Returns the finding for a part whose values hold, though not in the format that was declared."""
    return replace(problem, detail="; ".join(filter(None, [problem.detail, f"its bytes are right as {part.type}"])))


def _lost(mismatch: WrongPair) -> Finding | None:
    reading = mismatch.reading
    if reading is None:
        return None
    rows = tuple(reading.first_rows)
    if Test.FINITE in reading.failed:
        first, count = reading.not_finite
        is_converted = not np.isfinite(mismatch.pair.converted.take(np.array([first]))).all()
        message = (
            "has values that are NaN or infinite" if is_converted else "is finite where the source is NaN or infinite"
        )
        finding = fault(Relation.NOT_FINITE, f"it {message}", f"{count:,} of them, the first in row {first}")
        return replace(finding, rows=rows)
    if reading.failed == {Test.UNDERFLOW}:
        detail = f"row {rows[0]} is all zeros" if rows else f"the error is {reading.error:.0%}"
        message = f"it has lost values that are too small for {mismatch.pair.converted.type}"
        return replace(fault(Relation.UNDERFLOW, message, detail), rows=rows)
    if not mismatch.probe.found.any() and reading.error > 0.99:
        return fault(Relation.ZEROS, "its values are all zero")
    return None


def _alternatives(pair: Pair) -> Iterator[Steps]:
    meant = pair.steps
    yield ()
    yield from (meant[:at] + meant[at + 1 :] for at in range(len(meant)))
    yield from ((Step(TRANSPOSED),), meant + meant, (*meant, Step(TRANSPOSED)))
    # Elsewhere, so small a "head" is more likely the order of the codes in a word.
    yield from permutations(pair.source.dims[0], least_head=4 if set(pair.name.split(".")) & set(_ROTARY) else 16)


def _other_steps(mismatch: WrongPair) -> Finding | None:
    pair = mismatch.pair
    if pair.is_folded:
        return None
    for steps in dict.fromkeys(_alternatives(pair)):
        if steps != pair.steps and mismatch.resembles(pair.source, steps):
            message = f"it holds the source {in_words(steps)}, and should hold it {in_words(pair.steps)}"
            return fault(relation_of(steps), message)
    dims = pair.converted.dims
    if len(dims) != 2 or dims[0] == dims[1]:
        return None
    for turn, words in (
        ((), "shape is transposed, but its values are not"),
        ((Step(TRANSPOSED),), "values are transposed, but its shape is not"),
    ):
        source = applied(pair.source, turn)
        if source.dims == dims[::-1] and _resembles_flat(mismatch.probe, source):
            return fault(Relation.TRANSPOSED, f"its {words}")
    return None


def _resembles_flat(probe: RowSample, source: TensorPart) -> bool:
    """Whether the converted part's first row is how the source begins, whatever the length of its rows."""
    length = probe.part.shape[1]
    start = source.floats(np.arange(-(-length // source.shape[1]))).reshape(1, -1)[:, :length]
    return replace(probe, rows=probe.rows[:1], found=probe.found[:1]).resembles(start)


def _other_tensor(mismatch: WrongPair) -> Finding | None:
    other = mismatch.lookalikes.nearest(mismatch.pair.converted)
    if other is None or other.label == mismatch.pair.source.label or not mismatch.resembles(other):
        return None
    return replace(
        fault(Relation.OTHER_TENSOR, "it holds another tensor's values", f"those of {other.label}"), other=other.label
    )


def _other_shape(mismatch: WrongPair) -> Finding | None:
    pair = mismatch.pair
    if pair.wanted:
        return None
    meant = applied(pair.source, pair.steps)
    return fault(Relation.SHAPE, "it has another shape", f"{list(pair.converted.dims)}, not {list(meant.dims)}")


def _other_precision(mismatch: WrongPair) -> Finding | None:
    pair = mismatch.pair
    wanted = pair.wanted
    assert wanted is not None
    is_finer = noise_of(wanted).relative > 2 * noise_of(pair.converted).relative
    is_finer |= wanted.is_quantized and not pair.converted.is_quantized
    if not is_finer or pair.converted.dims != wanted.dims or mismatch.holds(pair):
        return None
    if measure(pair.converted, wanted, mismatch.standard).failed:
        return None
    message = "the source could be a rounding of it, but not it of the source; are the arguments the wrong way round?"
    return unjudged(Relation.FINER, message)

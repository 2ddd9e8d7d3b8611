"""Say what a converted tensor holds, when that is not what it is meant to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock

import numpy as np

from contract_fixtures.arrays import Array, Shape, dtype_named
from contract_fixtures.errors import listed
from contract_fixtures.formats.floats import FLOAT_TYPES

from .architectures import ROTARY
from .changes import PERMUTED, SAME, TRANSPOSED, UNPERMUTED, Change, Changes, changed, in_words
from .likeness import distances, fingerprint, nearest_rows
from .limits import Excesses, excesses
from .measuring import Measurement
from .model import CONFIG
from .names import matches
from .noise import RUN, float_noise
from .pairing import Pair
from .parts import FAULT, HOLDS, UNJUDGED, Finding, Part
from .patterns import pattern_of
from .reading import Reader, noise_for
from .stored import DTYPES
from .views import Held, Reshaped, spread_rows

_PROBE_ROWS, _FITTED_ROWS = 16, 128
_FITTED_ELEMENTS = 1 << 19
_MOST_HEADS = 256
_TWICE_ROUNDED = 3  # times the noise


class Lookalikes:
    """The source's parts by shape, each as it is meant to be converted. Their fingerprints are read on first use."""

    def __init__(self, pairs: Sequence[Pair], unpaired: Sequence[Part]) -> None:
        self._parts: dict[Shape, list[Part]] = defaultdict(list)
        self._prints: dict[Shape, Array] = {}
        self._lock = Lock()
        for part, changes in [*((pair.source, pair.expected) for pair in pairs), *((each, ()) for each in unpaired)]:
            for form in {(), changes} if part.values else ():
                if result := changed(part, form):
                    self._parts[result.shape].append(result)

    def nearest(self, part: Part) -> list[Part]:
        others = self._parts.get(part.shape, [])
        if not others:
            return []
        with self._lock:
            if part.shape not in self._prints:
                self._prints[part.shape] = np.array([fingerprint(other.matrix) for other in others])
        return [others[at] for at in distances(fingerprint(part.matrix), self._prints[part.shape]).argsort()[:2]]


@dataclass(frozen=True, eq=False)
class Mismatch:
    pair: Pair
    reader: Reader
    is_calibrated: bool
    lookalikes: Lookalikes

    @cached_property
    def wanted(self) -> Part | None:
        """The source as it is meant to be converted, if that has the converted tensor's shape."""
        wanted = changed(self.pair.source, self.pair.expected)
        return wanted if wanted and wanted.shape == self.pair.converted.shape else None

    @cached_property
    def measured(self) -> Measurement:
        assert self.wanted is not None
        return self.reader.measure(self.wanted, self.pair.converted)

    @cached_property
    def beyond(self) -> Excesses:
        return excesses(self.measured, self.is_calibrated)

    @cached_property
    def flagged_rows(self) -> Array:
        return np.asarray(self.measured.rows[self.beyond.flagged]) if self.wanted else np.zeros(0, int)

    def _probe(self, wanted: Part, converted: Part) -> Measurement:
        """A few rows refute most readings."""
        few = np.union1d(spread_rows(wanted.shape[0], _PROBE_ROWS), self.flagged_rows[:2] % wanted.shape[0])
        return self.reader.measure(wanted, converted, few)

    def holds(self, wanted: Part | None, converted: Part) -> bool:
        """Whether another reading is right."""
        if wanted is None or wanted.shape != converted.shape or excesses(self._probe(wanted, converted), True):
            return False
        return not excesses(self.reader.measure(wanted, converted), self.is_calibrated)

    def resembles(self, other: Part | None) -> bool:
        """Whether the converted tensor is mostly this one. It may have been rounded twice, or have a second fault."""
        converted = self.pair.converted
        if other is None or other.shape != converted.shape:
            return False
        probe = self._probe(other, converted)
        if np.median(probe.sums.excess) > _TWICE_ROUNDED**2 or probe.cosine < 0.4:
            return False
        measured = self.reader.measure(other, converted)
        least = self.measured.error / 2 if self.wanted else 0.7
        return measured.error < least or not excesses(measured, self.is_calibrated)


def explain(mismatch: Mismatch) -> Finding:
    with np.errstate(all="ignore"):
        for check in (_other_dialect, _not_finite, _other_change, _other_tensor, _other_shape, _other_precision):
            if finding := check(mismatch):
                return finding
        return _wrong_values(mismatch)


def _other_dialect(mismatch: Mismatch) -> Finding | None:
    pair, wanted = mismatch.pair, changed(mismatch.pair.source, mismatch.pair.expected)
    readings = [(pair.converted, other, wanted, other) for other in pair.converted.other_readings()]
    readings += [
        (pair.source, each, changed(each, pair.expected), pair.converted) for each in pair.source.other_readings()
    ]
    for part, other, source, converted in readings:
        if mismatch.holds(source, converted):
            if part.problem:
                return right_as(part.problem, other)
            whose = "its" if part is pair.converted else "the source's"
            return Finding(FAULT, "dialect", f"{whose} bytes are {other.type}, but {CONFIG} declares {part.type}")
    return None


def right_as(problem: Finding, part: Part) -> Finding:
    """For a part whose values hold, though not in the format that was declared."""
    return replace(problem, detail="; ".join(filter(None, [problem.detail, f"its bytes are right as {part.type}"])))


def _not_finite(mismatch: Mismatch) -> Finding | None:
    if not mismatch.wanted or not mismatch.beyond.not_finite.any():
        return None
    row = mismatch.measured.rows[mismatch.beyond.not_finite][:1]
    is_converted = not np.isfinite(mismatch.pair.converted.matrix.take(row)).all()
    detail = f"{mismatch.measured.sums.not_finite.sum():,.0f} of them, the first in row {row[0]}"
    if is_converted:
        return Finding(FAULT, "not-finite", "it has values that are NaN or infinite", detail)
    return Finding(FAULT, "not-finite", "it is finite where the source is NaN or infinite", detail)


def _other_changes(pair: Pair) -> Iterator[Changes]:
    yield from ((), (Change(TRANSPOSED),), (*pair.expected, *pair.expected), (*pair.expected, Change(TRANSPOSED)))
    outputs, meant = pair.source.outputs, [int(change.amount) for change in pair.expected if change.kind == PERMUTED]
    # Elsewhere, so small a "head" is more likely the order of the codes in a word.
    least_head = 4 if matches(ROTARY, pair.name) else 16
    counts = [heads for heads in range(1, min(outputs // least_head, _MOST_HEADS) + 1) if outputs % (2 * heads) == 0]
    for heads in meant + counts:
        permuted = Change(PERMUTED, heads)
        yield from ((permuted,), (permuted, permuted), (Change(UNPERMUTED, heads),))


def _other_change(mismatch: Mismatch) -> Finding | None:
    pair = mismatch.pair
    for changes in dict.fromkeys(_other_changes(pair)):
        if changes != pair.expected and mismatch.resembles(changed(pair.source, changes)):
            if [Change(change.kind) for change in changes] == list(pair.expected):
                message = f"it holds the source {in_words(changes)}, and neither side states its head count"
                return Finding(UNJUDGED, PERMUTED, message)
            relation = changes[0].kind.replace(UNPERMUTED, PERMUTED) if changes else SAME
            holds = f"it holds the source {in_words(changes)}"
            return Finding(FAULT, relation, f"{holds}, and should hold it {in_words(pair.expected)}", description=holds)
    if pair.source.is_vector or pair.source.shape[0] == pair.source.shape[1]:
        return None
    for changes in ((), (Change(TRANSPOSED),)):
        source = changed(pair.source, changes)
        if source and source.shape == pair.converted.shape[::-1]:
            reshaped = replace(source, values=Reshaped(source.matrix, pair.converted.shape))
            if mismatch.resembles(reshaped):
                moved, kept = ("values are", "shape is") if changes else ("shape is", "values are")
                return Finding(FAULT, TRANSPOSED, f"its {moved} transposed, but its {kept} not")
    return None


def _other_tensor(mismatch: Mismatch) -> Finding | None:
    for other in mismatch.lookalikes.nearest(mismatch.pair.converted):
        if other.label != mismatch.pair.source.label and mismatch.resembles(other):
            return Finding(FAULT, "other-tensor", "it holds another tensor's values", f"those of {other.label}")
    return None


def _other_shape(mismatch: Mismatch) -> Finding | None:
    if mismatch.wanted:
        return None
    pair = mismatch.pair
    meant = changed(pair.source, pair.expected)
    if meant is None:
        return Finding(FAULT, "differs", f"it does not hold the source {in_words(pair.expected)}")
    return Finding(FAULT, "shape", "it has another shape", f"{list(pair.converted.shape)}, not {list(meant.shape)}")


def _other_precision(mismatch: Mismatch) -> Finding | None:
    """Floats that were widened after they were rounded, and a source that is the coarser of the two."""
    assert mismatch.wanted is not None
    wanted, converted, reader = mismatch.wanted, mismatch.pair.converted, mismatch.reader
    if mismatch.measured.noise.is_bound:
        values = converted.matrix.take(spread_rows(converted.shape[0], _PROBE_ROWS))
        for name in ("F16", "BF16"):
            noise = float_noise(FLOAT_TYPES[name.lower()])
            is_narrow = (
                name != converted.type and (values.astype(dtype_named(DTYPES[name])).astype(np.float32) == values).all()
            )
            if is_narrow and not excesses(reader.measure(wanted, converted, noise=noise), is_calibrated=False):
                return Finding(HOLDS, SAME, f"it was rounded to {name} before it was stored as {converted.type}")
    before, after = noise_for(wanted), noise_for(converted)
    is_finer = before.relative > 2 * after.relative or (after.is_bound and not before.is_bound)
    if is_finer and mismatch.holds(converted, wanted):
        message = (
            "the source could be a rounding of it, but not it of the source; are the arguments the wrong way round?"
        )
        return Finding(UNJUDGED, "finer", message)
    return None


def _wrong_values(mismatch: Mismatch) -> Finding:
    assert mismatch.wanted is not None
    wanted, converted, measured = mismatch.wanted, mismatch.pair.converted, mismatch.measured
    flagged, read, excess = mismatch.flagged_rows, len(measured.rows), measured.sums.excess
    rows = spread_rows(wanted.shape[0], max(_PROBE_ROWS, min(_FITTED_ROWS, _FITTED_ELEMENTS // measured.columns)))
    source_values, values = (np.nan_to_num(part.matrix.take(rows)) for part in (wanted, converted))
    pattern = pattern_of(source_values, values, measured.noise)
    if converted.is_vector:
        return pattern or _wrong_elements(source_values[0], values[0], measured)
    if pattern and pattern.status == UNJUDGED:
        return pattern
    if len(flagged) <= read / 2 and (not mismatch.beyond.in_whole or 2 * np.median(excess) < min(excess.mean(), 4)):
        pattern = None  # most rows are right, so it only describes their rounding
    if finding := _wrong_blocks(mismatch) or pattern or _moved_rows(mismatch, wanted):
        return finding
    is_uneven = not mismatch.beyond.in_whole or excess.max() > 3 * np.quantile(excess, 0.05)
    if 0 < len(flagged) < read and excess.min() < 2 and is_uneven:
        return Finding(FAULT, "wrong-rows", "some of its rows are wrong", _listed("row", flagged, read))
    return _differs(measured)


def _wrong_blocks(mismatch: Mismatch) -> Finding | None:
    """One bad run can lift a whole row over its limit, but the row's other runs are then within theirs."""
    sums, is_flagged, rows = mismatch.measured.sums, mismatch.beyond.flagged, mismatch.flagged_rows
    if not len(rows) or np.mean(sums.share_high[is_flagged] <= 0.5) <= 0.5 or not mismatch.beyond.in_runs.any():
        return None
    first = int(sums.worst_at[is_flagged][0])
    where = f", columns {first} to {first + RUN - 1}" if mismatch.pair.converted.group_order is None else ""
    detail = f"in {len(rows):,} of {len(is_flagged):,} rows; the first is row {rows[0]}{where}"
    return Finding(FAULT, "wrong-blocks", "some of its blocks are wrong", detail)


def _differs(measured: Measurement) -> Finding:
    detail = f"error {measured.error:.2g}, cosine {measured.cosine:.2f}"
    if measured.cosine < 0.3:
        return Finding(FAULT, "differs", "its values are unrelated to the source's", detail)
    detail += f", {measured.excess:.3g} times the format's rounding"
    return Finding(FAULT, "differs", "its values differ from the source's by more than rounding", detail)


def _listed(what: str, numbers: Array, total: int) -> str:
    if len(numbers) == 1:
        return f"{what} {numbers[0]} of {total:,}"
    if len(numbers) == numbers[-1] - numbers[0] + 1:
        return f"{what}s {numbers[0]} to {numbers[-1]} of {total:,}"
    return f"{what}s {listed(map(str, numbers), 4)} of {total:,}"


def _wrong_elements(wanted: Array, found: Array, measured: Measurement) -> Finding:
    wrong = np.flatnonzero(np.abs(found - wanted) > np.abs(wanted) * 2 * measured.noise.relative + measured.noise.floor)
    if measured.noise.is_bound and 0 < len(wrong) <= len(wanted) / 2:
        return Finding(FAULT, "wrong-rows", "some of its elements are wrong", _listed("element", wrong, len(wanted)))
    return _differs(measured)


def _moved_rows(mismatch: Mismatch, wanted: Part) -> Finding | None:
    """Whether some of the wrong rows, from all over, are each another row of the source."""
    wrong = mismatch.measured.rows[mismatch.beyond.in_rows]
    if not len(wrong):
        return None
    rows, converted = wrong[spread_rows(len(wrong), _PROBE_ROWS)], mismatch.pair.converted
    found = converted.matrix.take(rows)
    nearest = nearest_rows(found, wanted.matrix)
    parts = replace(wanted, values=Held(wanted.matrix.take(nearest))), replace(converted, values=Held(found))
    again = mismatch.reader.measure(*parts, np.arange(len(rows)))
    is_many = len(wrong) > len(mismatch.measured.rows) / 2
    # Codes may have moved without their scales.
    is_like = not excesses(again, mismatch.is_calibrated) or (is_many and again.cosine > 0.9)
    if (nearest == rows).any() or not found.any() or not is_like:
        return None
    which = _listed("row", wrong, len(mismatch.measured.rows))
    detail = f"row {rows[0]} holds the source's row {nearest[0]}" + (f"; {which} are wrong" if len(wrong) > 1 else "")
    if is_many:
        return Finding(FAULT, "reordered", "its rows are in another order", detail)
    return Finding(FAULT, "wrong-rows", "some of its rows hold other rows' values", detail)

"""Faults in the codes: which element gets which, and what they stand for."""

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.errors import first_few
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.plan import CODEBOOK_ROWS

from ...running.trial.case import Diagnosis
from ..observe.block_map import is_permutation
from ..observe.observation import BlockObservation
from .samples import FEWEST_BLOCKS, Sample
from .wiring import drawing

_MOST_BLOCKS = 64  # more only cost time
_MOVES_SHOWN = 6
_FEW_ENTRIES = 1 / 8  # of a codebook, or of the values. More wrong ones are no slips in retyping it.
_OFTEN_WRONG = 0.3  # of an entry's occurrences: a slip may be in one of its values, which a scale of zero hides


def _values_used(sample: Sample) -> tuple[Array, Array]:
    """What each code was taken for, if the scales were read right, and how far off that may be."""
    terms = sample.terms
    scaled = sample.found - terms.offsets
    # A wrong value may be larger than any right one beside it, and be rounded accordingly.
    slack = (sample.allowed + sample.rounding * np.abs(scaled) * sample.wrong) / np.abs(terms.multipliers)
    return scaled / terms.multipliers, np.minimum(slack, 0.49)


def _same_values(found: Array, expected: Array, allowed: Array) -> Array:
    """For each element, those whose value it has in every block. The search ends once an element has none."""
    matches = np.ones((found.shape[1], found.shape[1]), bool)
    for block in range(min(len(found), _MOST_BLOCKS)):
        matches &= ~tolerance.outside(found[block, :, None], expected[block], allowed[block])
        if not np.any(matches, axis=1).all():
            break
    return matches


def element_sources(sample: Sample) -> Diagnosis | None:
    """Codes may be mixed up before they are scaled, or weights afterwards."""
    if sample.format.is_float or len(sample.found) < FEWEST_BLOCKS:
        return None
    values, slack = _values_used(sample)
    for found, expected, allowed in (
        (sample.found, sample.expected, sample.allowed[:, None]),
        (values, sample.terms.values, slack[:, :, None]),
    ):
        matches = _same_values(found, expected, allowed)
        sources = np.where(matches.diagonal(), np.arange(len(matches)), matches.argmax(axis=1))
        moved = np.flatnonzero(~matches.diagonal())
        if len(moved) and np.any(matches, axis=1).all() and is_permutation(sources):
            these, those = (", ".join(map(str, each[:_MOVES_SHOWN])) for each in (moved, sources[moved]))
            message = f"gives elements {these} of {sample.format.name}'s block the codes of elements {those}"
            details = {"element_sources": sources.tolist(), **drawing(sample)}
            return Diagnosis("code-order", f"{message}, and so on" if len(moved) > _MOVES_SHOWN else message, details)
    return None


def value_map(sample: Sample) -> Diagnosis | None:
    """Each code always gives one value, and for some codes it is not the contract's."""
    terms = sample.terms
    if sample.format.is_float:
        return None
    # An entry of a large codebook holds several values, out of a few.
    codes, noun = (terms.values.round(3), "value") if terms.codes is None else (terms.codes, "code")
    values, slack = _values_used(sample)
    shows = terms.multipliers != 0
    changes = []
    factors = []
    for code in np.unique(codes[shows]):
        here = (codes == code) & shows
        used = np.median(values[here])
        meant = terms.values[here][0]
        factors += [used / meant] if meant else []
        if not sample.wrong[here].any():
            continue
        if sample.wrong[here].mean() < 0.5 or tolerance.outside(values[here], used, 2 * slack[here] + 1e-6).any():
            return None
        changes.append(f"{noun} {code:g} as {used + 0:.5g}, not {meant:g}")
    if not changes or (len(changes) > 1 and np.allclose(factors, factors[0], rtol=2.0**-7)):
        return None  # all by one factor, which is the scale's doing
    message = f"reads {sample.format.name} {'; '.join(first_few(changes, 3))}"
    looks_up = terms.has_table and not sample.bench.writes_layout  # a converter moves codes, and has no table
    return Diagnosis("codebook" if looks_up else "code-values", message)


def codebook_entries(read: BlockObservation) -> Diagnosis | None:
    """A few patterns of magnitudes account for everything wrong, wherever in a block they occur."""
    bench = read.bench
    format = read.format
    if not format.has_codebook or read.wrong.mean() > _FEW_ENTRIES or not read.is_complete or read.terms.entry == 1:
        return None
    shape = bench.limits.shape(format, (CODEBOOK_ROWS, format.elements))  # in which every entry occurs often
    sample = read if read.weight.shape == shape else read.of_fixture(shape)
    size = read.terms.entry
    if not sample.is_complete or not sample.wrong.any():
        return None
    entries = np.abs(np.nan_to_num(sample.terms.values)).reshape(-1, size)
    bad = np.any(sample.wrong.reshape(-1, size), axis=1)
    _, first, ids = np.unique(entries.view(f"V{entries.itemsize * size}")[:, 0], return_index=True, return_inverse=True)
    bad_ids = np.unique(ids[bad])
    places = np.unique(np.flatnonzero(bad) % (sample.format.elements // size))
    are_few = len(bad_ids) <= min(_FEW_ENTRIES * len(first), bad.sum() / 2)
    if not are_few or len(places) < 2 or bad[np.isin(ids, bad_ids)].mean() < _OFTEN_WRONG:
        return None
    example = ", ".join(f"{value:g}" for value in entries[first[bad_ids[0]]])
    return Diagnosis("codebook", f"is wrong only at a few {sample.format.name} codebook entries, such as ±({example})")

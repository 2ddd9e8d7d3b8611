"""Faults in the codes: which element gets which, where their bits come from, and what they stand for."""

import numpy as np

from contract_fixtures import tolerance
from contract_fixtures.arrays import Array
from contract_fixtures.formats import Format, Integers
from contract_fixtures.packing import Planes

from .faults import Diagnosis
from .placement import is_permutation
from .reading import Reading, factors

# Columns that agree down this many blocks do not agree by chance. More than the upper number only costs time.
_FEWEST_BLOCKS, _MOST_BLOCKS = 24, 64


def code_fault(reading: Reading) -> Diagnosis | None:
    format = reading.format
    if format.is_float or not reading.is_complete or len(reading.blocks) < _FEWEST_BLOCKS or not reading.is_systematic:
        return None
    terms = factors(reading)
    found, expected, allowed, wrong = map(
        reading.by_block, (reading.found, reading.expected, reading.allowed, reading.wrong)
    )
    with np.errstate(all="ignore"):
        values = (found - terms.offsets) / terms.multipliers
        # A wrong value may be larger than any right one beside it, and be rounded accordingly.
        slack = (allowed + reading.rounding * np.abs(found - terms.offsets) * wrong) / np.abs(terms.multipliers)
        slack = np.minimum(slack, 0.49)
    # Codes may be mixed up before they are scaled, or weights afterwards.
    for sources in (_column_sources(found, expected, allowed), _column_sources(values, terms.values, slack, own=True)):
        if sources is not None:
            return _code_order(format, sources)
    if format.codes is None:
        return _codebook_entries(reading, terms.values, wrong) or _codebook_high_bits(reading)
    codes = format.codes.packing.read(reading.blocks)
    planes = _planes(reading, format.codes, codes, values, slack, wrong)
    return planes or _meanings(format, format.codes, codes, values, slack, wrong)


def _column_sources(found: Array, expected: Array, allowed: Array, own: bool = False) -> Array | None:
    """For each element of a block, the element whose value it has in every block. `own` bounds stay with `found`."""
    found, expected, allowed = found[:_MOST_BLOCKS], expected[:_MOST_BLOCKS], allowed[:_MOST_BLOCKS]
    bounds = allowed[:, :, None] if own else allowed[:, None]
    matches = ~np.any(tolerance.outside(found[:, :, None], expected[:, None], bounds), axis=0)
    if not np.any(matches, axis=1).all() or (~matches.diagonal()).sum() < 2:
        return None
    return np.where(matches.diagonal(), np.arange(len(matches)), matches.argmax(axis=1))


def _code_order(format: Format, sources: Array, what: str = "codes") -> Diagnosis:
    moved = np.flatnonzero(sources != np.arange(len(sources)))[:6]
    these, those = (", ".join(map(str, each)) for each in (moved, sources[moved]))
    message = f"gives elements {these} of a {format.name} block the {what} of elements {those}"
    return Diagnosis(
        "code-order" if is_permutation(sources) else "unknown",
        message + ", and so on" * (len(moved) == 6),
        {"element_sources": sources.tolist()},
    )


def _planes(
    reading: Reading, integers: Integers, codes: Array, values: Array, slack: Array, wrong: Array
) -> Diagnosis | None:
    packing, format = integers.packing, reading.format
    if not isinstance(packing, Planes) or len(packing.planes) < 2:
        return None
    width = packing.planes[0].width
    distances = np.abs(np.nan_to_num(values)[..., None] - integers.meanings)
    if (distances.min(axis=-1) <= slack).all():
        used = distances.argmin(axis=-1)
        low, true_low = used % (1 << width), codes % (1 << width)
        if np.array_equal(low, true_low):
            return Diagnosis("high-bits", _high_bit_source(reading, packing, used, codes))
        if (sources := _column_sources(low, true_low, np.zeros_like(low))) is not None:
            return _code_order(format, sources, f"low {width} bits")
    set_high = codes >> width != 0
    if not wrong[~set_high].any() and wrong[set_high].mean() > 0.3:  # such as a shift by the wrong amount
        return Diagnosis(
            "high-bits", f"is wrong only where a {format.name} code has a bit set in `{packing.fields[1].name}`"
        )
    return None


def _high_bit_source(reading: Reading, packing: Planes, used: Array, codes: Array) -> str:
    """Find the bit of the block that the first wrong element's first wrong bit always equals."""
    format, differences = reading.format, np.bitwise_or.reduce(used ^ codes, axis=0)
    element = int(np.flatnonzero(differences)[0])
    bit = (int(differences[element]) & -int(differences[element])).bit_length() - 1
    bits = np.unpackbits(reading.blocks, axis=1, bitorder="little")

    def place(of_codes: Array) -> str | None:
        column = of_codes[:, element] >> bit & 1
        if column.all() or not column.any():
            return f"a constant {column[0]}"
        for prefix, wanted in (("", column), ("the inverse of ", 1 - column)):
            for index in np.flatnonzero((bits == wanted[:, None]).all(axis=0)):
                field = format.field_at(int(index) // 8)
                return f"{prefix}bit {index % 8} of {field.name}[{index // 8 - field.offset}]"
        return None

    return (
        f"takes bit {bit} of {format.name} element {element} from {place(used) or 'elsewhere'}, "
        f"not from {place(codes)}; "
        f"{np.count_nonzero(differences)} of {packing.count} elements get wrong high bits"
    )


def _meanings(
    format: Format, integers: Integers, codes: Array, values: Array, slack: Array, wrong: Array
) -> Diagnosis | None:
    """Each code always gives one value, and for some codes it is not the contract's."""
    changes = []
    for code in np.unique(codes[wrong]):
        here = codes == code
        value = np.median(values[here])
        if wrong[here].mean() < 0.5 or tolerance.outside(values[here], value, 2 * slack[here] + 1e-6).any():
            return None
        changes.append(f"code {code} as {value + 0:.5g}, not {integers.meanings[code]:g}")
    message = f"reads {format.name} {'; '.join(changes[:3])}" + f"; and {len(changes) - 3} more codes wrongly" * (
        len(changes) > 3
    )
    return Diagnosis("codebook" if integers.table else "unknown", message)


def _codebook_entries(reading: Reading, values: Array, wrong: Array) -> Diagnosis | None:
    """A few patterns of magnitudes account for everything wrong, wherever in a block they occur."""
    assert reading.format.codebook
    size = reading.format.codebook.entry_elements
    entries, bad = np.abs(np.nan_to_num(values)).reshape(-1, size), np.any(wrong.reshape(-1, size), axis=1)
    _, first, ids = np.unique(entries, axis=0, return_index=True, return_inverse=True)
    ids = ids.reshape(-1)
    bad_ids, places = np.unique(ids[bad]), np.unique(np.flatnonzero(bad) % (reading.format.elements // size))
    if len(bad_ids) > min(len(first) / 8, bad.sum() / 2) or len(places) < 2 or bad[np.isin(ids, bad_ids)].mean() < 0.3:
        return None
    example = ", ".join(f"{value:g}" for value in entries[first[bad_ids[0]]])
    return Diagnosis("codebook", f"is wrong only at a few {reading.format.name} codebook entries, such as ±({example})")


def _codebook_high_bits(reading: Reading) -> Diagnosis | None:
    field = reading.format.codebook and reading.format.codebook.high_bits
    if not field or reading.wrong.mean() < 0.05:
        return None
    blocks = reading.blocks.copy()
    field.of(blocks)[...] = 0
    if not reading.again(blocks).trial.holds:
        return None
    return Diagnosis("high-bits", f"is right only while {reading.format.name}'s `{field.name}` is all zero")

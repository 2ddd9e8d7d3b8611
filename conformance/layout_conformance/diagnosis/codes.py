"""Faults in the codes: which element gets which, where their bits come from, and what they stand for."""

import numpy as np

from contract_fixtures.arrays import DATA, Array
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.blocks.packing import Planes
from contract_fixtures.formats.blocks.parts import Integers
from contract_fixtures.suite import tolerance

from ..trial.case import Diagnosis
from ..trial.read_back import ReadBack
from .block_order import is_permutation
from .factors import factors

# Columns that agree down this many blocks do not agree by chance. More than the upper number only costs time.
_FEWEST_BLOCKS, _MOST_BLOCKS = 24, 64


def code_fault(read: ReadBack) -> Diagnosis | None:
    format = read.format
    if format.is_float or not read.is_complete or len(read.blocks) < _FEWEST_BLOCKS or not read.is_systematic:
        return None
    terms = factors(read)
    found, expected, allowed, wrong = map(read.by_block, (read.found, read.expected, read.allowed, read.wrong))
    with np.errstate(all="ignore"):
        values = (found - terms.offsets) / terms.multipliers
        # A wrong value may be larger than any right one beside it, and be rounded accordingly.
        slack = (allowed + read.rounding * np.abs(found - terms.offsets) * wrong) / np.abs(terms.multipliers)
        slack = np.minimum(slack, 0.49)
    # Codes may be mixed up before they are scaled, or weights afterwards.
    for sources in (_column_sources(found, expected, allowed), _column_sources(values, terms.values, slack, own=True)):
        if sources is not None:
            return _code_order(format, sources)
    if format.codes is None:
        return _codebook_entries(read, terms.values, wrong) or _codebook_high_bits(read)
    codes = format.codes.packing.read(read.blocks)
    planes = _planes(read, format.codes, codes, values, slack, wrong)
    return planes or _meanings(format, format.codes, codes, values, slack, wrong)


def _column_sources(found: Array, expected: Array, allowed: Array, own: bool = False) -> Array | None:
    """For each element of a block, the element whose value it has in every block. `own` bounds stay with `found`."""
    found, expected, allowed = found[:_MOST_BLOCKS], expected[:_MOST_BLOCKS], allowed[:_MOST_BLOCKS]
    bounds = allowed[:, :, None] if own else allowed[:, None]
    matches = ~np.any(tolerance.outside(found[:, :, None], expected[:, None], bounds), axis=0)
    if not np.any(matches, axis=1).all() or (~matches.diagonal()).sum() < 2:
        return None
    return np.where(matches.diagonal(), np.arange(len(matches)), matches.argmax(axis=1))


def _code_order(format: BlockFormat, sources: Array, what: str = "codes") -> Diagnosis:
    moved = np.flatnonzero(sources != np.arange(len(sources)))[:6]
    these, those = (", ".join(map(str, each)) for each in (moved, sources[moved]))
    message = f"gives elements {these} of a {format.name} block the {what} of elements {those}"
    return Diagnosis(
        "code-order" if is_permutation(sources) else "unknown",
        f"{message}, and so on" if len(moved) == 6 else message,
        {"element_sources": sources.tolist()},
    )


def _planes(
    read: ReadBack, integers: Integers, codes: Array, values: Array, slack: Array, wrong: Array
) -> Diagnosis | None:
    packing, format = integers.packing, read.format
    if not isinstance(packing, Planes) or len(packing.planes) < 2:
        return None
    width = packing.planes[0].width
    distances = np.abs(np.nan_to_num(values)[..., None] - integers.meanings)
    if (distances.min(axis=-1) <= slack).all():
        used = distances.argmin(axis=-1)
        low, true_low = used % (1 << width), codes % (1 << width)
        if np.array_equal(low, true_low):
            return Diagnosis("high-bits", _high_bit_source(read, packing, used, codes))
        if (sources := _column_sources(low, true_low, np.zeros_like(low))) is not None:
            return _code_order(format, sources, f"low {width} bits")
    set_high = codes >> width != 0
    if not wrong[~set_high].any() and wrong[set_high].mean() > 0.3:  # such as a shift by the wrong amount
        return Diagnosis(
            "high-bits", f"is wrong only where a {format.name} code has a bit set in `{packing.fields[1].name}`"
        )
    return None


def _high_bit_source(read: ReadBack, packing: Planes, used: Array, codes: Array) -> str:
    """Find the bit of the block that the first wrong element's first wrong bit always equals."""
    format, differences = read.format, np.bitwise_or.reduce(used ^ codes, axis=0)
    element = int(np.flatnonzero(differences)[0])
    bit = (int(differences[element]) & -int(differences[element])).bit_length() - 1
    bits = np.unpackbits(read.blocks, axis=1, bitorder="little")

    def place(of_codes: Array) -> str | None:
        column = of_codes[:, element] >> bit & 1
        if column.all() or not column.any():
            return f"a constant {column[0]}"
        for prefix, wanted in (("", column), ("the inverse of ", 1 - column)):
            for index in np.flatnonzero((bits == wanted[:, None]).all(axis=0)):
                field = format.field_at(DATA, int(index) // 8)
                return f"{prefix}bit {index % 8} of {field.name}[{index // 8 - field.offset}]"
        return None

    return (
        f"takes bit {bit} of {format.name} element {element} from {place(used) or 'elsewhere'}, "
        f"not from {place(codes)}; "
        f"{np.count_nonzero(differences)} of {packing.count} elements get wrong high bits"
    )


def _meanings(
    format: BlockFormat, integers: Integers, codes: Array, values: Array, slack: Array, wrong: Array
) -> Diagnosis | None:
    """Each code always gives one value, and for some codes it is not the contract's."""
    changes = []
    for code in np.unique(codes[wrong]):
        here = codes == code
        value = np.median(values[here])
        if wrong[here].mean() < 0.5 or tolerance.outside(values[here], value, 2 * slack[here] + 1e-6).any():
            return None
        changes.append(f"code {code} as {value + 0:.5g}, not {integers.meanings[code]:g}")
    message = f"reads {format.name} {'; '.join(changes[:3])}"
    if len(changes) > 3:
        message += f"; and {len(changes) - 3} more codes wrongly"
    return Diagnosis("codebook" if integers.table else "unknown", message)


def _codebook_entries(read: ReadBack, values: Array, wrong: Array) -> Diagnosis | None:
    """A few patterns of magnitudes account for everything wrong, wherever in a block they occur."""
    assert read.format.codebook
    size = read.format.codebook.entry_elements
    entries, bad = np.abs(np.nan_to_num(values)).reshape(-1, size), np.any(wrong.reshape(-1, size), axis=1)
    _, first, ids = np.unique(entries, axis=0, return_index=True, return_inverse=True)
    ids = ids.reshape(-1)
    bad_ids, places = np.unique(ids[bad]), np.unique(np.flatnonzero(bad) % (read.format.elements // size))
    if len(bad_ids) > min(len(first) / 8, bad.sum() / 2) or len(places) < 2 or bad[np.isin(ids, bad_ids)].mean() < 0.3:
        return None
    example = ", ".join(f"{value:g}" for value in entries[first[bad_ids[0]]])
    return Diagnosis("codebook", f"is wrong only at a few {read.format.name} codebook entries, such as ±({example})")


def _codebook_high_bits(read: ReadBack) -> Diagnosis | None:
    field = read.format.codebook and read.format.codebook.high_bits
    if not field or read.wrong.mean() < 0.05:
        return None
    blocks = read.blocks.copy()
    field.of(blocks)[...] = 0
    if not read.again(blocks).trial.holds:
        return None
    return Diagnosis("high-bits", f"is right only while {read.format.name}'s `{field.name}` is all zero")

"""Faults that are a small variation of the format's own description."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Array, Bytes, spread
from contract_fixtures.formats.blocks import codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.floats import FLOAT_TYPES
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.observation import BlockObservation

_OTHER_CODEC = {"f16": "bf16", "bf16": "f16"}
# Stand-ins for bytes outside the block or buffer. They differ in every bit, and make finite scales.
_FILLERS = (0x33, 0xCC)
_REACH = 4  # bytes outside its block that a misplaced field is looked for
_MAX_REORDERED_FIELDS = 6


def float_codec(read: BlockObservation) -> Diagnosis | None:
    format = read.format
    kind = read.format.scale.type
    if kind.name not in _OTHER_CODEC:
        return None
    other = FLOAT_TYPES[_OTHER_CODEC[kind.name]]
    names = ("scale", "min")[: len(format.scales)]
    for chosen in (*combinations(names, 2), *combinations(names, 1)):
        what = "weights" if format.is_float else " and ".join(chosen)
        if chosen == ("min",) and _ignores_min(read):
            continue
        if _is_format(read, replace(format, **{name: replace(getattr(format, name), type=other) for name in chosen})):
            return Diagnosis("wrong-float-codec", f"widens {format.name}'s {kind.name} {what} as {other.name}")
    swapped = read.blocks.copy()
    for scale in format.scales:
        scale.write(swapped, scale.patterns(swapped).byteswap())
    if read.is_weight(read.weight_of(swapped)):
        fault = "miswired-bits" if format.is_float else "wrong-scale"
        return Diagnosis(fault, f"reads {format.name}'s {kind.name} numbers big-endian; they are little-endian")
    return None


def _ignores_min(read: BlockObservation) -> bool:
    """A small fp16 taken for a bf16 is nearly zero, so that fault can look like this one."""
    assert read.format.min
    blocks = read.blocks.copy()
    read.format.min.write(blocks, 0)
    return read.is_weight(read.weight_of(blocks))


def _is_format(read: BlockObservation, variant: BlockFormat) -> bool:
    blocks = read.blocks
    shape = read.weight.shape
    with np.errstate(all="ignore"):
        if variant.codebook:  # `gguf` decodes these, so apply the other scale afterwards
            values = codec.decode(read.format, blocks) / read.format.scale.read(blocks) * variant.scale.read(blocks)
            sizes = np.abs(values).max(axis=1, keepdims=True)
        else:
            values = codec.decode(variant, blocks)
            sizes = codec.envelope(variant, blocks)
        allowed = spread(sizes.astype(np.float64), variant.elements) * read.rounding + read.floor
    return read.is_matrix(values.reshape(shape), allowed.reshape(shape))


def other_format(read: BlockObservation) -> Diagnosis | None:
    bench = read.bench
    own = read.format
    shape = read.weight.shape
    if bench.writes_layout:
        return None
    layout = bench.contract.layout(bench.layout)
    for other in bench.contract.formats.values():
        if other is own or shape[1] % other.elements or not layout.holds(other):
            continue
        # It takes the whole buffer for the other format, or finds each block and gives it to the other decoder.
        ways = [(read.trial.given.data[None], other.size(shape), layout.name)]
        if other.elements == own.elements:
            ways.append((read.blocks, other.bytes, read.weight.layout))
        for data, size, order in ways:
            guess, twin = (read.weight_of(_resized(data, size, filler), order, other.name) for filler in _FILLERS)
            if read.is_weight(guess, twin):
                return Diagnosis("wrong-format", f"decodes {own.name} bytes as {other.name}", {"format": other.name})
    return None


def _resized(rows: Bytes, size: int, filler: int) -> Bytes:
    return np.pad(rows[:, :size], ((0, 0), (0, max(0, size - rows.shape[1]))), constant_values=filler)


def block_stride(read: BlockObservation) -> Diagnosis | None:
    """Each block is read right, but from where it would be if blocks were another size."""
    format = read.format
    given = read.trial.given
    if format.is_float or read.bench.writes_layout:
        return None
    count = len(read.blocks)
    for stride in range(max(1, format.bytes - _REACH), format.bytes + 4 * _REACH):
        places = np.arange(count)[:, None] * stride + np.arange(format.bytes)
        data = (_resized(given.data[None], int(places.max()) + 1, filler)[0, places] for filler in _FILLERS)
        if read.is_weight(*(read.weight_of(each, given.layout) for each in data)):
            return Diagnosis(
                "misplaced-blocks",
                f"steps {stride} bytes from block to block, but a {format.name} block is {format.bytes}",
            )
    return None


def field_offset(read: BlockObservation) -> Diagnosis | None:
    format = read.format
    if format.is_float or not read.is_complete:
        return None
    moves = list(_moves(format))
    sources = np.array([_source_bytes(format, offsets) for offsets in moves]) + _REACH
    # One wrong block rules out nearly all of the thousand or so guesses.
    found = read.by_block(read.found)
    wrong = read.by_block(read.wrong)
    at = int((wrong & np.isfinite(found)).sum(axis=1).argmax())
    values, twins = (codec.decode(format, each[at][sources]) for each in _padded(read))
    with np.errstate(all="ignore"):
        known = values == twins
        allowed = 4 * read.rounding * np.abs(values).max(axis=1, keepdims=True) + 2 * tolerance.FP16_STEP
        likely = ~(tolerance.outside(found[at], values, allowed) & known).any(axis=1) & (known.mean(axis=1) >= 0.5)
    if not likely.any():
        return None
    # A narrow scale's low byte is always zero, so read it by mistake looks the same as read nothing.
    wide = read.again(fixture(format.name, read.weight.shape, contract=read.bench.contract).canonical, "wide")
    for index in np.flatnonzero(likely):
        if all(
            each.is_weight(*(each.weight_of(blocks[:, sources[index]]) for blocks in _padded(each)))
            for each in (read, wide)
        ):
            pairs = zip(format.fields, moves[index], strict=True)
            moved = [
                f"`{field.name}` from offset {offset}, not {field.offset}"
                for field, offset in pairs
                if offset != field.offset
            ]
            return Diagnosis("field-offset", f"takes {format.name}'s {', and '.join(moved)}")
    return None


def _padded(read: BlockObservation) -> list[Bytes]:
    return [np.pad(read.blocks, ((0, 0), (_REACH, _REACH)), constant_values=filler) for filler in _FILLERS]


def _moves(format: BlockFormat) -> Iterator[list[int]]:
    """Other offsets for the fields: one anywhere, some neighbours shifted together, or all in another order."""
    fields = format.fields
    offsets = [field.offset for field in fields]
    for index, field in enumerate(fields):
        for offset in range(-_REACH, format.bytes - field.bytes + _REACH + 1):
            yield [*offsets[:index], offset, *offsets[index + 1 :]]
    for start, stop in combinations(range(len(fields) + 1), 2):
        for shift in range(-_REACH, _REACH + 1):
            yield [offset + shift if start <= index < stop else offset for index, offset in enumerate(offsets)]
    for order in permutations(fields) if len(fields) <= _MAX_REORDERED_FIELDS else ():
        yield [sum(each.bytes for each in order[: order.index(field)]) for field in fields]


def _source_bytes(format: BlockFormat, offsets: list[int]) -> Array:
    return np.concatenate([np.arange(at, at + field.bytes) for field, at in zip(format.fields, offsets, strict=True)])

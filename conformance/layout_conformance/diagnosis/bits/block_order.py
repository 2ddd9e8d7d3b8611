"""Faults that put right blocks in wrong places."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Bytes
from contract_fixtures.formats.blocks import arranging
from contract_fixtures.formats.layout import INPUT_BLOCK_MAJOR, ROW_MAJOR, Layout

from ...running.trial.case import Diagnosis
from ...subjects.base import SubjectError
from ...wrong_layout import RealLayout, declared_text, find_layout, swapped_shapes
from ..observe.block_map import map_of
from ..observe.failure import Failure
from ..observe.observation import BlockObservation

_RULE_OF_LAYOUT = {ROW_MAJOR: 2, INPUT_BLOCK_MAJOR: 3}
_VARIED_ELEMENTS = 1 << 16  # the most that variations of a tile are tried on


def real_layout(read: BlockObservation) -> RealLayout | None:
    """The layout that a wrong answer is right for: the one that the subject reads or, for a converter, writes."""
    bench = read.bench
    format = read.format
    weight = read.weight

    def fits(layout: Layout) -> bool:
        if bench.writes_layout:
            return np.array_equal(read.trial.found, arranging.arrange(format, layout, weight.shape, weight.data))
        return read.is_weight(read.weight_of(arranging.restore(format, layout, weight.shape, read.trial.given.data)))

    declared = bench.contract.layout(bench.layout)
    is_small = math.prod(weight.shape) <= _VARIED_ELEMENTS
    return find_layout(bench.contract, format, weight.shape[0], declared, fits, variations=is_small)


def wrong_layout(read: BlockObservation) -> Diagnosis | None:
    bench = read.bench
    spec = read.bench.spec
    real = real_layout(read)
    if real is None:
        return None
    declared = declared_text(bench.contract.layout(bench.layout), read.format, real)
    message = f"{bench.verb} {read.format.name} as {real.text}, but declares {declared}"
    # What an interface promises is not the subject's to change.
    fix = {"fix": f"Move the blocks to {bench.layout}, which {spec.implements!r} promises."} if spec.implements else {}
    if not real.names:
        return Diagnosis("wrong-layout", message, fix)
    if bench.writes_layout and spec.source_layout in real.names:
        message += ": the bytes come back unmoved"
    details = {"layout": real.names[0], "rule": _RULE_OF_LAYOUT.get(bench.layout, 4)}
    return Diagnosis("wrong-layout", message, {**details, **fix, **_small_map(read)})


def misapplied_move(read: BlockObservation) -> Diagnosis | None:
    """The right permutation, on a swapped grid or once too often."""
    is_converter = read.bench.writes_layout
    for fault, message, data in _converter_guesses(read) if is_converter else _reader_guesses(read):
        if np.array_equal(read.trial.found, data) if is_converter else read.is_weight(read.weight_of(data)):
            return Diagnosis(fault, message, _small_map(read))
    if is_converter:
        return None
    out, in_ = read.weight.shape
    for data in (data for _, _, data in _reader_guesses(read)):
        guess = read.weight_of(data)
        if read.is_matrix(*(each.reshape(in_, out).T for each in (guess.decode(), read.bounds(guess)))):
            return Diagnosis("swapped-grid", f"takes [{out}, {in_}] for {in_} rows of {out}, like GGUF's unreversed ne")
    return None


def _moving_layout(read: BlockObservation, *names: str) -> Layout:
    """The first of the declared layouts that moves anything. Failing that, the one that code usually moves to."""
    candidates = map(read.bench.contract.layout, (*names, INPUT_BLOCK_MAJOR))
    return next(layout for layout in candidates if not layout.is_canonical)


def _converter_guesses(read: BlockObservation) -> Iterator[tuple[str, str, Bytes]]:
    format = read.format
    spec = read.bench.spec
    shape = read.weight.shape
    before, target = (read.bench.contract.layout(name) for name in (spec.source_layout, spec.layout))
    layout = _moving_layout(read, spec.layout, spec.source_layout)
    for how, swapped in swapped_shapes(format, layout, shape):
        if before.holds(format, swapped[0]) and not before.is_canonical:
            data = arranging.arrange(
                format, target, swapped, arranging.restore(format, before, swapped, read.trial.given.data)
            )
        else:
            data = arranging.arrange(format, layout, swapped, read.weight.data)
        yield "swapped-grid", f"moves the blocks with {how}", data
    once = arranging.arrange(format, layout, shape, read.weight.data)
    yield "permuted-twice", f"moves the blocks to {layout.name} twice", arranging.arrange(format, layout, shape, once)
    again = arranging.arrange(format, target, shape, read.trial.given.data)
    yield "permuted-twice", f"moves {before.name} blocks as if they had not been moved already", again
    back = arranging.restore(format, before, shape, read.weight.data)
    yield "permuted-twice", f"undoes {before.name} twice", arranging.arrange(format, target, shape, back)


def _reader_guesses(read: BlockObservation) -> Iterator[tuple[str, str, Bytes]]:
    format = read.format
    shape = read.weight.shape
    given = read.trial.given.data
    layout = _moving_layout(read, read.bench.layout)
    for how, swapped in swapped_shapes(format, layout, shape):
        yield "swapped-grid", f"reads {layout.name} with {how}", arranging.restore(format, layout, swapped, given)
    twice = arranging.restore(format, layout, shape, arranging.restore(format, layout, shape, given))
    yield "permuted-twice", f"undoes {layout.name} twice", twice


def _small_map(read: BlockObservation) -> dict[str, Any]:
    """The map on the standard fixture if the fault shows there, since that one fits on a screen."""
    bench = read.bench
    try:
        small = read.of_fixture(bench.limits.telling_shape(bench.format))
    except SubjectError:
        small = read
    return map_of(small if small.wrong.any() else read)


def short_bytes(failure: Failure) -> list[Failure]:
    return [failure] if failure.bench.writes_layout and not failure.trial.answer.is_whole else []


def wrong_length(failure: Failure) -> Diagnosis:
    """A converter's output is too short or too long."""
    bench = failure.bench
    found = failure.trial.found
    expected = failure.trial.answer.expected
    weight = failure.call.weight
    out, in_ = weight.shape
    for fault, noun, count in (
        ("dropped-blocks", "blocks of each row", in_ // bench.format.elements),
        ("unwritten-rows", "rows", out),
    ):
        kept, rest = divmod(found.size * count, expected.size)
        if rest or not 0 < kept < count:
            continue
        shape = (kept, in_) if fault == "unwritten-rows" else (out, kept * bench.format.elements)
        with suppress(ContractError):
            arrays = bench.format.take(weight.arrays, weight.shape, np.arange(shape[0]), range(shape[1]))
            if np.array_equal(found, bench.weight_of(arrays, shape).to_layout(bench.spec.layout).data):
                return Diagnosis(fault, f"writes only the first {kept} of the {count} {noun}")
    message = f"returns {found.size} bytes for {bench.format.name} [{out}, {in_}], which takes {expected.size}"
    if found.size in (2 * expected.size, 4 * expected.size, 8 * expected.size):
        message += "; is the array's dtype uint8?"
    if np.array_equal(found[: expected.size], expected):
        message += "; the bytes are right, but padding follows them"
    return Diagnosis("unknown", message)

"""Faults that put right blocks in wrong places."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from contract_fixtures import layouts, tolerance
from contract_fixtures.arrays import Array, Bytes, Shape
from contract_fixtures.describe import describe_layout
from contract_fixtures.layouts import INPUT_BLOCK_MAJOR, ROW_MAJOR, Layout, Segment

from ..subjects.base import SubjectError
from .faults import Diagnosis
from .reading import Reading, read_fixture

_RULE_OF_LAYOUT = {ROW_MAJOR: 2, INPUT_BLOCK_MAJOR: 3}
_MAP_WORK = 1 << 24
MAP_SHOWN = (8, 8)


def real_layouts(reading: Reading) -> list[str]:
    """The layouts that the subject's answer is right for: the one that it reads or, for a converter, writes."""
    bench, weight, spec = reading.bench, reading.weight, reading.bench.spec
    held = [name for name, layout in bench.contract.layouts.items() if layout.holds(bench.format, weight.shape[0])]
    if spec.role == "convert":
        return [name for name in held if np.array_equal(reading.trial.found, weight.to_layout(name).data)]
    if reading.trial.holds:
        return [spec.layout]
    return [name for name in held if reading.is_weight(reading.weight_of(reading.trial.given.data, name))]


def wrong_layout(reading: Reading) -> Diagnosis | None:
    spec, found = reading.bench.spec, real_layouts(reading)
    if not found:
        return None
    verb = "writes" if spec.role == "convert" else "reads"
    message = f"{verb} {reading.format.name} as {' or '.join(found)}, but declares {spec.layout}"
    if spec.role == "convert" and spec.source in found:
        message += ": the bytes come back unmoved"
    details = {"layout": found[0], "rule": _RULE_OF_LAYOUT.get(spec.layout, 4)}
    return Diagnosis("wrong-layout", message, {**details, **_small_map(reading)})


def varied_tile(reading: Reading) -> Diagnosis | None:
    """The declared tile layout, with one thing changed."""
    bench, format, shape = reading.bench, reading.format, reading.weight.shape
    declared = bench.contract.layout(bench.spec.layout)
    if declared.keeps_blocks_whole:
        return None
    is_converter = bench.spec.role == "convert"
    for segments in _tile_variations(declared.segments(format)):
        variant = replace(declared, tiles={format.name: segments})
        if is_converter:
            fits = np.array_equal(reading.trial.found, layouts.arrange(format, variant, shape, reading.weight.data))
        else:
            fits = reading.is_weight(
                reading.weight_of(layouts.restore(format, variant, shape, reading.trial.given.data))
            )
        if fits:
            found, meant = (describe_layout(each, format).partition("; ")[2] for each in (variant, declared))
            verb = "writes" if is_converter else "reads"
            return Diagnosis(
                "wrong-layout", f"{verb} a {format.name} tile as ({found}), but {declared.name} is ({meant})"
            )
    return None


def _tile_variations(segments: tuple[Segment, ...]) -> Iterator[tuple[Segment, ...]]:
    for index, segment in enumerate(segments):
        before, after, size = segments[:index], segments[index + 1 :], segment.field.bytes
        changed = [replace(segment, by=by) for by in range(1, size + 1) if size % by == 0]
        changed += [replace(segment, xor=0), replace(segment, swap_rows_with_sub_blocks=False)]
        yield from ((*before, each, *after) for each in changed if each != segment)
        if after:
            yield (*before, after[0], segment, *after[1:])


def misapplied_move(reading: Reading) -> Diagnosis | None:
    """The right permutation, on a swapped grid or once too often."""
    is_converter = reading.bench.spec.role == "convert"
    for fault, message, data in _converter_guesses(reading) if is_converter else _reader_guesses(reading):
        if np.array_equal(reading.trial.found, data) if is_converter else reading.is_weight(reading.weight_of(data)):
            return Diagnosis(fault, message, _small_map(reading))
    if is_converter:
        return None
    out, in_ = reading.weight.shape
    for data in (reading.weight.data, *(data for _, _, data in _reader_guesses(reading))):
        guess = reading.weight_of(data)
        if reading.is_matrix(*(each.reshape(in_, out).T for each in (guess.decode(), reading.bounds(guess)))):
            return Diagnosis("swapped-grid", f"takes [{out}, {in_}] for {in_} rows of {out}, like GGUF's unreversed ne")
    return None


def _swapped_shapes(reading: Reading, layout: Layout) -> Iterator[tuple[str, Shape]]:
    (out, in_), elements = reading.weight.shape, reading.format.elements
    shapes = {"rows and blocks per row exchanged": (in_ // elements, out * elements)}
    if out % elements == 0 and elements > 1:
        shapes["the grid of GGUF's unreversed ne, [in, out]"] = (in_, out)
    return ((how, shape) for how, shape in shapes.items() if layout.holds(reading.format, shape[0]))


def _moving_layout(reading: Reading, *names: str) -> Layout:
    """The first of the declared layouts that moves anything. Failing that, the one that code usually moves to."""
    candidates = map(reading.bench.contract.layout, (*names, INPUT_BLOCK_MAJOR))
    return next(layout for layout in candidates if not layout.is_canonical)


def _converter_guesses(reading: Reading) -> Iterator[tuple[str, str, Bytes]]:
    format, spec, shape = reading.format, reading.bench.spec, reading.weight.shape
    source, target = (reading.bench.contract.layout(name) for name in (spec.source, spec.layout))
    layout = _moving_layout(reading, spec.layout, spec.source)
    for how, swapped in _swapped_shapes(reading, layout):
        if source.holds(format, swapped[0]) and not source.is_canonical:
            data = layouts.arrange(
                format, target, swapped, layouts.restore(format, source, swapped, reading.trial.given.data)
            )
        else:
            data = layouts.arrange(format, layout, swapped, reading.weight.data)
        yield "swapped-grid", f"moves the blocks with {how}", data
    once = layouts.arrange(format, layout, shape, reading.weight.data)
    yield "permuted-twice", f"moves the blocks to {layout.name} twice", layouts.arrange(format, layout, shape, once)
    again = layouts.arrange(format, target, shape, reading.trial.given.data)
    yield "permuted-twice", f"moves {source.name} blocks as if they had not been moved already", again
    back = layouts.restore(format, source, shape, reading.weight.data)
    yield "permuted-twice", f"undoes {source.name} twice", layouts.arrange(format, target, shape, back)


def _reader_guesses(reading: Reading) -> Iterator[tuple[str, str, Bytes]]:
    format, shape, given = reading.format, reading.weight.shape, reading.trial.given.data
    layout = _moving_layout(reading, reading.bench.spec.layout)
    for how, swapped in _swapped_shapes(reading, layout):
        yield "swapped-grid", f"reads {layout.name} with {how}", layouts.restore(format, layout, swapped, given)
    twice = layouts.restore(format, layout, shape, layouts.restore(format, layout, shape, given))
    yield "permuted-twice", f"undoes {layout.name} twice", twice


def other_permutation(reading: Reading) -> Diagnosis | None:
    sources = block_sources(reading)
    if sources is None or (sources < 0).any() or (reading.format.is_float and not is_permutation(sources)):
        return None
    what = "in an order that is no known layout" if is_permutation(sources) else "twice, and others not at all"
    return Diagnosis(
        "unknown", f"reads each block right, but uses some {what}", {"block_map": block_map(reading, sources)}
    )


def is_permutation(sources: Array) -> bool:
    return np.array_equal(np.sort(sources), np.arange(len(sources)))


def block_sources(reading: Reading) -> Array | None:
    """For each place in the grid, the canonical index of the block found there, or -1."""
    if not reading.is_complete or len(reading.blocks) * reading.found.size > _MAP_WORK:
        return None
    found, expected, allowed = map(reading.by_block, (reading.found, reading.expected, reading.allowed))
    matches = ~np.any(tolerance.outside(found[:, None], expected[None], allowed[None]), axis=2)
    in_place = np.where(matches.diagonal(), np.arange(len(found)), matches.argmax(axis=1))
    return np.where(np.any(matches, axis=1), in_place, -1)


def block_map(reading: Reading, sources: Array, shown: Shape | None = MAP_SHOWN) -> dict[str, Any]:
    spec, out = reading.bench.spec, reading.weight.shape[0]
    blocks = len(sources) // out
    grids, width = [np.arange(len(sources)), sources], blocks
    caption = "the block used at each place of the matrix, as row.block"
    layout = reading.bench.contract.layout(spec.layout)
    if spec.role == "convert" and layout.keeps_blocks_whole:
        grids = [grid[layouts.block_order(layout, (out, blocks))] for grid in grids]
        width, caption = blocks if layout.rows else out, "the blocks in the order that they were written, as row.block"
    rows, columns = shown or (len(sources), len(sources))
    if width > columns or len(sources) // width > rows:
        caption += " (the top left corner)"
    expected, found = (
        [
            ["?" if at < 0 else f"{at // blocks}.{at % blocks}" for at in row]
            for row in grid.reshape(-1, width)[:rows, :columns]
        ]
        for grid in grids
    )
    return {"caption": caption, "expected": expected, "found": found}


def _small_map(reading: Reading) -> dict[str, Any]:
    """The map on the standard fixture if the fault shows there, since that one fits on a screen."""
    bench = reading.bench
    try:
        small = read_fixture(bench, bench.spec.limits.telling_shape(bench.format), reading.batch)
    except SubjectError:
        small = reading
    chosen = small if small.wrong.any() else reading
    sources = block_sources(chosen)
    return {} if sources is None or (sources < 0).all() else {"block_map": block_map(chosen, sources)}

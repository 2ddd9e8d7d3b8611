"""Faults at the edges of several tensors: partial groups and tiles, padding, and groups of zeros."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from ..subjects.base import Weight
from .engine import multiply
from .specimen import Specimen, calling
from .tensor_conventions import Conventions, split_lines, swizzled_places
from .tensor_engine import Engine
from .tensor_parts import CT_ZP, FP8, NBITS, NBITS_ZP, NF4, SWIZZLED, V2, FormatTraits, Parts, dialect_of, up
from .tensor_roles import Variant
from .tensor_rounding import Divide, fit
from .tensor_values import spread


def _run_on(rows: Array, width: int) -> Array:
    """Each row with what follows it in memory, to this width. The first row follows the last."""
    starts = np.arange(len(rows))[:, None] * rows.shape[1]
    longer: Array = rows.take(starts + np.arange(width), mode="wrap")
    return longer


def _read_whole_groups(weight: Weight) -> Array:
    group = dialect_of(weight.format).group
    width, tensors = up(weight.shape[1], group) * group, dict(weight.tensors)
    if weight.format == "FP8_BLOCK128":
        tensors["weight"] = _run_on(tensors["weight"], width)
    return Engine().read(replace(weight, shape=(weight.shape[0], width), tensors=tensors))


def _multiply_whole_groups(values: Array, x: Array) -> Array:
    return multiply(values, _run_on(x, values.shape[1]))


def _store_whole_groups(weight: Weight) -> Array:
    """What is past the end of a row lands on the start of the next."""
    whole, columns = _read_whole_groups(weight), weight.shape[1]
    values, spilt = whole[:, :columns].copy(), whole[:-1, columns : 2 * columns]
    values[1:, : spilt.shape[1]] = spilt
    return values


def _without_line_padding(lines: Array, bits: int, count: int) -> Array:
    return split_lines(lines.reshape(1, -1), bits, len(lines) * count).reshape(len(lines), count)


def _unpadded_tile_rows(rows: int, columns: int) -> Array:
    """A row of tiles is taken to be `128 * columns` long, though its last tile is filled out."""
    padding = 128 * (-columns % 4)
    places: Array = swizzled_places(rows, columns) - np.arange(rows)[:, None] // 128 * padding
    return places


def _sizes_from_shapes(parts: Parts, grid: Array) -> Array:
    rows, columns = parts.codes.shape
    tall = grid.repeat(up(rows, grid.shape[0]), axis=0)[:rows]
    return tall.repeat(up(columns, grid.shape[1]), axis=1)[:, :columns]


def _groups_rounded_down(parts: Parts, grid: Array) -> Array:
    columns, group = parts.codes.shape[1], parts.dialect.group
    return grid[:, np.minimum(np.arange(columns) // group, max(columns // group - 1, 0))]


def _groups_start_with_rows(parts: Parts, grid: Array) -> Array:
    row, column = np.indices(parts.codes.shape)
    group = parts.dialect.group
    each: Array = grid.take(row * parts.codes.shape[1] // group + column // group)
    return each


def _partial_group_dropped(parts: Parts, grid: Array) -> Array:
    columns = parts.codes.shape[1]
    return np.where(np.arange(columns) < columns - columns % parts.dialect.group, spread(parts, grid), 0)


def _fitted_to_whole_groups(values: Array, dialect: FormatTraits, divide: Divide) -> Parts:
    columns = values.shape[1]
    return fit(np.where(np.arange(columns) < columns - columns % dialect.group, values, 0), dialect, divide)


def _partial_groups() -> Iterator[Specimen]:
    name, formats = "a last partial group or tile is read whole", (NBITS, NBITS_ZP, "FP8_BLOCK128")
    whole = partial(Specimen, "ragged-edge", name, formats=formats, shown_by="edge/")
    yield whole("decode", calling(_store_whole_groups))
    yield whole("matmul", calling(_multiply_whole_groups, _read_whole_groups))
    ragged = partial(Variant, "ragged-edge", shown_by="edge/")
    yield from ragged("a tile's size comes from the shapes", Engine(spread=_sizes_from_shapes)).readers("FP8_BLOCK128")
    yield from ragged("a partial group joins the one before", Engine(spread=_groups_rounded_down)).readers(V2)
    dropped = Variant("dropped-blocks", "a partial group is left out", Engine(spread=_partial_group_dropped), "edge/")
    yield from dropped.readers(NBITS)
    yield from ragged("each row starts a group", Engine(spread=_groups_start_with_rows)).readers(NF4)
    yield ragged("a partial group is not measured", Engine(fit=_fitted_to_whole_groups)).quantizer(NBITS, V2)


def _padding() -> Iterator[Specimen]:
    ragged = partial(Variant, "ragged-edge", shown_by="edge/")
    engine = Engine(reads=Conventions(split_codes=_without_line_padding))
    yield from ragged("the padding of a row of codes is forgotten", engine).readers(NBITS, V2)
    engine = Engine(reads=Conventions(split_zeros=_without_line_padding))
    variant = ragged("the padding of a row of zero points is forgotten", engine)
    yield from variant.readers(NBITS_ZP, CT_ZP)
    yield variant.translator(NBITS_ZP, to=V2)
    name, how = "the padding of a row of tiles is forgotten", Conventions(swizzle=_unpadded_tile_rows)
    yield Variant("ragged-edge", name, Engine(reads=how)).kernel("MODELOPT_NVFP4", layout=SWIZZLED)
    yield Variant("ragged-edge", name, Engine(writes=how)).mover("MLX_MXFP4", layout=SWIZZLED)


def specimens() -> Iterator[Specimen]:
    yield from _partial_groups()
    yield from _padding()
    variant = Variant(
        "nan-from-zeros", "an all-zero tile is quantized to 0 / 0", Engine(divide=np.divide), "zero|blank"
    )
    yield variant.quantizer(*FP8, "MODELOPT_NVFP4")

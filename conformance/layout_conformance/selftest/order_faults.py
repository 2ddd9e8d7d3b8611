"""Subjects that read or write right blocks in a wrong order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..subjects.base import Weight
from .engine import (
    FORMATS,
    INPUT_BLOCK_MAJOR,
    QUANTIZED,
    ROW_MAJOR,
    convert,
    grid,
    matmul,
    matrix,
    read,
    sizes,
    transposed,
)
from .specimen import HONEST, Specimen, calling, readers

_NATIVE = {"layout": INPUT_BLOCK_MAJOR}
_IN_4X4 = ("Q4_0", "Q8_0", "IQ4_NL", "MXFP4")
_IN_8X8 = ("Q4_0", "Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4")


def _read_as(layout: str, weight: Weight) -> Array:
    return read(replace(weight, layout=layout))


def _row_major_fallback(weight: Weight, x: Array) -> Array:
    return matmul(replace(weight, layout=ROW_MAJOR) if len(x) == 1 else weight, x)


def tiled(rows: int, width: int, weight: Weight) -> Bytes:
    """ggml's tiles of a format whose block is a scale and then its codes."""
    size = sizes(weight.format)[1]
    blocks = weight.data.reshape(-1, rows, grid(weight)[1], size).swapaxes(1, 2).reshape(-1, rows, size)
    scales, codes = np.split(blocks, [size % 16], axis=2)
    codes = codes.reshape(len(blocks), rows, -1, width).swapaxes(1, 2)
    if weight.format == "Q4_0":
        codes = codes ^ np.uint8(0x88)
    return np.hstack([scales.reshape(len(blocks), -1), codes.reshape(len(blocks), -1)]).reshape(-1)


def _moved_again(weight: Weight) -> Bytes:
    return transposed(weight.data, *grid(weight))


def _grid_from_ne(weight: Weight) -> tuple[int, int]:
    """Where `ne` cannot be a shape, the subject notices and swaps it."""
    (out, in_), elements = weight.shape, sizes(weight.format)[0]
    return grid(weight) if out % elements else (in_, out // elements)


def _convert_on_grid(taken: Callable[[Weight], tuple[int, int]], weight: Weight) -> Bytes:
    return transposed(weight.data, *taken(weight))


def _read_on_grid(taken: Callable[[Weight], tuple[int, int]], weight: Weight) -> Array:
    return matrix(weight, transposed(weight.data, *taken(weight)[::-1]))


def _rows_exchanged(weight: Weight) -> Array:
    values = read(weight)
    values[1:3] = values[1:3][::-1].copy()
    return values


def _blocks_reversed(weight: Weight) -> Bytes:
    return convert(replace(weight, data=weight.data.reshape(*grid(weight), -1)[:, ::-1].reshape(-1)))


def _tile_repeated(weight: Weight) -> Array:
    values = read(weight)
    values[8:16] = values[: len(values[8:16])]
    return values


def _wrong_layouts() -> Iterator[Specimen]:
    fault, row_major = "wrong-layout", partial(_read_as, ROW_MAJOR)
    yield from readers(fault, "reads kernel order as row-major", row_major, declares=_NATIVE)
    yield from readers(fault, "reads row-major as kernel order", partial(_read_as, INPUT_BLOCK_MAJOR))
    yield from readers(fault, "reads tiles as row-major", row_major, _IN_8X8, declares={"layout": "GGML_8X8"})
    yield Specimen(
        fault,
        "a batch-1 fallback is row-major",
        "matmul",
        calling(_row_major_fallback),
        declares=_NATIVE,
        shown_by="/b1$",
    )
    yield Specimen(fault, "relabels and moves nothing", "convert", calling(lambda w: w.data), declares=_NATIVE)
    yield Specimen(
        fault,
        "leaves kernel order as it is",
        "convert",
        calling(lambda w: w.data),
        declares={"source_layout": INPUT_BLOCK_MAJOR},
    )
    yield Specimen(fault, "writes kernel order for tiles", "convert", calling(convert), _IN_4X4, {"layout": "GGML_4X4"})
    yield Specimen(
        fault, "interleaves by 8, not 4", "convert", calling(partial(tiled, 4, 8)), _IN_4X4[:2], {"layout": "GGML_4X4"}
    )


def _pairs() -> Iterator[Specimen]:
    packer = Specimen("permuted-twice", "the consumer moves them too", "convert", calling(convert), declares=_NATIVE)
    for consumer in readers("wrong-layout", "", partial(_read_as, ROW_MAJOR), declares=_NATIVE):
        yield replace(packer, variant=f"the {consumer.role} moves them too", feeds=consumer, shown_by="pair/")
    for consumer in readers(HONEST, "", read):
        variant = f"feeds a row-major {consumer.role}"
        yield replace(packer, fault="layout-mismatch", variant=variant, feeds=consumer, shown_by="feeds/|pair/")
    twice = calling(lambda weight: transposed(convert(weight), *grid(weight)))
    yield replace(packer, variant="moves them twice", open=twice)
    again = {"source_layout": INPUT_BLOCK_MAJOR, **_NATIVE}
    yield replace(packer, variant="moves what is already moved", open=calling(_moved_again), declares=again)


def _swapped_grids() -> Iterator[Specimen]:
    variants: dict[str, tuple[Callable[[Weight], tuple[int, int]], tuple[str, ...], str]] = {
        "rows and blocks exchanged": (lambda weight: grid(weight)[::-1], FORMATS, ""),
        "grid taken from ne": (_grid_from_ne, QUANTIZED, "/(64x96|128x192|256x384|512x768)"),
    }
    for variant, (taken, formats, first) in variants.items():
        rest: dict[str, Any] = {"formats": formats, "declares": _NATIVE, "shown_by": first}
        yield Specimen("swapped-grid", variant, "convert", calling(partial(_convert_on_grid, taken)), **rest)
        yield from readers("swapped-grid", variant, partial(_read_on_grid, taken), **rest)


def _moved_as_fp16(weight: Weight) -> Bytes:
    """A copy of floats may rewrite every NaN as the usual one."""
    words = convert(weight).view(np.float16)
    return np.where(np.isnan(words), np.float16(np.nan), words).view(np.uint8)


def specimens() -> Iterator[Specimen]:
    yield from _wrong_layouts()
    yield from _pairs()
    yield from _swapped_grids()
    yield from readers("misplaced-rows", "rows 1 and 2 exchanged", _rows_exchanged)
    yield from readers("misplaced-rows", "rows 8 to 15 repeat rows 0 to 7", _tile_repeated)
    reverses = calling(_blocks_reversed)
    yield Specimen("misplaced-blocks", "each row's blocks reversed", "convert", reverses, QUANTIZED, _NATIVE)
    yield Specimen("changed-bytes", "moved as fp16", "convert", calling(_moved_as_fp16), ("Q4_0", "Q4_K"), _NATIVE)

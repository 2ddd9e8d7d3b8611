"""Subjects whose loops over blocks, rows or batch rows miss some, or repeat some."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..subjects.base import Weight
from .engine import FLOATS, INPUT_BLOCK_MAJOR, convert, grid, multiply, read, sizes
from .specimen import Specimen, calling, readers

_NATIVE = {"layout": INPUT_BLOCK_MAJOR}


def _whole(count: int, step: int) -> int:
    return count - count % step


# By variant: how many elements of a row are used, given its length and a block's; and the cases to run first.
_COLUMNS_USED: dict[str, tuple[Callable[[int, int], int], str]] = {
    "an odd last block": (lambda in_, block: _whole(in_, 2 * block), ""),
    "what is left after eight at a time": (lambda in_, block: _whole(in_, 8 * block) or in_, "/[137]x"),
    "whatever is past 8192 elements": (lambda in_, _: min(in_, 8192), "x11008"),
}
# By variant: how many rows are written, given the shape; and the cases to run first.
_ROWS_WRITTEN: dict[str, tuple[Callable[[int, int], int], str]] = {
    "what is left after four at a time": (lambda out, _: _whole(out, 4), "/[37]x"),
    "the last out % 64 of long rows": (lambda out, in_: _whole(out, 64) if in_ >= 1024 else out, r"/(67|96)x\d{4}"),
    "what eight threads do not share evenly": (lambda out, _: _whole(out, 8) if out >= 512 else out, "/515x"),
    "a row count held in int16": (lambda out, _: max(0, (out + 2**15) % 2**16 - 2**15), "/32771x"),
}


def _short_rows(used: Callable[[int, int], int], weight: Weight) -> Array:
    values = read(weight)
    values[:, used(weight.shape[1], 32 if weight.format in FLOATS else sizes(weight.format)[0]) :] = 0
    return values


def _few_rows(written: Callable[[int, int], int], weight: Weight) -> Array:
    values = read(weight)
    values[written(*weight.shape) :] = 0
    return values


def _convert_pairs_of_blocks(weight: Weight) -> Bytes:
    columns = convert(weight).reshape(grid(weight)[1], -1)
    columns[len(columns) // 2 * 2 :] = 0
    return columns


def _convert_fours_of_rows(weight: Weight) -> Bytes:
    blocks = convert(weight).reshape(*grid(weight)[::-1], -1)
    blocks[:, weight.shape[0] // 4 * 4 :] = 0
    return blocks


def _only_the_last(y: Array) -> None:
    y[:-1] = 0


def _leftovers_lost(y: Array) -> None:
    if len(y) > 16:
        y[len(y) // 4 * 4 :] = 0


def _leftovers_repeat(y: Array) -> None:
    if len(y) > 16:
        y[len(y) // 16 * 16 :] = y[: len(y) % 16]


def _all_get_the_first(y: Array) -> None:
    y[1:] = y[0]


def _stored_transposed(y: Array) -> None:
    y[...] = y.T.copy().reshape(y.shape)


def _biased(y: Array) -> None:
    y += 0.25


def _clipped_at_zero(y: Array) -> None:
    np.maximum(y, 0, out=y)


# By fault and variant: what happens to the right result.
_SPOILERS: dict[str, dict[str, Callable[[Array], None]]] = {
    "batch-rows": {
        "every row but the last zeroed": _only_the_last,
        "leftovers lost above batch 16": _leftovers_lost,
        "leftovers start again at row 0": _leftovers_repeat,
        "every row gets the first's result": _all_get_the_first,
        "stored as [out, batch]": _stored_transposed,
    },
    "not-linear": {"a bias left on": _biased, "a fused ReLU left on": _clipped_at_zero},
}


def _spoilt(spoil: Callable[[Array], None], values: Array, x: Array) -> Array:
    y = multiply(values, x)
    spoil(y)
    return y


def _overlapping_halves(weight: Weight) -> Array:
    """A row of more than two blocks is split in two, and both parts take the middle block."""
    values, unit = read(weight), 32 if weight.format in FLOATS else sizes(weight.format)[0]
    middle = weight.shape[1] // unit // 2 * unit
    values[:, middle : middle + unit] *= 2 if weight.shape[1] > 2 * unit else 1
    return values


def _sum_not_reset(weight: Weight) -> Array:
    """Rows go in pairs, and the second starts from the first's sum."""
    values = read(weight)
    values[1::2] += values[: len(values) // 2 * 2 : 2]
    return values


def _nan_row(weight: Weight) -> Array:
    values = read(weight)
    values[2:3] = np.nan
    return values


def specimens() -> Iterator[Specimen]:
    for variant, (used, first) in _COLUMNS_USED.items():
        yield from readers("dropped-blocks", variant, partial(_short_rows, used), declares=_NATIVE, shown_by=first)
    yield Specimen(
        "dropped-blocks", "an odd last block", "convert", calling(_convert_pairs_of_blocks), declares=_NATIVE
    )
    for variant, (written, first) in _ROWS_WRITTEN.items():
        yield from readers("unwritten-rows", variant, partial(_few_rows, written), shown_by=first)
    variant, (_, first) = next(iter(_ROWS_WRITTEN.items()))
    yield Specimen(
        "unwritten-rows", variant, "convert", calling(_convert_fours_of_rows), declares=_NATIVE, shown_by=first
    )
    yield Specimen(
        "double-counted", "the parts of a split row overlap", "matmul", calling(multiply, _overlapping_halves)
    )
    yield Specimen("accumulates", "a sum is not reset between two rows", "matmul", calling(multiply, _sum_not_reset))
    yield from readers("not-finite", "a row is written as NaN", _nan_row)
    for fault, variants in _SPOILERS.items():
        for variant, spoil in variants.items():
            first = "/b(17|31|33)" if "leftovers" in variant else ""
            yield Specimen(fault, variant, "matmul", calling(partial(_spoilt, spoil), read), shown_by=first)

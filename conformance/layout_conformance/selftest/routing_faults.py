"""Lookups and kernels for experts: honest ones, and ones that use another row or expert than they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from ..subjects.base import Stack, Weight
from . import engine
from .engine import INPUT_BLOCK_MAJOR, ROW_MAJOR, Read
from .specimen import HONEST, Specimen, calling
from .tensor_engine import Engine
from .tensor_parts import AWQ, MLX, NVFP4, V2

_BLOCKS = ("F16", "Q4_0", "Q5_K", "MXFP4")
_TENSORS = (V2, AWQ, MLX, *NVFP4, "FP8_TENSOR")
_FORMATS = (*_BLOCKS, *_TENSORS)
_OWN_CASES = "rows/|routed/|twice/|crowded/|many/"

Ids = Callable[[Array], Array]
Matrices = Callable[[Stack], Sequence[Array]]


def read(weight: Weight) -> Array:
    return Engine().read(weight) if weight.tensors else engine.read(weight)


def _same(ids: Array) -> Array:
    return ids


def _lookup(matrix: Array, rows: Array, ids: Ids = _same) -> Array:
    return np.asarray(matrix[ids(rows) % len(matrix)])


def _each_row_once(matrix: Array, rows: Array) -> Array:
    found, (unique, places) = np.zeros((len(rows), matrix.shape[1])), np.unique(rows, return_index=True)
    found[places] = matrix[unique]
    return found


def _without_the_tensors_scale(weight: Weight) -> Array:
    *_, (name, scale) = weight.tensors.items()
    return read(weight.holding({**weight.tensors, name: np.ones_like(scale)}))


def _lookups() -> Iterator[Specimen]:
    def specimen(
        fault: str,
        variant: str,
        look: Callable[..., Array],
        reader: Read = read,
        formats: Sequence[str] = _FORMATS,
        shown_by: str = _OWN_CASES,
        **declares: str,
    ) -> Specimen:
        return Specimen(fault, variant, "lookup", calling(look, reader), formats, declares, shown_by=shown_by)

    yield specimen(HONEST, "decodes, and then picks", _lookup)
    yield specimen(HONEST, "repacked", _lookup, formats=_BLOCKS[1:2], layout=INPUT_BLOCK_MAJOR)
    narrow_ids: dict[str, Ids] = {
        "ids in 16 bits": lambda rows: rows & 0xFFFF,
        "ids in 16 bits, signed": lambda rows: rows.astype(np.int16).astype(np.int32),
    }
    for variant, ids in narrow_ids.items():
        yield specimen("misplaced-rows", variant, partial(_lookup, ids=ids), shown_by="far-rows")
    wrong_ids: dict[str, Ids] = {
        "sorts the ids": np.sort,
        "takes the first rows": lambda rows: np.arange(len(rows)),
        "counts ids from 1": lambda rows: rows - 1,
    }
    for variant, ids in wrong_ids.items():
        yield specimen("misplaced-rows", variant, partial(_lookup, ids=ids))
    yield specimen("unwritten-rows", "serves a repeated id once", _each_row_once)
    yield specimen(
        "wrong-layout",
        "a repacked buffer read as canonical",
        _lookup,
        lambda weight: read(replace(weight, layout=ROW_MAJOR)),
        _BLOCKS,
        layout=INPUT_BLOCK_MAJOR,
    )
    yield specimen("global-scale", "the tensor's scale dropped", _lookup, _without_the_tensors_scale, NVFP4)


def _read_all(weights: Stack) -> list[Array]:
    return [read(weight) for weight in weights]


def _from_one_buffer(weights: Stack, stride: Callable[[int], int] = int) -> list[Array]:
    size = weights.data.size // len(weights)
    data = np.resize(weights.data, 2 * weights.data.size)
    return [read(replace(weights[0], data=data[index * stride(size) :][:size])) for index in range(len(weights))]


def _experts(matrices: Sequence[Array], x: Array, ids: Array, chosen: Ids = _same) -> Array:
    y, used = np.zeros((*ids.shape, len(matrices[0])), np.float32), chosen(ids) % len(matrices)
    for expert in np.unique(used):
        rows, choices = np.nonzero(used == expert)
        y[rows, choices] = x[rows] @ matrices[expert].T
    return y


def _changing(change: Callable[[Array, Array], Array]) -> Callable[[Sequence[Array], Array, Array], Array]:
    return lambda matrices, x, ids: change(_experts(matrices, x, ids), ids)


def _is_first_mention(ids: Array) -> Array:
    return np.asarray((ids[:, :, None] == ids[:, None, :]).argmax(axis=2) == np.arange(ids.shape[1]))


def _rank_in_expert(ids: Array) -> Array:
    return np.array([(ids.flat[:place] == each).sum() for place, each in enumerate(ids.flat)]).reshape(ids.shape)


def _left_sorted(y: Array, ids: Array) -> Array:
    return y.reshape(ids.size, -1)[np.argsort(ids, axis=None, kind="stable")].reshape(y.shape)


def _row_of_the_choice(matrices: Sequence[Array], x: Array, ids: Array) -> Array:
    return np.stack(
        [_experts(matrices, np.roll(x, -choice, axis=0), ids)[:, choice] for choice in range(ids.shape[1])], axis=1
    )


def _halves_as_alternating(weights: Stack) -> list[Array]:
    return [np.concatenate([matrix[0::2], matrix[1::2]]) for matrix in _read_all(weights)]


def _only_the_first_repacked(weights: Stack) -> list[Array]:
    return [read(weights[0]), *(read(replace(weight, layout=INPUT_BLOCK_MAJOR)) for weight in weights[1:])]


def _first_experts_scale(weights: Stack) -> list[Array]:
    name = [name for name in weights.tensors if "scale" in name][-1]
    return [read(weight.holding({**weight.tensors, name: weights.tensors[name][0]})) for weight in weights]


def _kernels() -> Iterator[Specimen]:
    def specimen(
        fault: str,
        variant: str,
        multiply: Callable[..., Array] = _experts,
        prepare: Matrices = _read_all,
        formats: Sequence[str] = _FORMATS,
        shown_by: str = _OWN_CASES,
    ) -> Specimen:
        return Specimen(fault, variant, "experts", calling(multiply, prepare), formats, shown_by=shown_by)

    yield specimen(HONEST, "expert by expert", formats=_TENSORS)
    yield specimen(HONEST, "from one stacked buffer", prepare=_from_one_buffer, formats=_BLOCKS)
    yield specimen("wrong-expert", "ids in a byte", partial(_experts, chosen=lambda ids: ids & 255), shown_by="many/")
    wrong_ids: dict[str, Ids] = {
        "every choice is the first": lambda ids: np.broadcast_to(ids[:, :1], ids.shape),
        "ids read as [k, batch]": lambda ids: ids.reshape(ids.shape[::-1]).T,
        "numbers only the experts in use": lambda ids: np.searchsorted(np.unique(ids), ids),
    }
    for variant, ids in wrong_ids.items():
        yield specimen("wrong-expert", variant, partial(_experts, chosen=ids))
    yield specimen("wrong-expert", "results left sorted by expert", _changing(_left_sorted))
    kept: dict[str, Ids] = {
        "only the first expert is done": lambda ids: ids == 0,
        "only the first choice is done": lambda ids: np.arange(ids.shape[1]) == np.zeros_like(ids),
        "a row's second mention is dropped": _is_first_mention,
    }
    for variant, is_done in kept.items():
        yield specimen("missed-experts", variant, _changing(partial(_only, is_done)))
    capped = partial(_only, lambda ids: (_rank_in_expert(ids) < 256) | (ids.shape[1] == 1))
    yield specimen("missed-experts", "an expert takes at most 256 rows", _changing(capped), shown_by="crowded/")
    yield specimen("batch-rows", "steps through x with the choice", _row_of_the_choice)
    yield specimen("misplaced-rows", "halves read as alternating rows", prepare=_halves_as_alternating)
    yield specimen("later-experts", "only the first is repacked", prepare=_only_the_first_repacked, formats=_BLOCKS)
    yield specimen(
        "later-experts",
        "a stride rounded up to 256 bytes",
        prepare=partial(_from_one_buffer, stride=lambda size: size + -size % 256),
        formats=("Q4_0", "MXFP4"),
    )
    yield specimen("later-experts", "all get the first one's scale", prepare=_first_experts_scale, formats=_TENSORS)


def _only(is_done: Ids, y: Array, ids: Array) -> Array:
    return np.where(is_done(ids)[:, :, None], y, 0)


def specimens() -> Iterator[Specimen]:
    yield from _lookups()
    yield from _kernels()

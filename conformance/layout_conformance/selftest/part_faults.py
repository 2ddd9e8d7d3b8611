"""Subjects that cut a weight into shards or join several: honest ones, and ones that take the wrong piece."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Arrays, Bytes

from ..subjects.base import Weight
from . import engine
from .engine import INPUT_BLOCK_MAJOR, ROW_MAJOR
from .specimen import HONEST, Specimen, calling
from .tensor_engine import Engine
from .tensor_parts import AWQ, CT_ZP, E4M3, MARLIN, MLX, NBITS_ZP, NVFP4, SWIZZLED, V1, V2, V2_ACT, Parts

_BLOCKS = ("F16", "Q4_0", "Q5_K", "IQ2_XS", "MXFP4")
_GROUPED = (V1, V2, AWQ, CT_ZP, MLX, NBITS_ZP, "HF_MXFP4")
_FORMATS = (*_BLOCKS, *_GROUPED, *NVFP4)
_TENSOR_WIDE = ("g_idx", "weight_scale_2", "weight_global_scale")
_ENGINE = Engine()

PackedResult = Bytes | Arrays
# Which of so many rows, blocks or groups a rank gets, from that count, the rank and the world's size.
Share = Callable[[int, int, int], Array]


def _share_rounded_down(count: int, rank: int, world: int) -> Array:
    return np.arange(rank * (count // world), (rank + 1) * (count // world))


def _share_with_rest(count: int, rank: int, world: int) -> Array:
    return np.array_split(np.arange(count), world)[rank]


def _equal_share(count: int, rank: int, world: int) -> Array:
    if count % world:
        raise ValueError(f"{count} cannot be cut in {world}")
    return _share_rounded_down(count, rank, world)


def _blocks(weight: Weight) -> Array:
    return engine.canonical(weight).reshape(*engine.grid(weight), -1)


def _in_layout(blocks: Array, layout: str) -> Bytes:
    return np.ascontiguousarray(blocks if layout == ROW_MAJOR else blocks.swapaxes(0, 1))


def _map_grids(parts: Sequence[Parts], change: Callable[..., Array], change_scales: Callable[..., Array]) -> Parts:
    """What is tensor-wide is the first part's."""
    first = parts[0]
    zeros = None if first.zeros is None else change_scales(*(each.zeros for each in parts))
    biases = {name: change_scales(*(each.rest[name] for each in parts)) for name in first.rest if name == "biases"}
    codes, scales = change(*(each.codes for each in parts)), change_scales(*(each.scales for each in parts))
    return replace(first, codes=codes, scales=scales, zeros=zeros, rest={**first.rest, **biases})


def shard(
    weight: Weight, axis: str, rank: int, world: int, share: Share = _equal_share, of_scales: Share | None = None
) -> PackedResult:
    along = int(axis == "in")

    def cut(chosen: Share, grid: Array) -> Array:
        return grid.take(chosen(grid.shape[along], rank, world), axis=along)

    if not weight.tensors:
        return _in_layout(cut(share, _blocks(weight)), weight.layout)
    parts = _map_grids([_ENGINE.unpack(weight)], partial(cut, share), partial(cut, of_scales or share))
    if "g_idx" in parts.rest:
        parts = replace(parts, rest={"g_idx": parts.rest["g_idx"][: parts.codes.shape[1]]})
    return _ENGINE.pack(parts, weight.layout)


def _guarded_shard(weight: Weight, axis: str, rank: int, world: int, counts_blocks: bool = True) -> PackedResult:
    block = weight.params.get("group") or engine.sizes(weight.format)[0]
    size = weight.shape[axis == "in"]
    if size % world or (counts_blocks and axis == "in" and size // world % block):
        raise ValueError(f"{size} cannot be cut in {world}")
    if weight.tensors and axis == "out" and weight.format == AWQ and size // world % 8:
        raise ValueError("a word holds 8 rows")
    return shard(weight, axis, rank, world, _share_with_rest)


def _flat_shard(weight: Weight, axis: str, rank: int, world: int) -> PackedResult:
    right = shard(weight, axis, rank, world)
    if not isinstance(right, dict):
        return np.asarray(weight.data.reshape(world, -1)[rank])
    flat = {name: array.reshape(-1) for name, array in weight.tensors.items()}
    cut = [name for name in flat if flat[name].size == world * right[name].size and name != "g_idx"]
    return right | {name: flat[name].reshape(world, *right[name].shape)[rank] for name in cut}


def _scales_left_whole(weight: Weight, axis: str, rank: int, world: int) -> PackedResult:
    return {**dict(shard(weight, axis, rank, world)), "scales": weight.tensors["scales"]}


def _last_rows_left_empty(weight: Weight, axis: str, rank: int, world: int) -> PackedResult:
    part = np.array(shard(weight, axis, rank, world))
    if axis == "out" and rank == world - 1:
        part[-1] = 0
    return part


def _nans_cleaned(weight: Weight, axis: str, rank: int, world: int) -> PackedResult:
    words = np.array(shard(weight, axis, rank, world)).reshape(-1).view(np.float16)
    return np.where(np.isnan(words), np.float16(0), words).view(np.uint8)


def _specimen(
    role: str,
    fault: str,
    variant: str,
    work: Callable[..., PackedResult],
    formats: Sequence[str] = _FORMATS,
    **declares: Any,
) -> Specimen:
    return Specimen(fault, variant, role, calling(work), formats, declares)


def _shards() -> Iterator[Specimen]:
    specimen = partial(_specimen, "shard")
    yield specimen(HONEST, "refuses bad cuts", _guarded_shard, guards=True)
    for layout, formats in ((INPUT_BLOCK_MAJOR, _BLOCKS), (MARLIN, (AWQ,)), (SWIZZLED, NVFP4)):
        yield specimen(HONEST, f"in {layout}", shard, formats, layout=layout)
    yield specimen(HONEST, "shares out the rest", partial(shard, share=_share_with_rest), _BLOCKS)
    yield specimen("uneven-cut", "rounds each part down", partial(shard, share=_share_rounded_down))
    shares: dict[str, Share] = {
        "every rank takes rank 0's": lambda count, _rank, world: _equal_share(count, 0, world),
        "ranks counted from the end": lambda count, rank, world: _equal_share(count, world - 1 - rank, world),
    }
    for variant, share in shares.items():
        yield specimen("wrong-part", variant, partial(shard, share=share))
    in_turns = partial(shard, share=lambda count, rank, world: world * _equal_share(count, 0, world) + rank)
    yield specimen(
        "wrong-part",
        "rows dealt out in turns",
        lambda weight, axis, *rest: (in_turns if axis == "out" else shard)(weight, axis, *rest),
    )
    short = partial(
        shard, share=lambda count, rank, world: _equal_share(count, rank, world)[: count - 1 - rank * (count // world)]
    )
    yield specimen(
        "wrong-part",
        "the last rank misses a row",
        lambda weight, axis, *rest: (short if axis == "out" else shard)(weight, axis, *rest),
        (*_BLOCKS, MLX, *NVFP4),
    )
    yield specimen(
        "unwritten-rows", "the last rank's last row is empty", _last_rows_left_empty, ("F16", "Q4_0", "Q5_K")
    )
    yield specimen("changed-bytes", "cleans NaNs out of fp16 words", _nans_cleaned, ("Q4_0", "Q5_K"))
    yield specimen("flat-buffer", "cuts the flat buffer", _flat_shard, (*_BLOCKS, V2, AWQ, MLX, *NVFP4))
    yield specimen("mismatched-tensors", "scales are left whole", _scales_left_whole, (V2, AWQ, MLX))
    yield specimen(
        "mismatched-tensors",
        "scales are rank 0's",
        partial(shard, of_scales=shares["every rank takes rank 0's"]),
        (*_GROUPED, *NVFP4),
    )
    yield specimen(
        "wrong-layout",
        "cuts repacked blocks as canonical",
        lambda weight, *rest: shard(replace(weight, layout=ROW_MAJOR), *rest),
        _BLOCKS,
        layout=INPUT_BLOCK_MAJOR,
    )
    yield specimen(
        "no-refusal",
        "cuts through a block",
        partial(_guarded_shard, counts_blocks=False),
        ("Q4_0", "Q5_K"),
        guards=True,
    )


def _stacked(*grids: Array) -> Array:
    return np.concatenate(grids)


def fuse(weights: Sequence[Weight], of_scales: Callable[..., Array] = _stacked) -> PackedResult:
    """Whatever is tensor-wide is taken from the first."""
    if not weights[0].tensors:
        return _in_layout(_stacked(*map(_blocks, weights)), weights[0].layout)
    if weights[0].format == "FP8_TENSOR":
        return {**weights[0].tensors, "weight": _stacked(*(each.tensors["weight"] for each in weights))}
    return _ENGINE.pack(_map_grids([_ENGINE.unpack(each) for each in weights], _stacked, of_scales), weights[0].layout)


def _tensor_wide(weight: Weight) -> bytes:
    return b"".join(
        array.tobytes()
        for name, array in weight.tensors.items()
        if name in _TENSOR_WIDE or (weight.format == "FP8_TENSOR" and name != "weight")
    )


def _or_else(otherwise: Callable[[Sequence[Weight]], PackedResult], weights: Sequence[Weight]) -> PackedResult:
    return fuse(weights) if len(set(map(_tensor_wide, weights))) == 1 else otherwise(weights)


def _refuse(_weights: Sequence[Weight]) -> PackedResult:
    raise ValueError("the parts differ in what holds for a whole tensor")


def _requantize(weights: Sequence[Weight]) -> PackedResult:
    return _ENGINE.quantize(_stacked(*map(_ENGINE.read, weights)), weights[0].format)


def _to_the_largest_scale(name: str, scale: str, weights: Sequence[Weight]) -> PackedResult:
    """Each part's E4M3 numbers make up for its tensor's scale."""
    largest = max((each.tensors[scale] for each in weights), key=lambda array: float(array.item()))
    rescaled = []
    for weight in weights:
        ratio = weight.tensors[scale].astype(np.float32) / largest.astype(np.float32)
        numbers = (weight.tensors[name].astype(np.float32) * ratio).astype(E4M3)
        rescaled.append(weight.holding({**weight.tensors, name: numbers, scale: largest}))
    return fuse(rescaled)


def _tile_by_tile(weights: Sequence[Weight]) -> PackedResult:
    joined = {name: _stacked(*(each.tensors[name] for each in weights)) for name in weights[0].tensors}
    return {**joined, "weight_scale_inv": joined["weight_scale_inv"][: math.ceil(len(joined["weight"]) / 128)]}


def _end_to_end(weights: Sequence[Weight]) -> PackedResult:
    right = dict(fuse(weights))
    flat = {name: np.concatenate([each.tensors[name] for each in weights], axis=None) for name in right}
    return right | {
        name: flat[name].reshape(array.shape) for name, array in right.items() if array.size == flat[name].size
    }


def _fusions() -> Iterator[Specimen]:
    specimen = partial(_specimen, "fuse")
    refusing = partial(_or_else, _refuse)
    yield specimen(HONEST, "refuses other scales", refusing, (*_FORMATS, V2_ACT, "FP8_TENSOR"))
    for layout, formats in ((INPUT_BLOCK_MAJOR, _BLOCKS), (MARLIN, (AWQ,)), (SWIZZLED, NVFP4)):
        yield specimen(HONEST, f"in {layout}", refusing, formats, layout=layout)
    yield specimen(HONEST, "requantizes", partial(_or_else, _requantize), (*NVFP4, "FP8_TENSOR"))
    for format, name, scale in (("FP8_TENSOR", "weight", "weight_scale"), (NVFP4[0], "weight_scale", "weight_scale_2")):
        yield specimen(HONEST, f"rescales `{name}`", partial(_to_the_largest_scale, name, scale), (format,))
    yield specimen(
        "part-order",
        "the smallest part arrives first",
        lambda weights: refusing(sorted(weights, key=lambda each: each.shape)),
    )
    yield specimen(
        "part-order", "the last two exchanged", lambda weights: refusing([*weights[:-2], *weights[-2:][::-1]])
    )
    yield specimen("wrong-part", "the last part is left out", lambda weights: refusing(weights[:2]))
    yield specimen(
        "mismatched-tensors",
        "scales in reverse order",
        partial(fuse, of_scales=lambda *grids: _stacked(*grids[::-1])),
        _GROUPED,
    )
    yield specimen("global-scale", "the first part's scale for all", fuse, (*NVFP4, "FP8_TENSOR"))
    yield specimen(
        "global-scale",
        "compares only two of the scales",
        lambda weights: refusing(weights[:2]) and fuse(weights),
        NVFP4,
    )
    yield specimen("ragged-edge", "joins partial tiles of scales", _tile_by_tile, ("FP8_BLOCK128",))
    yield specimen("group-index", "the first part's groups for all", fuse, (V2_ACT,))
    yield specimen("flat-buffer", "tensors end to end", _end_to_end, (V2, AWQ))
    yield specimen(
        "wrong-layout",
        "joins repacked blocks as canonical",
        lambda weights: fuse([replace(each, layout=ROW_MAJOR) for each in weights]),
        _BLOCKS,
        layout=INPUT_BLOCK_MAJOR,
    )


def specimens() -> Iterator[Specimen]:
    yield from _shards()
    yield from _fusions()

"""Codes, scales and groups of several tensors that end up in the wrong place, and results with the wrong tensors."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array, Arrays

from .specimen import Specimen
from .tensor_conventions import PLAIN, Conventions, swizzled_places
from .tensor_engine import Engine
from .tensor_parts import AWQ, CT, MARLIN, MLX, NBITS, NF4, SWIZZLED, V2, V2_ACT, Parts
from .tensor_roles import Variant
from .tensor_values import spread


def _linear_places(rows: int, columns: int) -> Array:
    return np.arange(rows * columns).reshape(rows, columns)


def _quarters_not_interleaved(rows: int, columns: int) -> Array:
    row, column = np.indices((rows, columns))
    places: Array = swizzled_places(rows, columns) // 512 * 512 + row % 128 * 4 + column % 4
    return places


def _scales_transposed(parts: Parts) -> Parts:
    return replace(parts, scales=parts.scales.T.reshape(parts.scales.shape))


def _without_g_idx(parts: Parts) -> Parts:
    return replace(parts, rest={})


def _g_idx_as_a_permutation(parts: Parts) -> Parts:
    """The groups of a kernel that sorts the columns, with the sort applied the wrong way round."""
    return replace(parts, rest={"g_idx": np.argsort(parts.rest["g_idx"], kind="stable") // parts.dialect.group})


def _groups_twice_as_long(parts: Parts, grid: Array) -> Array:
    return spread(replace(parts, dialect=replace(parts.dialect, group=2 * parts.dialect.group)), grid)


def _groups_in_turn(parts: Parts, grid: Array) -> Array:
    return grid[:, np.arange(parts.codes.shape[1]) % grid.shape[1]]


def _g_idx_left_out(tensors: Arrays) -> Arrays:
    return {name: tensor for name, tensor in tensors.items() if name != "g_idx"}


def _scales_widened(tensors: Arrays) -> Arrays:
    return {**tensors, "scales": tensors["scales"].astype(np.float32)}


def _scales_renamed(tensors: Arrays) -> Arrays:
    return {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}


def _codes_transposed(tensors: Arrays) -> Arrays:
    return {**tensors, "qweight": tensors["qweight"].T.copy()}


def _codes() -> Iterator[Specimen]:
    name, how = "plain nibble order under AWQ's name", Conventions(awq_codes=PLAIN, awq_zeros=PLAIN)
    variant = Variant("code-order", name, Engine(reads=how))
    yield from variant.readers(AWQ)
    yield variant.mover(AWQ, layout=MARLIN)
    yield variant.translator(AWQ, to=V2)
    variant = Variant("code-order", name, Engine(writes=how))
    yield variant.quantizer(AWQ)
    yield variant.translator(V2, to=AWQ)
    inverse = (0, 4, 1, 5, 2, 6, 3, 7)
    engine = Engine(reads=Conventions(awq_codes=inverse, awq_zeros=inverse))
    yield from Variant("code-order", "AWQ's order is applied, not undone", engine).readers(AWQ)
    name, how = "bitsandbytes' low nibble comes first", Conventions(bnb_nibbles=(0, 1))
    yield from Variant("code-order", name, Engine(reads=how)).readers(NF4)
    yield Variant("code-order", name, Engine(writes=how)).quantizer(NF4)


def _scales() -> Iterator[Specimen]:
    name, how = "swizzled scales are taken as linear", Conventions(swizzle=_linear_places)
    yield from Variant("wrong-layout", name, Engine(reads=how)).readers("MODELOPT_NVFP4", "MLX_MXFP8", layout=SWIZZLED)
    yield Variant("wrong-layout", name, Engine(reads=how)).mover("CT_NVFP4", source=SWIZZLED)
    yield Variant("wrong-layout", name, Engine(writes=how)).mover("HF_MXFP4", layout=SWIZZLED)
    name, how = "a tile's quarters are not interleaved", Conventions(swizzle=_quarters_not_interleaved)
    yield Variant("scale-order", name, Engine(reads=how)).kernel("CT_NVFP4", layout=SWIZZLED)
    yield Variant("scale-order", name, Engine(writes=how)).mover("MODELOPT_NVFP4", layout=SWIZZLED)
    name, how = "Marlin's are not permuted", Conventions(marlin_scales=PLAIN)
    yield Variant("scale-order", name, Engine(reads=how)).kernel(CT, layout=MARLIN)
    yield Variant("scale-order", name, Engine(writes=how)).mover(V2, layout=MARLIN)
    variant = Variant("scale-order", "their grid is read transposed", Engine(after_unpacking=_scales_transposed))
    yield from variant.readers(NBITS, "FP8_BLOCK128")
    yield variant.translator(AWQ, to=V2)


def _groups() -> Iterator[Specimen]:
    variant = Variant("group-index", "g_idx is ignored", Engine(after_unpacking=_without_g_idx))
    yield from variant.readers(V2_ACT)
    yield variant.requantizer(V2_ACT, to="INT8_CHANNEL")
    engine = Engine(after_unpacking=_g_idx_as_a_permutation)
    yield from Variant("group-index", "the sort of g_idx is applied the wrong way", engine).readers(V2_ACT)
    engine = Engine(spread=_groups_twice_as_long)
    yield from Variant("group-index", "groups are taken as twice their size", engine).readers(MLX, "CT_NVFP4")
    yield from Variant("group-index", "groups are tiled, not repeated", Engine(spread=_groups_in_turn)).readers(AWQ)


def _results() -> Iterator[Specimen]:
    variant = Variant("wrong-tensors", "g_idx is left out", Engine(after_packing=_g_idx_left_out))
    yield variant.quantizer(V2)
    yield variant.translator(AWQ, to=V2)
    variant = Variant("wrong-tensors", "scales are float32", Engine(after_packing=_scales_widened))
    yield variant.mover(AWQ, layout=MARLIN)
    yield variant.translator("Q4_0", to=MLX)
    variant = Variant("wrong-tensors", "scales have another name", Engine(after_packing=_scales_renamed))
    yield variant.quantizer("FP8_BLOCK128")
    yield Variant("wrong-tensors", "qweight is transposed", Engine(after_packing=_codes_transposed)).quantizer(V2)


def specimens() -> Iterator[Specimen]:
    yield from _codes()
    yield from _scales()
    yield from _groups()
    yield from _results()

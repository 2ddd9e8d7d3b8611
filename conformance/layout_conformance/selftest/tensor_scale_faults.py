"""Scales of several tensors that get the wrong value, and what scales them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from .specimen import Specimen
from .tensor_engine import Engine
from .tensor_parts import NF4_NESTED, NVFP4, Parts
from .tensor_roles import Variant
from .tensor_values import scale_values

_GLOBAL = ("weight_scale_2", "weight_global_scale")


def _global_inverted(parts: Parts) -> Parts:
    return replace(parts, rest={name: np.asarray(1 / parts.rest[name]) for name in _GLOBAL if name in parts.rest})


def _as_stored(parts: Parts) -> Array:
    return parts.scales.astype(np.float32)


def _exponents_moved(by: int, parts: Parts) -> Parts:
    return replace(parts, scales=(parts.scales.astype(np.int32) + by).clip(0, 254).astype(np.uint8))


def _with_bias(bias: int, parts: Parts) -> Array:
    scales: Array = np.ldexp(np.float32(1), parts.scales.astype(np.int32) - bias)
    return scales


def _without_nested_offset(parts: Parts) -> Parts:
    return replace(parts, rest={**parts.rest, "nested_offset": np.zeros((), np.float32)})


def _first_nested_scale(parts: Parts) -> Parts:
    outer = parts.rest["nested_absmax"]
    return replace(parts, rest={**parts.rest, "nested_absmax": np.full_like(outer, outer[0])})


def _reciprocals(parts: Parts) -> Array:
    scales = scale_values(parts)
    return 1 / np.where(scales, scales, np.inf)


def _global_scales() -> Iterator[Specimen]:
    name = "multiplies where it divides, or the reverse"
    variant = Variant("global-scale", name, Engine(after_unpacking=_global_inverted))
    yield from variant.readers(*NVFP4)
    yield variant.requantizer("CT_NVFP4", to="FP8_BLOCK128")
    yield Variant("global-scale", name, Engine(before_packing=_global_inverted)).quantizer(*NVFP4)
    yield from Variant("global-scale", "left out", Engine(scales=_as_stored)).readers("MODELOPT_NVFP4")
    yield from Variant("wrong-scale", "nested absmax is left encoded", Engine(scales=_as_stored)).readers(NF4_NESTED)
    engine = Engine(after_unpacking=_without_nested_offset)
    yield from Variant("global-scale", "the nested offset is left out", engine).readers(NF4_NESTED)
    engine = Engine(after_unpacking=_first_nested_scale)
    yield from Variant("global-scale", "the first nested scale serves for all", engine).readers(NF4_NESTED)


def _group_scales() -> Iterator[Specimen]:
    variant = Variant("wrong-scale", "E8M0 is taken as an integer", Engine(scales=_as_stored))
    yield from variant.readers("HF_MXFP4", "MLX_MXFP8")
    variant = Variant("wrong-scale", "E8M0 is read with a bias of 128", Engine(scales=partial(_with_bias, 128)))
    yield from variant.readers("MLX_MXFP4")
    engine = Engine(before_packing=partial(_exponents_moved, -1))
    variant = Variant("wrong-scale", "E8M0 is written with a bias of 126", engine)
    yield variant.quantizer("MLX_MXFP8")
    yield variant.translator("MXFP4", to="HF_MXFP4")
    yield from Variant("wrong-scale", "weight_scale_inv divides", Engine(scales=_reciprocals)).readers("FP8_BLOCK128")


def specimens() -> Iterator[Specimen]:
    yield from _global_scales()
    yield from _group_scales()

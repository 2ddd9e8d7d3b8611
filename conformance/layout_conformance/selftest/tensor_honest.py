"""Right subjects for the formats of several tensors, in every role and each class of arithmetic."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.accuracy import Accuracy

from ..subjects.base import Weight
from .engine import multiply, through
from .specimen import HONEST, Specimen, calling
from .tensor_engine import Engine
from .tensor_parts import (
    AWQ,
    CT,
    CT_ZP,
    IN_FOLDERS,
    MARLIN,
    MLX,
    MX,
    NBITS_ZP,
    NF4,
    NVFP4,
    SWIZZLED,
    TENSOR_FORMATS,
    V1,
    V2,
    V2_ACT,
    filled_out,
)
from .tensor_roles import Variant

_ENGINE = Engine()
_HELD_BY = {MARLIN: (V1, V2, AWQ, CT, CT_ZP), SWIZZLED: (*MX, *NVFP4)}


def _read_narrow(narrow: type[np.generic], weight: Weight) -> Array:
    """`q·s − z·s`, with the scale, both products and their difference in the narrow type."""
    parts, round = _ENGINE.unpack(weight), partial(through, narrow)
    scales = round(_ENGINE.scales(parts))
    offsets = round(parts.rest["biases"] if "biases" in parts.rest else -_ENGINE.zeros(parts) * scales)
    products = round(round(_ENGINE.codes(parts)) * _ENGINE.spread(parts, scales))
    return round(products + _ENGINE.spread(parts, offsets))


def _multiply_narrow(narrow: type[np.generic], values: Array, x: Array) -> Array:
    return through(narrow, multiply(values, through(narrow, x)))


def _multiply_int8(run: int | None, values: Array, x: Array) -> Array:
    length = run or x.shape[1]
    runs = filled_out(x, 1, length).reshape(len(x), -1, length)
    step = np.abs(runs).max(axis=2, keepdims=True) / 127
    rounded = np.rint(runs / np.where(step, step, 1)) * step
    return multiply(values, rounded.reshape(len(x), -1)[:, : x.shape[1]])


def _readers() -> Iterator[Specimen]:
    plain = Variant(HONEST, "tensors in f32", _ENGINE)
    yield plain.decoder(*TENSOR_FORMATS)
    yield plain.kernel(*TENSOR_FORMATS)
    yield plain.loader(*IN_FOLDERS)
    # The further shapes of `standard` are there for loops, not rounding.
    kernel = partial(Specimen, HONEST, role="matmul", formats=TENSOR_FORMATS, level="quick")
    for precision, narrow in (("f16", np.float16), ("bf16", ml_dtypes.bfloat16)):
        subject = calling(partial(_multiply_narrow, narrow), partial(_read_narrow, narrow))
        yield kernel(f"tensors in {precision}", open=subject, declares={"accuracy": Accuracy(precision)})
    for variant, run in (("tensors, int8 activations by block", 32), ("tensors, int8 activations by row", None)):
        yield kernel(variant, open=calling(partial(_multiply_int8, run), _ENGINE.read))


def _writers() -> Iterator[Specimen]:
    plain = Variant(HONEST, "plain", _ENGINE)
    yield plain.quantizer(*TENSOR_FORMATS)
    for layout, formats in _HELD_BY.items():
        kernel = replace(plain, name=layout, level="quick").kernel(*formats, layout=layout)
        yield kernel
        yield replace(plain.mover(*formats, layout=layout), feeds=kernel)
        yield replace(plain, level="quick").mover(*formats, source=layout)
    yield replace(plain.translator("Q4_0", to=MLX), feeds=plain.kernel(MLX))
    yield plain.translator(AWQ, CT, V1, NBITS_ZP, to=V2)
    yield plain.translator(AWQ, to=V1)
    yield plain.translator(V2, to=AWQ)
    yield plain.translator("MXFP4", "MLX_MXFP4", to="HF_MXFP4")
    yield plain.requantizer(AWQ, NF4, to=MLX)
    yield plain.requantizer(V2_ACT, to="INT8_CHANNEL")
    yield plain.requantizer("CT_NVFP4", to="FP8_BLOCK128")


def specimens() -> Iterator[Specimen]:
    yield from _readers()
    yield from _writers()

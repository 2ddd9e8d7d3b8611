"""Right subjects, of each class of arithmetic that the tolerances are meant to admit."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.accuracy import Accuracy, Stages

from ..subjects.base import Subject, Weight
from ..subjects.spec import SubjectSpec
from .engine import INPUT_BLOCK_MAJOR, QUANTIZED, convert, guard, matmul, multiply, read, through
from .order_faults import tiled
from .specimen import HONEST, Specimen, calling, in_process
from .state_faults import by_address

_INEXACT_IN_FP16 = ("F32", "Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ2_XS")

Round = Callable[[Array], Array]


_fp16, _bf16 = partial(through, np.float16), partial(through, ml_dtypes.bfloat16)


def _int8(run: int | None, x: Array) -> Array:
    runs = x.reshape(-1, run or x.shape[1])
    step = np.abs(runs).max(axis=1, keepdims=True) / 127
    rounded: Array = np.rint(runs / np.where(step, step, 1)) * (_fp16(step) if run else step)
    return rounded.reshape(x.shape)


def _asymmetric_int8(x: Array) -> Array:
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    step = np.where(high > low, (high - low) / 255, 1)
    zero = np.rint(-low / step)
    rounded: Array = (np.clip(np.rint(x / step) + zero, 0, 255) - zero) * step
    return rounded


def _fp8(x: Array) -> Array:
    """E4M3, with each row scaled to its largest value of 448."""
    peak = np.abs(x).max(axis=1, keepdims=True)
    scale = np.where(peak, peak / 448, 1)
    rounded: Array = through(ml_dtypes.float8_e4m3fn, x / scale) * scale
    return rounded


def _rounding_x(round: Round, values: Array, x: Array) -> Array:
    return multiply(values, round(x))


def _rounding_all(round: Round, values: Array, x: Array) -> Array:
    """Operands and result are narrow, and the sum is float32, as on tensor cores."""
    return round(multiply(values, round(x)))


def _rounded(round: Round, weight: Weight) -> Array:
    return round(read(weight))


def undeclared() -> Iterator[Specimen]:
    """Some of the same roundings, with no declaration."""
    fault = partial(Specimen, "undeclared-rounding", level="quick", shown_by="wide/|between/")
    yield fault("weights pass through fp16", "matmul", calling(multiply, partial(_rounded, _fp16)), _INEXACT_IN_FP16)
    yield fault("results are bf16", "matmul", calling(lambda values, x: _bf16(multiply(values, x)), read))
    yield fault("activations are fp8", "matmul", calling(partial(_rounding_x, _fp8), read))


def _cache_that_holds_its_keys(spec: SubjectSpec) -> Subject:
    cache: dict[Hashable, tuple[Weight, Array]] = {}

    def kernel(weight: Weight, x: Array) -> Array:
        key = by_address(guard(weight))
        if key not in cache:
            if len(cache) == 64:
                del cache[next(iter(cache))]
            cache[key] = weight, read(weight)
        return multiply(cache[key][1], x)

    return in_process(spec, kernel)


def specimens() -> Iterator[Specimen]:
    honest, native = partial(Specimen, HONEST), {"layout": INPUT_BLOCK_MAJOR, "guards": True}
    yield honest("f32, with guards and a cache", "matmul", _cache_that_holds_its_keys, declares=native)
    fed = honest("f32", "matmul", calling(matmul), declares=native)
    yield honest("to kernel order", "convert", calling(convert, guard), declares=native, feeds=fed)
    yield honest("to tiles", "convert", calling(partial(tiled, 4, 8)), ("Q4_0", "Q8_0"), {"layout": "GGML_4X8"})
    honest = partial(honest, level="quick")  # the further shapes of `standard` are there for loops, not rounding
    yield honest("f32", "decode", calling(read))
    for variant, run in (("int8 activations by block", 32), ("int8 activations by row", None)):
        yield honest(variant, "matmul", calling(partial(_rounding_x, partial(_int8, run)), read), QUANTIZED)
    for precision, round in (("f16", _fp16), ("bf16", _bf16)):
        declares, prepare = {"accuracy": Accuracy(precision)}, partial(_rounded, round)
        yield honest(precision, "matmul", calling(partial(_rounding_all, round), prepare), declares=declares)
        yield honest(precision, "decode", calling(prepare), declares=declares)
    declares = {"accuracy": Accuracy(Stages(weights="f16", output="bf16"))}
    prepare = partial(_rounded, lambda values: _bf16(_fp16(values)))
    yield honest(
        "f16 weights, bf16 result", "matmul", calling(partial(_rounding_all, _bf16), prepare), declares=declares
    )
    for variant, round_x in (("asymmetric int8 activations", _asymmetric_int8), ("fp8 activations", _fp8)):
        declares = {"accuracy": Accuracy(approximate=True)}
        yield honest(variant, "matmul", calling(partial(_rounding_x, round_x), read), declares=declares)

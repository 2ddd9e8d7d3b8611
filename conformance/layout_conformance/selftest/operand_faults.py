"""Kernels whose activations are in a declared format, or that take a calibrated scale or a bias."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.scope import Limits

from .rounded_x import X_FORMATS, Kernel, to_nearest
from .specimen import HONEST, Specimen, calling


def _rounded_up(peaks: Array, top: float) -> Array:
    return np.asarray(np.exp2(np.ceil(np.log2(peaks / top))))


def _transposed(scales: Array) -> Array:
    return scales.T.reshape(scales.shape)


def _of_the_tile(scales: Array) -> Array:
    """A token's place in its tile of four is taken for its place in the batch."""
    return scales.take(np.arange(len(scales)) % 4, axis=0)


def _with_leaked_mantissas(scales: Array) -> Array:
    """Four exponents are shifted into a word, and each one's mantissa falls on the exponent before it."""
    bits = scales.view(np.uint32)
    leaked = np.pad(bits[:, 1:] >> 15 & 0xFF, ((0, 0), (0, 1)))
    return np.asarray(((bits >> 23 | leaked) << 23).astype(np.uint32).view(np.float32))


def _toward_zero(ideal: Array, dtype: str) -> Array:
    if dtype == "int8":
        return np.asarray(np.trunc(ideal))
    return to_nearest((ideal.astype(np.float32).view(np.uint32) & 0xFFF00000).view(np.float32), dtype)


def _remembering() -> Callable[[Array], Array]:
    """Gives the scales of the last call of the same shape."""
    last: dict[tuple[int, ...], Array] = {}

    def stale(scales: Array) -> Array:
        earlier = last.get(scales.shape, scales)
        last[scales.shape] = scales
        return earlier

    return stale


def _kernels() -> Iterator[tuple[str, str, Kernel, dict[str, Any]]]:
    """The fault, the variant, the kernel, and the keys that it declares besides `activations`."""
    fp8 = Kernel("FP8_G128_F32")
    calibrated = {"input_scale": True}
    biased = {"bias": True}
    for format in X_FORMATS:
        yield HONEST, f"activations in {format}", Kernel(format), {}
    yield HONEST, "MXFP4 with exponents rounded up", Kernel("CT_MXFP4", _rounded_up), {}
    for format in ("FP8_TENSOR_F32", "INT8_TENSOR_F32", "MODELOPT_NVFP4"):
        yield HONEST, f"{format} with a calibrated scale and a bias", Kernel(format), calibrated | biased
    changes: dict[str, Callable[[Array], Array]] = {
        "scales transposed": _transposed,
        "scales indexed within a tile": _of_the_tile,
        "the next group's scale": lambda scales: np.roll(scales, -1, axis=1),
        "mantissas leak into packed exponents": _with_leaked_mantissas,
        "scales left out": np.ones_like,
    }
    for variant, change in changes.items():
        yield "activation-scale", variant, replace(fp8, used_scales=change), {}
    yield "activation-scale", "MXFP4's scales transposed", Kernel("CT_MXFP4", used_scales=_transposed), {}
    yield "stale-activations", "the scales of the call before", replace(fp8, used_scales=_remembering()), {}
    for format in ("FP8_G128_F32", "CT_MXFP4"):
        floored = Kernel(format, found_scales=lambda scales: np.maximum(scales, 2.0**-7))
        yield "activation-range", f"a floor on the scale of {format}", floored, {}
    for format in ("FP8_G128_F32", "INT8_G32_F32"):
        yield "activation-rounding", f"{format} cut toward zero", Kernel(format, cast=_toward_zero), {}
    static = Kernel("FP8_TENSOR_F32")
    yield "input-scale", "lost", replace(static, used_scales=np.ones_like), calibrated
    yield "input-scale", "applied twice", replace(static, used_scales=np.square), calibrated
    for variant, add in {
        "lost": lambda y, _bias: y,
        "added by both parts of a split row": lambda y, bias: y + 2 * bias,
        "indexed within a tile": lambda y, bias: y + np.resize(bias[:8], len(bias)),
        "only for the first token": lambda y, bias: y + bias * (np.arange(len(y)) == 0)[:, None],
    }.items():
        yield "wrong-bias", variant, replace(fp8, add=add), biased


def specimens() -> Iterator[Specimen]:
    for fault, variant, kernel, keys in _kernels():
        declares = {"accuracy": Accuracy(x_format=kernel.format), "limits": Limits(in_multiple=128), **keys}
        yield Specimen(fault, variant, "matmul", calling(kernel), ("Q4_0",), declares, level="quick")

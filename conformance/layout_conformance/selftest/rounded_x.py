"""Honest quantizers of activations, and a kernel that multiplies by their codes and scales, one step at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, dtype_named

from ..subjects.base import Weight
from .engine import read

# The type of the codes, the largest of them, and the columns that share a scale. None is the whole call.
_CODES = {
    "FP8_G128_F32": ("float8_e4m3fn", 448, 128),
    "INT8_G32_F32": ("int8", 127, 32),
    "CT_MXFP8": ("float8_e4m3fn", 448, 32),
    "CT_MXFP4": ("float4_e2m1fn", 6, 32),
    "MODELOPT_NVFP4": ("float4_e2m1fn", 6, 16),
    "FP8_TENSOR_F32": ("float8_e4m3fn", 448, None),
    "INT8_TENSOR_F32": ("int8", 127, None),
}
X_FORMATS = tuple(_CODES)


def to_nearest(ideal: Array, dtype: str) -> Array:
    return np.rint(ideal) if dtype == "int8" else ideal.astype(dtype_named(dtype)).astype(np.float32)


def by_the_standard(peaks: Array, top: float) -> Array:
    """The OCP's rule, under which a peak may be clipped."""
    return np.asarray(np.exp2(np.floor(np.log2(peaks)) - np.floor(np.log2(top))))


def _unchanged(values: Array) -> Array:
    return values


def _plus_bias(y: Array, bias: Array) -> Array:
    return np.asarray(y + bias)


@dataclass(frozen=True)
class Kernel:
    format: str  # of its activations
    power_of_two: Callable[[Array, float], Array] = by_the_standard
    found_scales: Callable[[Array], Array] = _unchanged  # `[tokens, groups]`, before the codes are made
    cast: Callable[[Array, str], Array] = to_nearest
    used_scales: Callable[[Array], Array] = _unchanged  # the same, as the product takes them
    add: Callable[[Array, Array], Array] = _plus_bias

    def quantize(self, x: Array, input_scale: float | None = None) -> tuple[Array, Array]:
        """The codes `[tokens, groups, columns]` and the scales `[tokens, groups]`."""
        dtype, top, group = _CODES[self.format]
        groups = np.pad(x, ((0, 0), (0, -x.shape[1] % (group or 1)))).reshape(len(x), -1, group or x.shape[1])
        peaks = np.maximum(np.abs(groups).max(axis=2), np.float32(1e-20))
        scales = peaks / top
        if group is None:
            scales = np.full_like(peaks, input_scale or scales.max())
        elif "MX" in self.format:
            scales = self.power_of_two(peaks, top)
        elif "NV" in self.format:
            outer = input_scale or scales.max() / 448
            scales = np.maximum(to_nearest(np.minimum(scales / outer, 448), "float8_e4m3fn"), 2.0**-6) * outer
        scales = self.found_scales(scales.astype(np.float32))
        return self.cast(np.clip(groups / scales[..., None], -top, top), dtype), scales

    def __call__(self, weight: Weight, x: Array, input_scale: float | None = None, bias: Array | None = None) -> Array:
        codes, scales = self.quantize(x, input_scale)
        rounded = (codes * self.used_scales(scales)[..., None]).reshape(len(x), -1)[:, : x.shape[1]]
        y: Array = rounded.astype(np.float32) @ read(weight).T
        return y if bias is None else self.add(y, bias)

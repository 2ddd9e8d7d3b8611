"""A plain quantizer for the formats of several tensors: a scale from each group's extremes, then the nearest codes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array

from .tensor_parts import E2M1, E4M3, FP8, MX, NVFP4, FormatTraits, Parts, filled_out
from .tensor_values import scale_values, spread, zero_values

Divide = Callable[[Array, Array], Array]

_NF4 = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)


def divide(values: Array, divisors: Array) -> Array:
    quotients: Array = values / np.where(divisors, divisors, 1)
    return quotients


def grouped(values: Array, dialect: FormatTraits) -> Array:
    """The grid of groups, with the values of each along a third axis."""
    if dialect.family == "FP8_TENSOR":
        return values.reshape(1, 1, -1)
    if dialect.family == "BNB_NF4":
        values = values.reshape(1, -1)
    height, width = 128 if dialect.family == "FP8_BLOCK128" else 1, dialect.group or values.shape[1]
    whole = filled_out(values, height, width)
    tiles = whole.reshape(len(whole) // height, height, -1, width).transpose(0, 2, 1, 3)
    return tiles.reshape(*tiles.shape[:2], -1)


def fit(values: Array, dialect: FormatTraits, divide: Divide) -> Parts:
    """Everything but the codes."""
    groups, family = grouped(values, dialect), dialect.family
    low, high = groups.min(axis=2), groups.max(axis=2)
    peaks, blank = np.maximum(np.abs(low), np.abs(high)), np.zeros(values.shape, np.uint8)
    if dialect.has_zeros:
        return Parts(dialect, blank, *_scales_and_zeros(np.minimum(low, 0), np.maximum(high, 0), dialect))
    if family == "MLX":
        scales = ((high - low) / dialect.top_code).astype(np.float16)
        return Parts(dialect, blank, scales, rest={"biases": low.astype(np.float16)})
    if family in MX:
        exponents = np.ceil(np.log2(np.maximum(peaks / (6 if dialect.bits == 4 else 448), 2.0**-127)))
        return Parts(dialect, blank, (exponents + 127).astype(np.uint8))
    if family in NVFP4:
        outer = np.array(peaks.max() / (6 * 448), np.float32)
        scales = divide(peaks / 6, outer).clip(0, 448).astype(E4M3)
        if family == "CT_NVFP4":
            return Parts(dialect, blank, scales, rest={"weight_global_scale": divide(np.ones(1, np.float32), outer)})
        return Parts(dialect, blank, scales, rest={"weight_scale_2": outer})
    if family == "BNB_NF4":
        return Parts(dialect, blank, peaks, rest={"quant_map": _NF4})
    scales = peaks / (448 if family in FP8 else dialect.middle_code - 1)
    return Parts(dialect, blank, scales.astype(np.float32 if family == "FP8_BLOCK128" else np.float16))


def _scales_and_zeros(low: Array, high: Array, dialect: FormatTraits) -> tuple[Array, Array]:
    scales = ((high - low) / dialect.top_code).astype(np.float16)
    zeros = np.rint(divide(-low, scales)).clip(0, dialect.top_code).astype(np.int32)
    if dialect.family == "GPTQ":  # it cannot store a zero point of 0, so such a group gives up a code
        scales = np.where(zeros, scales, (high / (dialect.top_code - 1)).astype(np.float16))
        zeros = np.maximum(zeros, 1)
    return scales, zeros


def with_codes(parts: Parts, values: Array, divide: Divide) -> Parts:
    dialect = parts.dialect
    if "biases" in parts.rest:
        values = values - spread(parts, parts.rest["biases"])
    ideal = divide(values, spread(parts, scale_values(parts)))
    if dialect.family in (*FP8, *MX, *NVFP4):
        small = ideal.clip(-6, 6).astype(E2M1) if dialect.bits == 4 else ideal.clip(-448, 448).astype(E4M3)
        return replace(parts, codes=small.view(np.uint8))
    if dialect.family == "INT8_CHANNEL":
        return replace(parts, codes=np.rint(ideal).clip(-127, 127).astype(np.int8).view(np.uint8))
    if dialect.family == "BNB_NF4":
        parts = replace(parts, codes=_nearest(_NF4, ideal))
        return _nested(parts) if dialect.options == "_NESTED" else parts
    codes = np.rint(ideal) + spread(parts, zero_values(parts))
    return replace(parts, codes=codes.clip(0, dialect.top_code).astype(np.uint8))


def _nearest(table: Array, ideal: Array) -> Array:
    return np.searchsorted((table[1:] + table[:-1]) / 2, ideal).astype(np.uint8)


def _dynamic_table() -> Array:
    """bitsandbytes' table for scales: seven decades, each with twice the entries of the one below."""
    sizes = [
        10.0 ** (decade - 6) * (0.1 + 0.9 * (entry + 0.5) / 2**decade)
        for decade in range(7)
        for entry in range(2**decade)
    ]
    return np.sort(np.array([0, 1, *sizes, *(-size for size in sizes)], np.float32))


def _nested(parts: Parts) -> Parts:
    """As in bitsandbytes, the scales are rounded after the codes were made with them."""
    table, offset = _dynamic_table(), np.array(parts.scales.mean(), np.float32)
    runs = filled_out(parts.scales - offset, 1, 256).reshape(-1, 256)
    outer = np.abs(runs).max(axis=1)
    scales = _nearest(table, divide(runs, outer[:, None])).reshape(1, -1)[:, : parts.scales.size]
    rest = {**parts.rest, "nested_absmax": outer, "nested_quant_map": table, "nested_offset": offset}
    return replace(parts, scales=scales, rest=rest)

"""The numbers that the parts of a weight stand for."""

import numpy as np

from contract_fixtures.arrays import Array

from .tensor_parts import E2M1, E4M3, FP8, MX, NVFP4, Parts

_E2M1_VALUES: Array = np.arange(16, dtype=np.uint8).view(E2M1).astype(np.float32)
_E4M3_VALUES: Array = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)


def code_values(parts: Parts) -> Array:
    family = parts.dialect.family
    if family in (*FP8, *MX, *NVFP4):
        table = _E2M1_VALUES if parts.dialect.bits == 4 else _E4M3_VALUES
        return table[parts.codes]
    if family == "BNB_NF4":
        return parts.rest["quant_map"][parts.codes]
    if family == "INT8_CHANNEL":
        return parts.codes.view(np.int8).astype(np.float32)
    return parts.codes.astype(np.float32)


def zero_values(parts: Parts) -> Array:
    if parts.zeros is not None:
        return parts.zeros.astype(np.float32)
    is_offset = parts.dialect.family in ("CT", "NBITS")
    return np.full(parts.scales.shape, parts.dialect.middle_code if is_offset else 0, np.float32)


def scale_values(parts: Parts) -> Array:
    scales: Array = parts.scales.astype(np.float32)
    rest = parts.rest
    if parts.dialect.family in MX:
        scales = np.ldexp(np.float32(1), parts.scales.astype(np.int32) - 127)
    if "weight_scale_2" in rest:
        scales = scales * rest["weight_scale_2"]
    if "weight_global_scale" in rest:
        scales = scales / rest["weight_global_scale"]
    if "nested_absmax" in rest:
        outer = rest["nested_absmax"].repeat(256)[: scales.size]
        scales = rest["nested_quant_map"][parts.scales] * outer + rest["nested_offset"]
    return scales


def spread(parts: Parts, grid: Array) -> Array:
    """From a number for each group to one for each element."""
    dialect, (rows, columns) = parts.dialect, parts.codes.shape
    if "g_idx" in parts.rest:
        return grid[:, parts.rest["g_idx"]]
    if dialect.family == "BNB_NF4":
        return grid.repeat(dialect.group)[: rows * columns].reshape(rows, columns)
    if dialect.family == "FP8_BLOCK128":
        grid = grid.repeat(128, axis=0)[:rows]
    return np.broadcast_to(grid.repeat(dialect.group or columns, axis=1)[:, :columns], (rows, columns))

"""Each family's tensors, to and from the parts of a weight, with the shifts and indices written out."""

from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array, Arrays

from ..subjects.base import Weight
from .tensor_conventions import Conventions, join_lines, reordered, restored
from .tensor_parts import E4M3, MARLIN, SWIZZLED, FormatTraits, Parts, dialect_of, filled_out, up

# The families that store codes and scales row by row: the names of those two tensors, and the type of the first.
ROW_BY_ROW: dict[str, tuple[str, str, type[np.generic]]] = {
    "CT": ("weight_packed", "weight_scale", np.int32),
    "MLX": ("weight", "scales", np.uint32),
    "MLX_MXFP4": ("weight", "scales", np.uint32),
    "MLX_MXFP8": ("weight", "scales", np.uint32),
    "NBITS": ("B", "scales", np.uint8),
    "FP8_TENSOR": ("weight", "weight_scale", E4M3),
    "FP8_CHANNEL": ("weight", "weight_scale", E4M3),
    "FP8_BLOCK128": ("weight", "weight_scale_inv", E4M3),
    "INT8_CHANNEL": ("weight", "weight_scale", np.int8),
    "HF_MXFP4": ("blocks", "scales", np.uint8),
    "MODELOPT_NVFP4": ("weight", "weight_scale", np.uint8),
    "CT_NVFP4": ("weight_packed", "weight_scale", np.uint8),
}
# Marlin's 4-bit codes: these axes of `[r/64, r/16%4, r/8%2, r%8, c/16, c/8%2, c/2%4, c%2]`, slowest first.
_MARLIN_AXES = (4, 0, 3, 6, 1, 7, 2, 5)


def unpack(weight: Weight, how: Conventions) -> Parts:
    dialect = dialect_of(weight.format)
    if weight.layout == MARLIN:
        return _unpack_marlin(dialect, weight, how)
    if dialect.family in ROW_BY_ROW:
        return _unpack_rows(dialect, weight, how)
    if dialect.family == "AWQ":
        return _unpack_awq(dialect, weight, how)
    if dialect.family == "BNB_NF4":
        return _unpack_bnb(dialect, weight, how)
    return _unpack_gptq(dialect, weight, how)


def pack(parts: Parts, layout: str, how: Conventions) -> Arrays:
    if layout == MARLIN:
        return _pack_marlin(parts, how)
    if layout == SWIZZLED:
        return _pack_rows(replace(parts, scales=_swizzled(parts.scales, how)))
    if parts.dialect.family in ROW_BY_ROW:
        return _pack_rows(parts)
    if parts.dialect.family == "AWQ":
        return _pack_awq(parts, how)
    if parts.dialect.family == "BNB_NF4":
        return _pack_bnb(parts, how)
    return _pack_gptq(parts, how)


def _without(tensors: Arrays, *names: str) -> Arrays:
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def _unpack_gptq(dialect: FormatTraits, weight: Weight, how: Conventions) -> Parts:
    tensors, (rows, columns) = weight.tensors, weight.shape
    codes = how.split_codes(tensors["qweight"].T, dialect.bits, columns)
    stored = how.split_zeros(tensors["qzeros"], dialect.bits, rows).T
    zeros = stored.astype(np.int32) + how.zero_offset(dialect.family)
    return Parts(dialect, codes, tensors["scales"].T, zeros, {"g_idx": tensors["g_idx"]})


def _pack_gptq(parts: Parts, how: Conventions) -> Arrays:
    assert parts.zeros is not None
    dialect, columns = parts.dialect, np.arange(parts.codes.shape[1], dtype=np.int32)
    if dialect.family == "GPTQ" and not parts.zeros.all():
        raise ValueError("GPTQ v1 cannot store a zero point of 0")
    stored = parts.zeros.astype(np.int32) - how.zero_offset(dialect.family)
    return {
        "qweight": join_lines(parts.codes, dialect.bits, np.int32).T.copy(),
        "qzeros": join_lines(stored.T, dialect.bits, np.int32),
        "scales": parts.scales.T.copy(),
        "g_idx": parts.rest.get("g_idx", columns // dialect.group),
    }


def _unpack_awq(dialect: FormatTraits, weight: Weight, how: Conventions) -> Parts:
    tensors, rows = weight.tensors, weight.shape[0]
    codes = restored(how.split_codes(tensors["qweight"], 4, rows), how.awq_codes)
    zeros = restored(how.split_zeros(tensors["qzeros"], 4, rows), how.awq_zeros)
    return Parts(dialect, codes.T, tensors["scales"].T, zeros.T)


def _pack_awq(parts: Parts, how: Conventions) -> Arrays:
    assert parts.zeros is not None
    return {
        "qweight": join_lines(reordered(parts.codes.T, how.awq_codes), 4, np.int32),
        "qzeros": join_lines(reordered(parts.zeros.T, how.awq_zeros), 4, np.int32),
        "scales": parts.scales.T.copy(),
    }


def _unpack_bnb(dialect: FormatTraits, weight: Weight, how: Conventions) -> Parts:
    tensors, (rows, columns) = weight.tensors, weight.shape
    nibbles = restored(how.split_codes(tensors["weight"], 4, 2), how.bnb_nibbles)
    codes = nibbles.reshape(-1)[: rows * columns].reshape(rows, columns)
    return Parts(dialect, codes, tensors["absmax"].reshape(1, -1), rest=_without(tensors, "weight", "absmax"))


def _pack_bnb(parts: Parts, how: Conventions) -> Arrays:
    nibbles = reordered(filled_out(parts.codes.reshape(1, -1), 1, 2), how.bnb_nibbles)
    return {"weight": join_lines(nibbles, 4, np.uint8).reshape(-1, 1), "absmax": parts.scales[0], **parts.rest}


def _unpack_rows(dialect: FormatTraits, weight: Weight, how: Conventions) -> Parts:
    tensors, (rows, columns) = weight.tensors, weight.shape
    codes_name, scales_name, _ = ROW_BY_ROW[dialect.family]
    groups = up(columns, dialect.group or columns)
    scales = tensors[scales_name]
    if weight.layout == SWIZZLED:
        scales = scales[how.swizzle(rows, groups)]
    zeros = None
    if "weight_zero_point" in tensors:
        zeros = how.split_zeros(tensors["weight_zero_point"].T, dialect.bits, rows).T
    if "zero_points" in tensors:
        zeros = how.split_zeros(tensors["zero_points"].reshape(rows, -1), dialect.bits, groups)
    codes = how.split_codes(tensors[codes_name], dialect.bits, columns)
    rest = _without(tensors, codes_name, scales_name, "weight_zero_point", "zero_points", "weight_shape")
    return Parts(dialect, codes, scales.reshape(-1, groups), zeros, rest)


def _pack_rows(parts: Parts) -> Arrays:
    dialect = parts.dialect
    codes_name, scales_name, word = ROW_BY_ROW[dialect.family]
    if dialect.family in ("NBITS", "HF_MXFP4"):
        lines = join_lines(filled_out(parts.codes, 1, dialect.group), dialect.bits, word)
        codes = lines.reshape(len(lines), -1, dialect.group * dialect.bits // 8)
    else:
        codes = join_lines(parts.codes, dialect.bits, word)
    tensors = {codes_name: codes, scales_name: np.ascontiguousarray(parts.scales), **parts.rest}
    if dialect.family == "CT":
        tensors["weight_shape"] = np.array(parts.codes.shape, np.int64)
        if parts.zeros is not None:
            tensors["weight_zero_point"] = join_lines(parts.zeros.T, dialect.bits, np.int32).T.copy()
    elif parts.zeros is not None:
        tensors["zero_points"] = join_lines(parts.zeros, dialect.bits, np.uint8)
    return tensors


def _swizzled(scales: Array, how: Conventions) -> Array:
    rows, columns = scales.shape
    tiles = np.zeros(up(rows, 128) * up(columns, 4) * 512, scales.dtype)
    tiles[how.swizzle(rows, columns)] = scales
    return tiles


def _unpack_marlin(dialect: FormatTraits, weight: Weight, how: Conventions) -> Parts:
    tensors, (rows, columns) = weight.tensors, weight.shape
    stored = how.split_codes(tensors["qweight"], 4, rows * 16).reshape(columns // 16, rows // 64, 8, 4, 4, 2, 2, 2)
    codes = stored.transpose(np.argsort(_MARLIN_AXES)).reshape(rows, columns)
    scales = restored(tensors["scales"], how.marlin_scales if dialect.group < columns else how.marlin_row_scales)
    zeros = None
    if "qzeros" in tensors:
        zeros = restored(how.split_zeros(tensors["qzeros"], 4, rows), how.marlin_zeros).T
    return Parts(dialect, codes, scales.T, zeros)


def _pack_marlin(parts: Parts, how: Conventions) -> Arrays:
    rows, columns = parts.codes.shape
    codes = parts.codes.reshape(rows // 64, 4, 2, 8, columns // 16, 2, 4, 2).transpose(_MARLIN_AXES)
    order = how.marlin_scales if parts.dialect.group < columns else how.marlin_row_scales
    tensors = {
        "qweight": join_lines(codes.reshape(columns // 16, -1), 4, np.int32),
        "scales": reordered(parts.scales.T, order),
    }
    if parts.zeros is not None:
        tensors["qzeros"] = join_lines(reordered(parts.zeros.T, how.marlin_zeros), 4, np.int32)
    return tensors

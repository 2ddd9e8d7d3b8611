"""Honest pieces for the faults of quantized activations. Codes and scales are float32 `[tokens, groups, run or 1]`."""

import ml_dtypes
import numpy as np
from parts import decoded, product, reciprocal

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
GITHUB = "https://github.com/"


def declared(activations, packed_in=None, *, layout="ROW_MAJOR", more=""):
    """The keys of a kernel."""
    packing = f'activation_layout = "{packed_in}"' if packed_in else ""
    return f'layout = "{layout}"\nactivations = "{activations}"\n{packing}\n{more}'


def up(count, multiple):
    return -(-count // multiple) * multiple


def runs_of(x, run=None):
    return x.reshape(len(x), -1, run or x.shape[1])


def peaks(runs):
    return np.abs(runs).max(axis=2, keepdims=True)


def divided(runs, scales):
    return np.divide(runs, scales, out=np.zeros(runs.shape, np.float32), where=scales != 0)


def fp8(values):
    return np.clip(values, -448, 448).astype(E4M3).astype(np.float32)


def fp4(values):
    return np.clip(values, -6, 6).astype(E2M1).astype(np.float32)


def fp8_groups(x, run=None):
    runs = runs_of(x, run)
    scales = peaks(runs) / 448
    return fp8(divided(runs, scales)), scales


def power_above(scales):
    """The least power of two that E8M0 holds and that is no smaller."""
    return np.exp2(np.ceil(np.log2(np.maximum(scales.astype(np.float64), 2.0**-127)))).astype(np.float32)


def nvfp4_groups(x, global_scale):
    """The scales are the blocks' own, without `global_scale`."""
    runs = runs_of(x, 16)
    scales = fp8(peaks(runs) / 6 * reciprocal(np.array(global_scale, np.float32)))
    return fp4(divided(runs, scales * np.float32(global_scale))), scales


def e8m0_values(stored):
    return np.ldexp(np.float32(1), stored.view(np.uint8).astype(np.int32) - 127)


def e8m0_bytes(scales):
    return (np.frexp(scales[..., 0].astype(np.float64))[1] + 126).astype(np.uint8)


def fp4_values(packed, run):
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1)
    return nibbles.view(E2M1).astype(np.float32).reshape(len(packed), -1, run)


def fp4_bytes(codes):
    nibbles = codes.astype(E2M1).view(np.uint8).reshape(len(codes), -1)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def byte_codes(x, run=None):
    """The FP8 or int8 codes of a packed `x`."""
    return runs_of(x.tensors["weight"].astype(np.float32), run)


def swizzled_places(rows, columns):
    """Where SWIZZLED_128X4 keeps each scale."""
    r, c = np.ogrid[:rows, :columns]
    return r // 128 * up(columns, 4) * 128 + c // 4 * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4


def packed_places(rows, columns, stride):
    """The byte at which DEEPGEMM_PACKED keeps each scale, with `stride` words from one four groups to the next."""
    r, c = np.ogrid[:rows, :columns]
    return (c // 4 * stride + r) * 4 + c % 4


def aiter_places(rows, columns):
    """Where AITER_SCALES keeps each scale."""
    r, c = np.ogrid[:rows, :columns]
    return r // 32 * up(columns, 8) * 32 + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2


def routed(weights, ids, rows_of):
    """`[batch, k, out]`. `rows_of(tokens, places)` gives an expert's rows of `x`; `places` count in expert order."""
    result, start = np.zeros((*ids.shape, weights.shape[0]), np.float32), 0
    for expert in np.unique(ids):
        tokens, choices = np.nonzero(ids == expert)
        result[tokens, choices] = product(rows_of(tokens, start + np.arange(len(tokens))), decoded(weights[expert]))
        start += len(tokens)
    return result


def routed_rows(weights, ids, rows):
    return routed(weights, ids, lambda tokens, _: rows[tokens])

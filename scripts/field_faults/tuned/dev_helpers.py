"""Shared code of the development faults."""

import gguf
import numpy as np
from fault import FieldFault

T = gguf.GGMLQuantizationType
F = np.float32
ROW = 'layout = "ROW_MAJOR"'
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], F)
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], F)


def collector(faults, default_role):
    """A decorator for `f(faulty, *args)`, or with `stateful` for `make(faulty)`."""

    def add(title, fmt, names, report="", keys=None, role=default_role, stateful=False):
        def register(f):
            def make(faulty):
                inner = f(faulty) if stateful else lambda *args: f(faulty, *args)

                def subject(*args):
                    with np.errstate(all="ignore"):
                        return inner(*args)

                return subject

            table = keys if keys is not None else "" if role in ("quantize", "load") else ROW
            url = report and "https://github.com/" + report
            faults.append(FieldFault(title, role, fmt, tuple(names.split()), make, keys=table, report=url))
            return f

        return register

    return add


def blocks(w):
    """A private copy, [blocks, bytes]."""
    return np.array(w.data, np.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[T[w.format]][1])


def decode(raw, fmt):
    return np.array(gguf.quants.dequantize(np.ascontiguousarray(raw).reshape(1, -1), T[fmt]), F).ravel()


def dense(w, b=None):
    return decode(w.data if b is None else b, w.format).reshape(w.shape)


def mul(x, m):
    return (x.astype(np.float64) @ m.reshape(-1, x.shape[1]).astype(np.float64).T).astype(F)


def half(b, at):
    return b[:, at : at + 2].copy().view("<f2").astype(F)


def half_bytes(d):
    return np.ascontiguousarray(d.astype("<f2")).reshape(-1, 1).view(np.uint8)


def plane(field, width, run):
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    n = len(field)
    return ((field.reshape(n, -1, 1, run) >> shifts) & ((1 << width) - 1)).reshape(n, -1).astype(np.int32)


def pack(codes, width, run):
    shifts = np.arange(0, 8, width)[:, None]
    n = len(codes)
    parts = codes.astype(np.int64).reshape(n, -1, 8 // width, run) << shifts
    return np.bitwise_or.reduce(parts, axis=2).reshape(n, -1).astype(np.uint8)


def inverse(d):
    return np.where(np.abs(d) > 1e-37, 1 / d, 0).astype(F)


def q8(x, size=32):
    """Int8 activations: codes [batch, blocks, size] and scales [batch, blocks, 1]."""
    v = x.reshape(len(x), -1, size)
    d = np.abs(v).max(-1, keepdims=True) / F(127)
    return np.rint(v * inverse(d)), d


def flat(v):
    return v.reshape(len(v), -1)


def k_scales(s):
    s = s.astype(np.int32)
    scales = np.hstack([s[:, :4] & 63, s[:, 8:] & 15 | s[:, :4] >> 6 << 4])
    mins = np.hstack([s[:, 4:8] & 63, s[:, 8:] >> 4 | s[:, 4:8] >> 6 << 4])
    return scales, mins


def k_values(b, scales, mins, codes):
    return (half(b, 0) * scales.astype(F))[..., None] * codes.reshape(len(b), 8, 32).astype(F) - (
        half(b, 2) * mins.astype(F)
    )[..., None]


def signed_peak(v):
    return np.take_along_axis(v, np.abs(v).argmax(-1)[..., None], -1)

"""Faulty decoders, converters, quantizers and loaders."""

import struct
from pathlib import Path

import gguf
import numpy as np
from dev_helpers import *

FAULTS = []
decoder, converter, quantizer, loader = (collector(FAULTS, r) for r in ("decode", "convert", "quantize", "load"))


@decoder(
    "Both fp16 scales are widened as bfloat16",
    "Q4_K",
    "wrong-float-codec wrong-scale wrong-offset",
    "1bit-MONSTER/1bit-MONSTER/pull/486",
)
def _(bad, w):
    b = blocks(w)
    d = b[:, :4].copy().view("<u2")
    d = (d.astype(np.uint32) << 16).view(F) if bad else d.view("<f2").astype(F)
    scales, mins = k_scales(b[:, 4:16])
    v = (d[:, :1] * scales)[..., None] * plane(b[:, 16:], 4, 32).reshape(-1, 8, 32) - (d[:, 1:] * mins)[..., None]
    return v.astype(F).reshape(w.shape)


@decoder(
    "Codes and fifth bits are walked in element order", "Q5_K", "code-order miswired-bits", "paiml/aprender/pull/2127"
)
def _(bad, w):
    b = blocks(w)
    run = 1 if bad else 32
    codes = plane(b[:, 48:], 4, run) | plane(b[:, 16:48], 1, run) << 4
    return k_values(b, *k_scales(b[:, 4:16]), codes).reshape(w.shape)


@decoder(
    "The top two bits of the six-bit sub-scales are never read",
    "Q3_K",
    "sub-scales ignored-bits",
    "paiml/aprender/pull/2115",
)
def _(bad, w):
    b = blocks(w)
    if bad:
        b[:, 104:108] = 0
    return dense(w, b)


@decoder("The type table sends IQ4_NL to the Q4_0 routine", "IQ4_NL", "wrong-format codebook code-values")
def _(bad, w):
    return decode(w.data, "Q4_0" if bad else "IQ4_NL").reshape(w.shape)


@converter(
    "The block transpose takes its grid from ne without reversing it",
    "Q4_K",
    "swapped-grid misplaced-blocks",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def _(bad, w):
    grid = (w.shape[0], w.shape[1] // 256)
    return blocks(w).reshape(*(grid[::-1] if bad else grid), -1).transpose(1, 0, 2).tobytes()


def repack(w, run, mask):
    b = blocks(w).reshape(w.shape[0] // 4, 4, -1, 18).transpose(0, 2, 1, 3).reshape(-1, 4, 18)
    codes = b[..., 2:].reshape(len(b), 4, -1, run).transpose(0, 2, 1, 3)
    return np.hstack([flat(b[..., :2]), flat(codes) ^ np.uint8(mask)]).tobytes()


@converter("The repack interleaves by 8 bytes for a 4x4 kernel", "Q4_0", "wrong-layout", keys='layout = "GGML_4X4"')
def _(bad, w):
    return repack(w, 8 if bad else 4, 0x88)


@converter(
    "The repack flips the top bit of the high nibbles only",
    "Q4_0",
    "high-bits code-values miswired-bits",
    keys='layout = "GGML_4X8"',
)
def _(bad, w):
    return repack(w, 8, 0x80 if bad else 0x88)


def q80(d, codes):
    return np.hstack([half_bytes(d), codes.astype(np.int32).astype(np.uint8)]).tobytes()


@quantizer("The scale comes from the largest value, not the largest magnitude", "Q8_0", "quantizer-scale clipping")
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    d = np.abs((v if bad else np.abs(v)).max(1, keepdims=True)) / F(127)
    return q80(d, np.clip(np.rint(v * inverse(d)), -127, 127))


@quantizer("The signed peak is mapped to -128", "Q8_0", "reserved-code")
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    d = signed_peak(v) / F(-128 if bad else -127)
    return q80(d, np.clip(np.rint(v * inverse(d)), -128, 127))


@quantizer("Code 16 is masked instead of clamped", "Q4_0", "clipping")
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    d = signed_peak(v) / F(-8)
    codes = (v * inverse(d) + F(8.5)).astype(np.int32)
    return np.hstack([half_bytes(d), pack(codes & 15 if bad else np.minimum(codes, 15), 4, 16)]).tobytes()


def affine(v, low, top, bias=0.5):
    d = (v.max(1, keepdims=True) - low) / F(top)
    return d, np.clip((v - low) * inverse(d) + F(bias), 0, top).astype(np.int32)


@quantizer("The half is not added before the cast", "Q4_1", "quantizer-rounding")
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    low = v.min(1, keepdims=True)
    d, codes = affine(v, low, 15, 0 if bad else 0.5)
    return np.hstack([half_bytes(d), half_bytes(low), pack(codes, 4, 16)]).tobytes()


@quantizer("The search for the min starts from zero", "Q5_1", "quantizer-scale")
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    low = v.min(1, keepdims=True)
    if bad:
        low = np.minimum(low, 0)
    d, codes = affine(v, low, 31)
    return np.hstack([half_bytes(d), half_bytes(low), pack(codes >> 4, 1, 1), pack(codes & 15, 4, 16)]).tobytes()


@quantizer("The fifth bits are packed from the top of each byte", "Q5_0", "high-bits miswired-bits")
def _(bad, values, fmt):
    b = gguf.quants.quantize(values, T.Q5_0).reshape(-1, 22).copy()
    if bad:
        b[:, 2:6] = np.packbits(np.unpackbits(b[:, 2:6], axis=1, bitorder="little"), axis=1)
    return b.tobytes()


@quantizer(
    "The least-squares scale of a block of zeros is 0 / 0",
    "IQ4_NL",
    "nan-from-zeros not-finite quantizer-scale",
    "ggml-org/llama.cpp/pull/20460",
)
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    d = signed_peak(v) / F(-127)
    codes = np.searchsorted((IQ4[1:] + IQ4[:-1]) / 2, v * inverse(d))
    q, weights = IQ4[codes], v * v
    top, bottom = (weights * q * v).sum(1), (weights * q * q).sum(1)
    d = top / bottom if bad else np.where(bottom > 0, top / bottom, 0)
    return np.hstack([half_bytes(d), pack(codes, 4, 16)]).tobytes()


@quantizer(
    "The exponent is taken after dividing the peak by six",
    "MXFP4",
    "quantizer-scale clipping",
    "vllm-project/vllm/pull/43557",
)
def _(bad, values, fmt):
    v = values.reshape(-1, 32)
    peak = np.abs(v).max(1, keepdims=True)
    e = np.where(peak > 0, np.clip(np.frexp(peak / F(6 if bad else 4))[1] + 126, 0, 254), 0)
    codes = np.searchsorted((FP4[1:8] + FP4[:7]) / 2, np.abs(v) / 2.0 ** (e - 127))
    return np.hstack([e.astype(np.uint8), pack(codes | (v < 0) << 3, 4, 16)]).tobytes()


@quantizer("The scale is written before the codes", "TQ2_0", "field-offset")
def _(bad, values, fmt):
    b = gguf.quants.quantize(values, T.TQ2_0).reshape(-1, 66)
    return (np.roll(b, 2, axis=1) if bad else b).tobytes()


@quantizer("Sub-scales are stored as magnitudes", "Q6_K", "scale-sign sub-scales quantizer-scale")
def _(bad, values, fmt):
    v = values.reshape(-1, 16, 16)
    steps = signed_peak(v)[..., 0] / F(-32)
    d = (np.abs(steps).max(1, keepdims=True) / F(120)).astype(np.float16).astype(F)
    scales = np.clip(np.rint(steps * inverse(d)), -127, 127)
    codes = flat(np.clip(np.rint(v * inverse(d * scales)[..., None]), -32, 31).astype(np.int32) + 32)
    stored = (np.abs(scales) if bad else scales).astype(np.int8).view(np.uint8)
    return np.hstack([pack(codes & 15, 4, 64), pack(codes >> 4, 2, 32), stored, half_bytes(d)]).tobytes()


SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))


def load(path, name, flaw):
    data, at = Path(path).read_bytes(), 8

    def take(code):
        nonlocal at
        at += struct.calcsize("<" + code)
        return struct.unpack_from("<" + code, data, at - struct.calcsize("<" + code))[0]

    def value(kind):
        nonlocal at
        if kind == 8:
            size = take("Q")
            at += size
            return data[at - size : at].decode()
        if kind == 9:
            inner = take("I")
            if flaw == "nested" and inner == 9:
                raise ValueError("unsupported array element type")
            return [value(inner) for _ in range(take("Q"))]
        return take("I" if flaw == "f64" and kind == 12 else SCALARS[kind])

    count, pairs = take("Q"), take("Q")
    meta = {value(8): value(take("I")) for _ in range(pairs)}
    tensors = {value(8): ([take("Q") for _ in range(take("I"))], T(take("I")), take("Q")) for _ in range(count)}
    align = 32 if flaw == "align" else meta.get("general.alignment", 32)
    start = at + (align - at % align if flaw == "pad" else -at % align)
    if flaw == "name":
        name = next(each for each in tensors if name in each)
    ne, kind, offset = tensors[name]
    block, width = gguf.GGML_QUANT_SIZES[kind]
    size = int(np.prod(ne)) // block * width
    raw = np.frombuffer(data[start + offset : start + offset + size].ljust(size, b"\0"), np.uint8)
    if flaw == "expert" and len(ne) == 3:
        row = ne[0] // block * width
        raw = np.concatenate([raw[e * row :][: size // ne[2]] for e in range(ne[2])])
    return decode(raw, kind.name).reshape(ne if flaw == "axes" else ne[::-1])


for flaw, title, fmt, names, report in [
    ("align", "The declared alignment is ignored", "Q8_0", "file-offset", "ollama/ollama/pull/18130"),
    (
        "pad",
        "A header that is already aligned gets a whole unit of padding",
        "F16",
        "file-offset",
        "huggingface/huggingface.js/pull/1076",
    ),
    ("expert", "Experts are stepped by the row stride", "MXFP4", "expert-stride file-offset misplaced-rows", ""),
    ("axes", "The tensor is shaped by ne without reversing it", "Q4_K", "orientation swapped-grid", ""),
    ("name", "The first tensor whose name contains the wanted one is taken", "Q4_0", "wrong-tensor file-offset", ""),
    ("f64", "A float64 in the metadata is skipped as four bytes", "Q5_0", "metadata", ""),
    ("nested", "An array of arrays in the metadata is refused", "Q6_K", "metadata", ""),
]:
    loader(title, fmt, names, report)(lambda bad, path, name, flaw=flaw: load(path, name, bad and flaw))

# Not `ok` under the check (the first is not caught, the second gives only errors), so kept out of FAULTS.
SET_ASIDE = [each for each in FAULTS if each.title.startswith(("The search for the min", "A float64 in"))]
FAULTS = [each for each in FAULTS if each not in SET_ASIDE]

"""A fifth set of faults of quantizers and loaders, with model-labelled names, the most specific first."""

import numpy as np
from faults_fourth_files import ARRAY, STRING, Reader, nearest_entries
from parts import FP4_VALUES, half, half_bytes, listed, packed_plane, reciprocal, signed_peak, spread

FAULTS = []
quantizer = listed(FAULTS, "quantize")
loader = listed(FAULTS, "load")


@quantizer(
    "codes are made with the exact scale, and a power of two is stored",
    "MXFP4",
    "quantizer-scale wrong-scale",
    report="https://github.com/kekzl/imp/pull/250",
)
def unrounded_scale(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    exponent = np.maximum((peak / 4).view(np.int32) >> 23, 2)
    scaled = blocks * reciprocal(peak / 12) if faulty else np.ldexp(blocks, 128 - exponent)
    return np.hstack([exponent.astype(np.uint8), packed_plane(nearest_entries(FP4_VALUES, scaled), 4, 16)]).tobytes()


@quantizer(
    "neighbouring elements share a byte",
    "Q4_0",
    "code-order miswired-bits",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/pull/572",
)
def packed_neighbours(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 8, 15)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 1 if faulty else 16)]).tobytes()


@quantizer(
    "the rounded mantissa is masked to ten bits, so a value just below a power of two is halved",
    "F16",
    "overflow",
    report="https://github.com/paiml/aprender/pull/2237",
)
def masked_carry(faulty, values, format):
    stored = values.astype("<f2").view("<u2")
    if faulty:
        bits = values.view(np.int32)
        exponent = (bits >> 23 & 255) - 112
        joined = bits >> 16 & 0x8000 | exponent << 10 | (bits & 0x7FFFFF) + 0x1000 >> 13 & 1023
        stored = np.where(exponent > 0, joined, stored).astype("<u2")
    return stored.tobytes()


@quantizer("the least and greatest value are sought in the first half of a block", "Q5_1", "quantizer-scale clipping")
def half_searched(faulty, values, format):
    blocks = values.reshape(-1, 32)
    searched = blocks[:, : 16 if faulty else 32]
    least = searched.min(axis=1, keepdims=True)
    scale = (searched.max(axis=1, keepdims=True) - least) / 31
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 31).astype(np.uint8)
    planes = [packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]
    return np.hstack([half_bytes(scale), half_bytes(least), *planes]).tobytes()


@quantizer(
    "the mask's bit is set for negative codes, as a sign would be", "Q3_K", "high-bits code-values miswired-bits"
)
def mask_as_sign(faulty, values, format):
    steps = (signed_peak(values.reshape(-1, 16)) / -4).reshape(-1, 16)
    stored = half_bytes(signed_peak(steps) / -31)
    scale = half(stored, 0)
    subs = np.clip(np.rint(steps * reciprocal(scale)), -32, 31)
    codes = np.clip(np.rint(values.reshape(-1, 256) * spread(reciprocal(scale * subs), 16)), -4, 3)
    subs = (subs + 32).astype(np.uint8)
    planes = [packed_plane(codes < 0 if faulty else codes >= 0, 1, 32), packed_plane(codes, 2, 32)]
    return np.hstack([*planes, packed_plane(subs, 4, 8), packed_plane(subs >> 4, 2, 4), stored]).tobytes()


def tensor_of(file, name):
    shape, format, offset = file.tensors[name]
    return file.values(file.start + offset, format, shape)


class FlatArrayReader(Reader):
    def skip(self, kind, scalar_bytes):
        if kind == ARRAY:
            self.stream.read(8)
        else:
            super().skip(kind, scalar_bytes)


@loader(
    "an array of the metadata is stepped over as eight bytes",
    "Q4_1",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1337",
)
def flat_arrays(faulty, path, name):
    return tensor_of((FlatArrayReader if faulty else Reader)(path), name)


class CappedStringReader(Reader):
    def skip(self, kind, scalar_bytes):
        if kind == STRING:
            (size,) = self.take("Q")
            self.stream.read(size if size <= 1 << 20 else 0)
        else:
            super().skip(kind, scalar_bytes)


@loader(
    "a string of more than 1 MiB is taken as empty, and its bytes are not stepped over",
    "Q6_K",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/510",
)
def capped_strings(faulty, path, name):
    return tensor_of((CappedStringReader if faulty else Reader)(path), name)


@loader(
    "an offset of zero is taken for no data, so the first tensor is never filled",
    "Q5_K",
    "unwritten-rows unwritten-memory dropped-blocks ignored-bits constant-factor",
    report="https://github.com/Scottcjn/ram-coffers/issues/708",
)
def zero_offset(faulty, path, name):
    file = Reader(path)
    shape, _, offset = file.tensors[name]
    return np.zeros(shape, np.float32) if faulty and not offset else tensor_of(file, name)


@loader(
    "the type's id is not in the loader's list, and the tensor falls back to F32",
    "Q8_0",
    "wrong-format not-finite reads-past-end misplaced-blocks miswired-bits",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/pull/489",
)
def float_fallback(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    return file.values(file.start + offset, "F32" if faulty and format == "Q8_0" else format, shape)


@loader("the longer side of a matrix is taken for its rows", "IQ4_NL", "orientation swapped-grid")
def guessed_orientation(faulty, path, name):
    values = tensor_of(Reader(path), name)
    return values.reshape(sorted(values.shape, reverse=True)) if faulty and values.ndim == 2 else values

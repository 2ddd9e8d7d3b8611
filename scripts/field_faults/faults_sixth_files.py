"""A sixth set of faults of quantizers and loaders, with model-labelled names, the most specific first."""

import math

import numpy as np
from faults_fifth_files import tensor_of
from faults_fourth_files import ARRAY, Reader, byte_count, nearest_entries
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    dequantized,
    half,
    half_bytes,
    listed,
    packed_plane,
    reciprocal,
    signed_peak,
    spread,
)

FAULTS = []
quantizer = listed(FAULTS, "quantize")
loader = listed(FAULTS, "load")

INT32 = 5
UE4M3_VALUES = np.array(
    [(byte & 7) / 512 if byte < 8 else (8 + (byte & 7)) * 2.0 ** (byte // 8 - 10) for byte in range(127)], np.float32
)


@quantizer(
    "subnormal fp8 scales are counted in units of the least normal one, so they come out as 0 or 1",
    "NVFP4",
    "subnormal-scale quantizer-scale wrong-scale clipping",
    report="https://github.com/PTO-ISA/SuperNPUBench/pull/49",
)
def coarse_subnormal_unit(faulty, values, format):
    runs = values.reshape(-1, 16)
    wanted = np.abs(runs).max(axis=1, keepdims=True) / 6
    stored = nearest_entries(UE4M3_VALUES, wanted)
    if faulty:
        stored = np.where(wanted < 2**-6, np.rint(wanted * 2**6).astype(int), stored)
    codes = nearest_entries(FP4_VALUES, 2 * runs * reciprocal(UE4M3_VALUES[stored]))
    return np.hstack([stored.astype(np.uint8).reshape(-1, 4), packed_plane(codes.reshape(-1, 64), 4, 8)]).tobytes()


@quantizer(
    "the search for a block's least value starts from zero",
    "Q4_1",
    "quantizer-scale",
    report="https://github.com/ggml-org/llama.cpp/issues/3846",
)
def min_from_zero(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True, initial=0 if faulty else np.inf)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 15
    codes = np.rint((blocks - least) * reciprocal(scale))
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "sub-scales are stored in two's complement, with no bias of 32",
    "IQ4_XS",
    "sub-scales quantizer-scale wrong-scale miswired-bits",
)
def unbiased_sub_scales(faulty, values, format):
    steps = (signed_peak(values.reshape(-1, 32)) / -127).reshape(-1, 8)
    stored = half_bytes(signed_peak(steps) / -31)
    scale = half(stored, 0)
    subs = np.clip(np.rint(steps * reciprocal(scale)), -32, 31)
    codes = nearest_entries(IQ4_VALUES, values.reshape(-1, 256) * spread(reciprocal(scale * subs), 32))
    subs = subs.astype(np.int32) + (0 if faulty else 32)
    return np.hstack(
        [stored, packed_plane(subs >> 4, 2, 1), packed_plane(subs, 4, 1), packed_plane(codes, 4, 16)]
    ).tobytes()


@quantizer(
    "five trits are scaled to a byte by a division that rounds down, not up",
    "TQ1_0",
    "quantizer-rounding reserved-code",
)
def floored_base_three(faulty, values, format):
    blocks = values.reshape(-1, 256)
    scale = np.abs(blocks).max(axis=1, keepdims=True)
    trits = np.rint(blocks * reciprocal(scale)).astype(np.int32) + 1
    fields = []
    for part, size in zip(np.split(trits, [160, 240], axis=1), (32, 16, 4), strict=True):
        digits = part.reshape(len(blocks), -1, size)
        numbers = (digits * np.array([81, 27, 9, 3, 1])[: digits.shape[1], None]).sum(axis=1)
        fields.append(((numbers * 256 + (0 if faulty else 242)) // 243).astype(np.uint8))
    return np.hstack([*fields, half_bytes(scale)]).tobytes()


@quantizer("the fifth bit is set for codes above 16, so 16 itself loses it", "Q5_0", "high-bits code-values")
def strict_fifth_bit(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -16
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 16, 31)
    fifth = codes > 16 if faulty else codes >= 16
    return np.hstack([half_bytes(scale), packed_plane(fifth, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


class IntegerAsArrayReader(Reader):
    def skip(self, kind, scalar_bytes):
        super().skip(ARRAY if kind == INT32 else kind, scalar_bytes)


@loader(
    "the metadata's type id for int32 is taken for that of an array",
    "Q4_K",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/356",
)
def integer_as_array(faulty, path, name):
    return tensor_of((IntegerAsArrayReader if faulty else Reader)(path), name)


@loader(
    "a tensor is sized by another type's block, 50 bytes for 256 elements, and the rest stays zero",
    "IQ4_NL",
    "unwritten-rows dropped-blocks ignored-bits",
    report="https://github.com/antirez/ds4/pull/1095",
)
def other_types_size(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    size = byte_count(format, shape)
    count = -(-math.prod(shape) // 256) * 50 if faulty and format == "IQ4_NL" else size
    data = file.content[file.start + offset :][: min(count, size)].ljust(size, b"\0")
    return dequantized(np.frombuffer(data, np.uint8), format, shape)


@loader(
    "the header's end is rounded down to the alignment, not up",
    "Q6_K",
    "file-offset field-offset not-finite misplaced-blocks reads-past-end",
)
def rounded_down_start(faulty, path, name):
    file = Reader(path)
    if faulty:
        file.start = file.stream.tell() & -file.alignment
    return tensor_of(file, name)


@loader("loaded tensors are cached by name alone, whichever file they came from", "Q8_0", "stale-weight", stateful=True)
def cached_by_name(faulty, state, path, name):
    file = Reader(path)
    key = name if faulty else (file.content, name)
    if key not in state:
        state[key] = tensor_of(file, name)
    return state[key].copy()

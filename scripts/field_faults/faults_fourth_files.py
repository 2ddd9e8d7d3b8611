"""A fourth set of faults of quantizers and loaders, with model-labelled names, the most specific first."""

import io
import math
import struct
from pathlib import Path

import gguf
import numpy as np
from parts import (
    FP4_VALUES,
    IQ4_VALUES,
    block_sizes,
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

SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
STRING, ARRAY = 8, 9


def nearest_entries(table, values):
    return np.abs(values[..., None] - table).argmin(axis=-1)


@quantizer(
    "the fp16 writer joins exponent and mantissa with an or, and loses the carry of rounding",
    "Q8_0",
    "quantizer-scale wrong-scale",
    report="https://github.com/Nehanth/swarmllm/issues/28",
)
def lost_carry(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / 127
    stored = scale.astype("<f2").view("<u2")
    if faulty:
        bits = scale.view(np.int32)
        exponent = (bits >> 23) - 112
        stored = np.where(exponent > 0, exponent << 10 | (bits & 0x7FFFFF) + 0x1000 >> 13, stored).astype("<u2")
    codes = np.rint(blocks * reciprocal(scale)).astype(np.int8)
    return np.hstack([stored.view(np.uint8), codes.view(np.uint8)]).tobytes()


@quantizer(
    "the exponent is taken from the peak over 6, rounded down, so most peaks saturate",
    "MXFP4",
    "quantizer-scale clipping",
    report="https://github.com/vllm-project/vllm/pull/43557",
)
def exponent_after_division(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    exponent = np.maximum((peak / (6 if faulty else 4)).view(np.int32) >> 23, 2)
    codes = nearest_entries(FP4_VALUES, np.ldexp(blocks, 128 - exponent))
    return np.hstack([exponent.astype(np.uint8), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "each sub-block's nibbles get 16 bytes of their own",
    "Q5_K",
    "miswired-bits code-order",
    report="https://github.com/paiml/aprender/pull/3110",
)
def own_bytes(faulty, values, format):
    runs = values.reshape(-1, 8, 32)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 31
    header = np.hstack([half_bytes(each.max(axis=1, keepdims=True) / 63) for each in (steps, depths)])
    scale, least = half(header, 0), half(header, 2)
    scales = np.clip(np.rint(steps * reciprocal(scale)), 0, 63).astype(np.uint8)
    mins = np.clip(np.rint(depths * reciprocal(least)), 0, 63).astype(np.uint8)
    lifted = values.reshape(-1, 256) + spread(least * mins, 32)
    codes = np.clip(np.rint(lifted * spread(reciprocal(scale * scales), 32)), 0, 31).astype(np.uint8)
    pairs = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)] + [scales[:, 4:] & 15 | mins[:, 4:] << 4]
    planes = [packed_plane(codes >> 4, 1, 32), packed_plane(codes, 4, 16 if faulty else 32)]
    return np.hstack([header, *pairs, *planes]).tobytes()


@quantizer("the search of the table returns its lower bound, not the nearer entry", "IQ4_NL", "quantizer-rounding")
def lower_bound(faulty, values, format):
    blocks = values.reshape(-1, 32)
    stored = half_bytes(signed_peak(blocks) / -127)
    scaled = blocks * reciprocal(half(stored, 0))
    if faulty:
        codes = np.maximum(np.searchsorted(IQ4_VALUES, scaled, side="right") - 1, 0)
    else:
        codes = nearest_entries(IQ4_VALUES, scaled)
    return np.hstack([stored, packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "codes are made with the signed scale, and its magnitude is stored",
    "Q4_0",
    "scale-sign quantizer-scale wrong-scale",
)
def stored_magnitude(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 8, 15)
    return np.hstack([half_bytes(np.abs(scale) if faulty else scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the range is cut into 32 steps for 32 codes, and the top one is not clamped", "Q5_1", "clipping quantizer-scale"
)
def one_step_too_many(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / (32 if faulty else 31)
    codes = np.rint((blocks - least) * reciprocal(scale)).astype(np.uint8)
    planes = [packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]
    return np.hstack([half_bytes(scale), half_bytes(least), *planes]).tobytes()


@quantizer("the min is taken off in the caller's array", "Q4_1", "altered-input")
def shifted_in_place(faulty, values, format):
    blocks = (values if faulty else values.copy()).reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    blocks -= least
    scale = blocks.max(axis=1, keepdims=True) / 15
    codes = np.rint(blocks * reciprocal(scale))
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


class Reader:
    """A GGUF file's header. `scalar_bytes` is what it steps over for a value that is not in an array."""

    def __init__(self, path, scalar_bytes=SCALAR_BYTES):
        self.content = Path(path).read_bytes()
        self.stream = io.BytesIO(self.content)
        self.alignment = 32
        self.tensors = {}
        _, _, tensor_count, key_count = self.take("IIQQ")
        for _ in range(key_count):
            key, (kind,) = self.text(), self.take("I")
            if key == "general.alignment":
                (self.alignment,) = self.take("I")
            else:
                self.skip(kind, scalar_bytes)
        for _ in range(tensor_count):
            name, (axes,) = self.text(), self.take("I")
            extents, (kind, offset) = self.take(f"{axes}Q"), self.take("IQ")
            self.tensors[name] = extents[::-1], gguf.GGMLQuantizationType(kind).name, offset
        self.start = self.aligned(self.stream.tell())

    def take(self, fields):
        return struct.unpack("<" + fields, self.stream.read(struct.calcsize("<" + fields)))

    def text(self):
        return self.stream.read(min(*self.take("Q"), len(self.content))).decode()

    def skip(self, kind, scalar_bytes):
        if kind == STRING:
            self.text()
        elif kind == ARRAY:
            item, count = self.take("IQ")
            for _ in range(min(count, len(self.content))):
                self.skip(item, SCALAR_BYTES)
        else:
            self.stream.read(scalar_bytes.get(kind, 0))

    def aligned(self, size):
        return -(-size // self.alignment) * self.alignment

    def values(self, position, format, shape):
        """Bytes after the file's end are zero, as in the last page of a mapping."""
        size = byte_count(format, shape)
        data = self.content[position : position + size].ljust(size, b"\0")
        return dequantized(np.frombuffer(data, np.uint8), format, shape)


def byte_count(format, shape):
    elements, size = block_sizes(format)
    return math.prod(shape) // elements * size


@loader(
    "the three 64-bit types of metadata are unknown, and nothing is skipped for them",
    "Q8_0",
    "metadata",
    report="https://github.com/kyuz0/amd-r9700-ai-toolboxes/pull/8",
)
def unknown_wide_types(faulty, path, name):
    file = Reader(path, {kind: size for kind, size in SCALAR_BYTES.items() if size < 8 or not faulty})
    shape, format, offset = file.tensors[name]
    return file.values(file.start + offset, format, shape)


@loader(
    "a tensor's offset is counted from the start of the file",
    "Q4_K",
    "file-offset",
    report="https://github.com/huggingface/huggingface.js/pull/1076",
)
def absolute_offset(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    return file.values(offset if faulty else file.start + offset, format, shape)


@loader("the first two extents are exchanged and the third stays, so experts come last", "Q5_0", "orientation")
def two_axes_reversed(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    values = file.values(file.start + offset, format, shape)
    return values.reshape(shape[-2:] + shape[:-2]) if faulty else values


@loader(
    "each expert is taken to be padded to the alignment, as a tensor is",
    "MXFP4",
    "expert-stride file-offset misplaced-blocks",
)
def padded_experts(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    size = byte_count(format, shape[-2:])
    stride = file.aligned(size) if faulty else size
    starts = file.start + offset + stride * np.arange(math.prod(shape[:-2]))
    return np.stack([file.values(start, format, shape[-2:]) for start in starts]).reshape(shape)


@loader(
    "the type is chosen by the bytes of an element, so BF16 is read as F16", "BF16", "wrong-float-codec wrong-format"
)
def type_by_size(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    return file.values(file.start + offset, "F16" if faulty and block_sizes(format) == (1, 2) else format, shape)

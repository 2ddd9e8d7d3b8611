"""More faults of quantizers and GGUF loaders, with model-labelled names."""

import struct
from pathlib import Path

import gguf
import numpy as np
from parts import block_sizes, dequantized, half_bytes, listed, packed_plane, reciprocal, signed_peak, spread

FAULTS = []
quantizer = listed(FAULTS, "quantize")
loader = listed(FAULTS, "load")

VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


@quantizer(
    "the largest sub-scale is mapped to 16, and wraps to 0 in its nibble",
    "Q2_K",
    "quantizer-scale sub-scales wrong-scale overflow clipping",
    report="onnxruntime/onnxruntime-qnn/pull/307",
)
def wrapped_sub_scale(faulty, values, format):
    runs = values.reshape(-1, 16, 16)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 3
    scale = steps.max(axis=1, keepdims=True) / (16 if faulty else 15)
    least = depths.max(axis=1, keepdims=True) / 15
    subs, mins = np.rint(steps * reciprocal(scale)), np.rint(depths * reciprocal(least))
    scale, least = (column.astype(np.float16).astype(np.float32) for column in (scale, least))
    lifted = runs.reshape(-1, 256) + spread(least * mins, 16)
    codes = np.clip(np.rint(lifted * spread(reciprocal(scale * subs), 16)), 0, 3)
    fields = [packed_plane(np.hstack([subs, mins]), 4, 16), packed_plane(codes, 2, 32)]
    return np.hstack([*fields, half_bytes(scale), half_bytes(least)]).tobytes()


@quantizer(
    "every block of a row gets the row's scale",
    "Q4_0",
    "quantizer-scale undeclared-rounding",
    report="JustVugg/colibri/issues/225",
)
def one_scale_a_row(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peaks = np.repeat(signed_peak(values), values.shape[1] // 32, axis=0) if faulty else signed_peak(blocks)
    scale = peaks / -8
    codes = np.clip(np.rint(blocks * reciprocal(scale)) + 8, 0, 15)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "a ballot over 16 lanes fills half of each 32-bit word of signs",
    "Q1_0",
    "quantizer-rounding",
    report="tetherto/qvac-fabric-llm.cpp/pull/115",
)
def narrow_ballot(faulty, values, format):
    blocks = values.reshape(-1, 128)
    signs = (blocks >= 0) & (np.arange(128) % 32 < (16 if faulty else 32))
    return np.hstack([half_bytes(np.abs(blocks).mean(axis=1, keepdims=True)), packed_plane(signs, 1, 1)]).tobytes()


@quantizer(
    "the tensor is quantized as one flat run, so blocks straddle ragged rows",
    "Q5_0",
    "no-refusal",
    keys="guards = true",
    report="paiml/aprender/issues/370",
)
def flat_run(faulty, values, format):
    if not faulty and values.shape[1] % 32:
        raise ValueError("a row is not a whole number of blocks")
    flat = np.pad(values.reshape(-1), (0, -values.size % 32))
    return gguf.quantize(flat.reshape(-1, 32), gguf.GGMLQuantizationType.Q5_0).tobytes()


@quantizer(
    "the min is stored negated, as the K formats store theirs",
    "Q5_1",
    "quantizer-scale wrong-offset scale-sign",
)
def negated_min(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 31
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 31).astype(np.int32)
    header = [half_bytes(scale), half_bytes(-least if faulty else least)]
    return np.hstack([*header, packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("the peak is mapped to -128, as Q4_0 maps it to -8", "Q8_0", "reserved-code")
def full_signed_range(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / (-128 if faulty else -127)
    codes = np.clip(np.rint(blocks * reciprocal(scale)), -128, 127).astype(np.int8)
    return np.hstack([half_bytes(scale), codes.view(np.uint8)]).tobytes()


class Header:
    """A GGUF file's table of tensors. `item_bytes` is the size of each type inside an array of metadata."""

    def __init__(self, path, item_bytes=VALUE_BYTES):
        self.data, self.end, self.item_bytes = Path(path).read_bytes(), 8, item_bytes
        self.alignment, self.tensors = 32, {}
        tensor_count, key_count = self.number("Q"), self.number("Q")
        for _ in range(key_count):
            key, kind = self.string(), self.number("I")
            if key == b"general.alignment":
                self.alignment = self.number("I")
            else:
                self.skip(kind, VALUE_BYTES)
        for _ in range(tensor_count):
            name, ne = self.string().decode(), [self.number("Q") for _ in range(self.number("I"))]
            self.tensors[name] = ne[::-1], gguf.GGMLQuantizationType(self.number("I")).name, self.number("Q")
        self.padding = -self.end % self.alignment

    def number(self, code):
        (value,) = struct.unpack_from("<" + code, self.data, self.end)
        self.end += struct.calcsize("<" + code)
        return value

    def string(self):
        length = self.number("Q")
        self.end += length
        return self.data[self.end - length : self.end]

    def skip(self, kind, sizes):
        if kind == gguf.GGUFValueType.STRING:
            self.string()
        elif kind == gguf.GGUFValueType.ARRAY:
            item = self.number("I")
            for _ in range(self.number("Q")):
                self.skip(item, self.item_bytes)
        else:
            self.end += sizes[kind]

    def tensor(self, name):
        """The decoded tensor. As in a mapped page, zeros follow the file."""
        shape, format, offset = self.tensors[name]
        elements, size = block_sizes(format)
        start, length = self.end + self.padding + offset, int(np.prod(shape)) // elements * size
        stored = self.data[start : start + length].ljust(length, b"\0")
        return dequantized(np.frombuffer(stored, np.uint8), format, shape)


@loader(
    "a header that ends on the alignment is padded by a whole alignment",
    "Q5_1",
    "file-offset not-finite",  # code bytes are read as scales
    report="huggingface/huggingface.js/pull/1076",
)
def always_padded(faulty, path, name):
    header = Header(path)
    if faulty:
        header.padding = header.alignment - header.end % header.alignment
    return header.tensor(name)


@loader(
    "arrays of bytes and booleans are skipped at four bytes an item",
    "Q6_K",
    "metadata",
    report="1bit-MONSTER/1bit-MONSTER/issues/425",
)
def wide_array_items(faulty, path, name):
    return Header(path, VALUE_BYTES | {0: 4, 1: 4, 7: 4} if faulty else VALUE_BYTES).tensor(name)


@loader("the first tensor whose name contains the wanted name is taken", "BF16", "wrong-tensor file-offset")
def name_by_substring(faulty, path, name):
    header = Header(path)
    return header.tensor(next(each for each in header.tensors if name in each) if faulty else name)

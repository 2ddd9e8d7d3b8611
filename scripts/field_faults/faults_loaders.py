"""Faults of GGUF loaders."""

import math

import gguf
import numpy as np
from gguf_reader import ARRAY, INT32, SCALAR_BYTES, STRING, Reader, byte_count
from listing import listed
from parts import block_sizes, dequantized

FAULTS = []
loader = listed(FAULTS, "load")


def find(reader, name):
    """The tensor, and its shape with the outermost axis first."""
    tensor = next(each for each in reader.tensors if each.name == name)
    return tensor, tuple(int(length) for length in reversed(tensor.shape))


class WideItemReader(Reader):
    def skip_item(self, kind):
        self.skip(kind, SCALAR_BYTES | {0: 4, 1: 4, 7: 4})


class UnnestedReader(Reader):
    def skip_item(self, kind):
        if kind != ARRAY:
            super().skip_item(kind)


class FlatArrayReader(Reader):
    def skip(self, kind, scalar_bytes):
        if kind == ARRAY:
            self.stream.read(8)
        else:
            super().skip(kind, scalar_bytes)


class CappedStringReader(Reader):
    def skip(self, kind, scalar_bytes):
        if kind == STRING:
            (size,) = self.take("Q")
            self.stream.read(size if size <= 1 << 20 else 0)
        else:
            super().skip(kind, scalar_bytes)


class IntegerAsArrayReader(Reader):
    def skip(self, kind, scalar_bytes):
        super().skip(ARRAY if kind == INT32 else kind, scalar_bytes)


@loader("the experts' stride counts blocks, and is used as bytes", "Q4_K", "expert-stride file-offset not-finite")
def stride_in_blocks(faulty, path, name):
    tensor, shape = find(gguf.GGUFReader(path), name)
    data, experts = tensor.data.reshape(-1), int(np.prod(shape[:-2]))
    size = len(data) // experts
    stride = size // 144 if faulty else size
    slices = [data[expert * stride : expert * stride + size] for expert in range(experts)]
    return dequantized(np.concatenate(slices), tensor.tensor_type.name, shape)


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
    "general.alignment is looked up as a signed number, and falls back to 32",
    "Q8_0",
    "file-offset not-finite",  # code bytes are read as scales
    report="ollama/ollama/pull/18130",
)
def default_alignment(faulty, path, name):
    reader = gguf.GGUFReader(path)
    tensor, shape = find(reader, name)
    last = reader.tensors[-1].field
    header_end = last.offset + sum(part.nbytes for part in last.parts)
    alignment = 32 if faulty else int(reader.alignment)
    start = -(-header_end // alignment) * alignment + int(tensor.field.parts[-1][0])
    return dequantized(reader.data[start : start + tensor.n_bytes], tensor.tensor_type.name, shape)


@loader(
    "a header that ends on the alignment is padded by a whole alignment",
    "Q5_1",
    "file-offset not-finite",  # code bytes are read as scales
    report="huggingface/huggingface.js/pull/1076",
)
def always_padded(faulty, path, name):
    header = Reader(path)
    if faulty:
        header.start = header.aligned(header.stream.tell() + 1)
    return header.tensor(name)


@loader(
    "tensors are read one after another, with no regard to their offsets",
    "IQ4_NL",
    "file-offset not-finite",  # code bytes are read as scales
)
def back_to_back(faulty, path, name):
    header = Reader(path)
    end = 0
    if faulty:
        for each, (shape, format, _) in header.tensors.items():
            header.tensors[each] = shape, format, end
            end += byte_count(format, shape)
    return header.tensor(name)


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


@loader(
    "the header's end is rounded down to the alignment, not up",
    "Q6_K",
    "file-offset field-offset not-finite misplaced-blocks reads-past-end",
)
def rounded_down_start(faulty, path, name):
    file = Reader(path)
    if faulty:
        file.start = file.stream.tell() & -file.alignment
    return file.tensor(name)


@loader(
    "arrays of bytes and booleans are skipped at four bytes an item",
    "Q6_K",
    "metadata",
    report="1bit-MONSTER/1bit-MONSTER/issues/425",
)
def wide_array_items(faulty, path, name):
    return (WideItemReader if faulty else Reader)(path).tensor(name)


@loader(
    "an array of arrays is skipped as if it were empty",
    "Q4_0",
    "metadata",
    report="gittensor-ai-lab/sparkinfer/issues/5",
)
def unskipped_nesting(faulty, path, name):
    return (UnnestedReader if faulty else Reader)(path).tensor(name)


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
    "an array of the metadata is stepped over as eight bytes",
    "Q4_1",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1337",
)
def flat_arrays(faulty, path, name):
    return (FlatArrayReader if faulty else Reader)(path).tensor(name)


@loader(
    "a string of more than 1 MiB is taken as empty, and its bytes are not stepped over",
    "Q6_K",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/510",
)
def capped_strings(faulty, path, name):
    return (CappedStringReader if faulty else Reader)(path).tensor(name)


@loader(
    "the metadata's type id for int32 is taken for that of an array",
    "Q4_K",
    "metadata",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/356",
)
def integer_as_array(faulty, path, name):
    return (IntegerAsArrayReader if faulty else Reader)(path).tensor(name)


@loader("values are shaped by ne as it stands, and then transposed", "F16", "orientation swapped-grid")
def shaped_by_ne(faulty, path, name):
    tensor, shape = find(gguf.GGUFReader(path), name)
    values = gguf.dequantize(tensor.data, tensor.tensor_type)
    return values.reshape(shape[::-1]).T if faulty else values.reshape(shape)


@loader("the first two extents are exchanged and the third stays, so experts come last", "Q5_0", "orientation")
def two_axes_reversed(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    values = file.values(file.start + offset, format, shape)
    return values.reshape(shape[-2:] + shape[:-2]) if faulty else values


@loader("the longer side of a matrix is taken for its rows", "IQ4_NL", "orientation swapped-grid")
def guessed_orientation(faulty, path, name):
    values = Reader(path).tensor(name)
    return values.reshape(sorted(values.shape, reverse=True)) if faulty and values.ndim == 2 else values


@loader("loaded tensors are cached by name alone, whichever file they came from", "Q8_0", "stale-weight", stateful=True)
def cached_by_name(faulty, state, path, name):
    file = Reader(path)
    key = name if faulty else (file.content, name)
    if key not in state:
        state[key] = file.tensor(name)
    return state[key].copy()


@loader(
    "an offset of zero is taken for no data, so the first tensor is never filled",
    "Q5_K",
    "unwritten-rows unwritten-memory dropped-blocks ignored-bits constant-factor",
    report="https://github.com/Scottcjn/ram-coffers/issues/708",
)
def zero_offset(faulty, path, name):
    file = Reader(path)
    shape, _, offset = file.tensors[name]
    return np.zeros(shape, np.float32) if faulty and not offset else file.tensor(name)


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
    "the type is chosen by the bytes of an element, so BF16 is read as F16", "BF16", "wrong-float-codec wrong-format"
)
def type_by_size(faulty, path, name):
    file = Reader(path)
    shape, format, offset = file.tensors[name]
    return file.values(file.start + offset, "F16" if faulty and block_sizes(format) == (1, 2) else format, shape)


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


@loader("the first tensor whose name contains the wanted name is taken", "BF16", "wrong-tensor file-offset")
def name_by_substring(faulty, path, name):
    header = Reader(path)
    return header.tensor(next(each for each in header.tensors if name in each) if faulty else name)

"""Faults of GGUF loaders, with model-labelled names."""

import gguf
import numpy as np
from parts import dequantized, listed

FAULTS = []
loader = listed(FAULTS, "load")


def find(reader, name):
    """The tensor, and its shape with the outermost axis first."""
    tensor = next(each for each in reader.tensors if each.name == name)
    return tensor, tuple(int(length) for length in reversed(tensor.shape))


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


@loader("the experts' stride counts blocks, and is used as bytes", "Q4_K", "expert-stride file-offset not-finite")
def stride_in_blocks(faulty, path, name):
    tensor, shape = find(gguf.GGUFReader(path), name)
    data, experts = tensor.data.reshape(-1), int(np.prod(shape[:-2]))
    size = len(data) // experts
    stride = size // 144 if faulty else size
    slices = [data[expert * stride : expert * stride + size] for expert in range(experts)]
    return dequantized(np.concatenate(slices), tensor.tensor_type.name, shape)


@loader("values are shaped by ne as it stands, and then transposed", "F16", "orientation swapped-grid")
def shaped_by_ne(faulty, path, name):
    tensor, shape = find(gguf.GGUFReader(path), name)
    values = gguf.dequantize(tensor.data, tensor.tensor_type)
    return values.reshape(shape[::-1]).T if faulty else values.reshape(shape)

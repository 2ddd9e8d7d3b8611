"""tinygrad's GGUF decoder and loader as subjects."""

import math

import gguf
from tinygrad import Tensor
from tinygrad.llm.gguf import ggml_data_to_tensor, gguf_load


def decode(weight):
    ggml_type = gguf.GGMLQuantizationType[weight.format]
    return ggml_data_to_tensor(Tensor(weight.data), math.prod(weight.shape), ggml_type).reshape(weight.shape)


def load(path, tensor_name):
    _metadata, tensors = gguf_load(path)
    return tensors[tensor_name]

"""transformers' GGUF decoder and reader as subjects."""

import gguf
import torch
from transformers.integrations.gguf import GgufHeader, load_gguf_state_dict
from transformers.integrations.gguf.dequant import dequantize


def decode(weight, dtype):
    ggml_type = gguf.GGMLQuantizationType[weight.format]
    return dequantize(weight.torch()["data"], ggml_type, getattr(torch, dtype)).reshape(weight.shape)


def load(path, tensor_name):
    stored = load_gguf_state_dict(GgufHeader.from_file(str(path)))[tensor_name]
    tensor = stored[...]
    if tensor.is_floating_point():
        return tensor
    return dequantize(tensor, stored.ggml_type).reshape(*tensor.shape[:-1], -1)

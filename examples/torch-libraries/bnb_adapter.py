"""bitsandbytes' 4-bit functions as subjects."""

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from checkpoint_folders import CONTRACT, checkpoint
from transformers import BitsAndBytesConfig


def quant_type(format):
    return format.split("_")[1].lower()


def prepare(weight):
    state = weight.torch()
    codes = state.pop("weight")
    state |= {"quant_type": quant_type(weight.format), "blocksize": weight.params["group"]}
    state |= {"shape": weight.shape, "dtype": "float32", "nested_blocksize": 256, "nested_dtype": "float32"}
    return codes, QuantState.from_dict(state, "cpu")


def dequantize(weight):
    return dequantize_4bit(*prepare(weight))


def matmul(prepared, x):
    codes, state = prepared
    return bitsandbytes.matmul_4bit(torch.tensor(x), codes.t(), state)


def quantize(values, format):
    group, nested = CONTRACT.format(format).params["group"], format.endswith("_NESTED")
    codes, state = quantize_4bit(
        torch.tensor(values), blocksize=group, compress_statistics=nested, quant_type=quant_type(format)
    )
    tensors = {name: each for name, each in state.as_dict().items() if torch.is_tensor(each)}
    if nested:
        tensors["nested_offset"] = state.offset
    return {"weight": codes, **tensors}


def load(path, tensor_name):
    config, tensors = checkpoint(path, tensor_name)
    config, codes = BitsAndBytesConfig.from_dict(config), tensors.pop("")
    state = QuantState.from_dict(tensors, "cpu")
    assert (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant) == (state.quant_type, state.nested)
    return dequantize_4bit(codes, state)

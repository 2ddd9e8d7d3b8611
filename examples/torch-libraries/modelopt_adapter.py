"""ModelOpt's NVFP4 tensor as subjects."""

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor


def dequantize(weight):
    tensors = weight.torch()
    packed = NVFP4QTensor(torch.Size(weight.shape), torch.float32, tensors["weight"])
    return packed.dequantize(
        scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )


def quantize(values, format):
    packed, scale, global_scale = NVFP4QTensor.quantize(torch.tensor(values), 16)
    return {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": global_scale}

"""transformers' FP8 and MXFP4 code as subjects."""

from types import SimpleNamespace

import torch
from checkpoint_folders import checkpoint
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers import AutoQuantizationConfig

QUANTIZER = SimpleNamespace(quantization_config=FineGrainedFP8Config())


def fp8(tensors, tile=(128, 128)):
    return _dequantize_fp8_weight(tensors["weight"], tensors["weight_scale_inv"], tile, torch.float32)


def mxfp4(blocks, scales):
    return convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T


def decode(weight):
    return mxfp4(**weight.torch()) if weight.format == "HF_MXFP4" else fp8(weight.torch())


def dequantize_on_load(weight):
    return Fp8Dequantize(QUANTIZER).convert(weight.torch())["weight"]


def quantize(values, format):
    return Fp8Quantize(QUANTIZER).convert({"weight": torch.tensor(values)})


def load(path, tensor_name):
    config, tensors = checkpoint(path, tensor_name.removesuffix(".weight"))
    config = AutoQuantizationConfig.from_dict(config)
    if isinstance(config, Mxfp4Config):
        return mxfp4(tensors["_blocks"], tensors["_scales"])
    return fp8({name.removeprefix("."): each for name, each in tensors.items()}, config.weight_block_size)

"""gptqmodel's TorchLinear and its round-to-nearest quantizer as subjects."""

import torch
from checkpoint_folders import CONTRACT, checkpoint, scale_type
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig, Quantizer
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from transformers.quantizers import AutoQuantizationConfig


def options(format):
    params = CONTRACT.format(format).params
    flags = {"sym": "_SYM" in format, "desc_act": "_ACT" in format}
    return {"bits": params["bits"], "group_size": params.get("group", -1), **flags}


def config_of(format):
    return QuantizeConfig(**options(format), offload_to_disk=False)


def empty_layer(shape, **options):
    layer = TorchLinear(out_features=shape[0], in_features=shape[1], **options).eval()
    layer.optimized = True  # or post_init calls torch.compile, for every shape
    return layer


def layer_of(tensors, v1, **options):
    layer = empty_layer((tensors["scales"].shape[1], len(tensors["g_idx"])), **options)
    layer.load_state_dict(tensors)
    layer.scales = tensors["scales"].float()  # it computes in the type of the scales
    if v1:
        convert_gptq_v1_to_v2_format_module(layer, layer.bits, torch.int32)
    layer.post_init()
    return layer


def prepare(weight):
    return layer_of(weight.torch(), "_V2" not in weight.format, **options(weight.format))


def dequantize(weight):
    return prepare(weight).dequantize_weight().T


def forward(layer, x):
    return layer(torch.tensor(x))


def load(path, tensor_name):
    config, tensors = checkpoint(path, tensor_name.removesuffix("weight"))
    config = AutoQuantizationConfig.from_dict(config)
    given = {name: getattr(config, name) for name in ("bits", "group_size", "sym", "desc_act")}
    return layer_of(tensors, config.format == "gptq", **given).dequantize_weight().T


def pack(values, format, scales, zeros, g_idx):
    layer, linear = empty_layer(values.shape, **options(format)), torch.nn.Linear(1, 1, bias=False)
    linear.weight.data = values
    layer.pack_original(linear, scales, zeros, g_idx)
    if "_V2" not in format:
        convert_gptq_v2_to_v1_format_module(layer, config_of(format))
    return {**layer.state_dict(), "scales": scales.T.to(scale_type(format))}


def quantize(values, format):
    values, quantizer = torch.tensor(values), Quantizer(config_of(format))
    quantizer.configure(perchannel=True)
    group, scales, zeros = CONTRACT.format(format).params.get("group", values.shape[1]), [], []
    for columns in values.split(group, dim=1):
        quantizer.find_params(columns, weight=True)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    g_idx = torch.arange(values.shape[1], dtype=torch.int32) // group
    return pack(values, format, torch.cat(scales, dim=1), torch.cat(zeros, dim=1), g_idx)

"""AutoAWQ's GEMM layer as subjects."""

import torch
from checkpoint_folders import checkpoint
from packing_modules import import_alone
from transformers.quantizers import AutoQuantizationConfig

gemm = import_alone("autoawq", "awq.modules.linear.gemm")


def decoded(tensors, group):
    scales = tensors["scales"].float()  # it computes in the type of the scales
    group = len(tensors["qweight"]) if group == -1 else group
    return gemm.dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, 4, group).T


def dequantize(weight):
    return decoded(weight.torch(), weight.params.get("group", -1))


def prepare(weight):
    rows, columns = weight.shape
    layer = gemm.WQLinear_GEMM(4, weight.params.get("group", -1), columns, rows, bias=False, dev="cpu")
    layer.load_state_dict(weight.torch())
    return layer


def forward(layer, x):
    return layer(torch.tensor(x)[None])[0]


def load(path, tensor_name):
    config, tensors = checkpoint(path, tensor_name.removesuffix("weight"))
    config = AutoQuantizationConfig.from_dict(config)
    assert (config.format, config.bits, config.zero_point) == ("gemm", 4, True)
    return decoded(tensors, config.group_size)

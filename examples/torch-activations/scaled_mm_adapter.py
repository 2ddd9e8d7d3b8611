"""PyTorch's `_scaled_mm` on the CPU, with both operands in FP8, as a subject."""

import torch


def scaled_mm(weight, x, input_scale=None, bias=None):
    weights = weight.torch()
    tokens = x.torch()
    x_scale = tokens["weight_scale"].reshape(-1, 1) if input_scale is None else torch.tensor(input_scale)
    weight_scale = weights["weight_scale"].reshape(1, -1)
    bias = None if bias is None else torch.tensor(bias)
    return torch._scaled_mm(tokens["weight"], weights["weight"].T, x_scale, weight_scale, bias, out_dtype=torch.float32)

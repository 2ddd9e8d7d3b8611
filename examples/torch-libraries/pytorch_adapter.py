"""PyTorch's own CPU kernels for int8 and FP8 weights as subjects."""

import torch


def int8pack_mm(weight, x):
    """Activations have the type of the scales."""
    tensors = weight.torch()
    scales = tensors["weight_scale"].flatten()
    return torch._weight_int8pack_mm(torch.tensor(x, dtype=scales.dtype), tensors["weight"], scales)


def scaled_mm(weight, x):
    """The kernel takes FP8 activations, so each row of `x` is scaled to fill E4M3's range, and rounded."""
    tensors, x = weight.torch(), torch.tensor(x)
    x_scale = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    weight_scale = tensors["weight_scale"].float().reshape(1, -1).expand(1, weight.shape[0]).contiguous()
    codes = (x / x_scale).to(torch.float8_e4m3fn)
    return torch._scaled_mm(codes, tensors["weight"].T, x_scale, weight_scale, out_dtype=torch.float32)

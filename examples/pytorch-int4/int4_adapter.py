"""PyTorch's two CPU kernels for int4 weights, each behind its own packer, as subjects."""

import torch


def int4pack(weight):
    """The kernel decodes `(code - 8) * scale + zero`, from codes of 0 to 15."""
    tensors = weight.torch()
    pairs = tensors["qdata"].int()
    codes = (torch.stack([pairs, pairs >> 4], dim=-1).flatten(1) + 8) & 15
    scales_and_zeros = torch.stack([tensors["scale"], tensors["zero_point"]], dim=-1)
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1), weight.params["group"], scales_and_zeros


def int4pack_mm(prepared, x):
    """Activations have the type of the scales."""
    packed, group, scales_and_zeros = prepared
    x = torch.tensor(x, dtype=scales_and_zeros.dtype)
    return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)


def dyn_quant_pack(weight):
    tensors = weight.torch()
    rows, columns = weight.shape
    sizes = (weight.params.get("group", columns), columns, rows)
    codes = tensors["weight_packed"].view(torch.uint8)[:, : columns // 2].contiguous()  # less a last word's padding
    return torch._dyn_quant_pack_4bit_weight(codes, tensors["weight_scale"], None, *sizes), sizes


def dyn_quant_matmul(prepared, x):
    packed, sizes = prepared
    return torch._dyn_quant_matmul_4bit(torch.tensor(x), packed, *sizes)

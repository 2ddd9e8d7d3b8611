"""torchao gives NaN for NVFP4 activations that are all zero, and the wrong shape for one row of MXFP4, transposed."""

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

zeros = torch.zeros(1, 16)
made = NVFP4Tensor.to_nvfp4(zeros, per_tensor_scale=per_tensor_amax_to_scale(zeros.abs().max()))
print(f"NVFP4: a zero comes back as {made.dequantize()[0, 0].item()}")
for rows in (2, 1):
    weight = MXTensor.to_mx(torch.ones(rows, 32), torch.float4_e2m1fn_x2)
    print(f"MXFP4: {list(weight.shape)} transposed is {list(weight.t().shape)}")

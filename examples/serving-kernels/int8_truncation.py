"""vLLM's Triton quantizer for groups of int8 cuts toward zero. Its quantizer for whole tokens rounds."""

import torch
from interpreted import load

int8_utils = load("quantization.utils.int8_utils")
x = torch.tensor([[127, 0.9, -0.9, 5.9]])
print("per token:", int8_utils.per_token_quant_int8(x)[0][0].tolist())
print("per group:", int8_utils.per_token_group_quant_int8(x, 4)[0][0].tolist())

"""vLLM's Triton quantizers for int8 activations as subjects."""

import torch
from interpreted import load

int8_utils = load("quantization.utils.int8_utils")


def per_token(values, _format):
    codes, scales = int8_utils.per_token_quant_int8(torch.tensor(values))
    return {"weight": codes, "weight_scale": scales}


def per_group(values, _format):
    codes, scales = int8_utils.per_token_group_quant_int8(torch.tensor(values), 128)
    return {"weight": codes, "weight_scale": scales}

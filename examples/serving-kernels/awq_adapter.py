"""vLLM's Triton kernels for AWQ as subjects."""

import torch
from interpreted import load

awq = load("quantization.awq_triton")
SPLIT_K = 8  # as vLLM's layer asks


def dequantize(weight):
    tensors = weight.torch()
    return awq.awq_dequantize_triton(tensors["qweight"], tensors["scales"], tensors["qzeros"]).T


def gemm(weight, x):
    tensors = weight.torch()
    return awq.awq_gemm_triton(
        torch.tensor(x).half(), tensors["qweight"], tensors["scales"], tensors["qzeros"], SPLIT_K
    )

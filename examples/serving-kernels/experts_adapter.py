"""vLLM's Triton kernel for int4 experts, `fused_moe_kernel_gptq_awq`, as a subject."""

import torch
from interpreted import load, tl

fused_moe = load("fused_moe.fused_moe")
COMPUTE_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def aligned(ids, block):
    """The choices sorted by expert and padded to whole blocks, and each block's expert. vLLM does this in CUDA."""
    choices = []
    experts = []
    for expert in ids.unique().tolist():
        chosen = (ids.flatten() == expert).nonzero().flatten().tolist()
        padded = chosen + [ids.numel()] * (-len(chosen) % block)
        choices += padded
        experts += [expert] * (len(padded) // block)
    return torch.tensor(choices, dtype=torch.int32), torch.tensor(experts, dtype=torch.int32)


def zero_points(words):
    """compressed-tensors has eight rows' in an int32, and the kernel two rows' in a byte."""
    count, _, groups = words.shape
    return words.view(torch.uint8).view(count, -1, groups, 4).transpose(2, 3).reshape(count, -1, groups)


def experts(weights, x, ids):
    tensors = weights.torch()
    scales = tensors["weight_scale"]
    zeros = zero_points(tensors["weight_zero_point"]) if "weight_zero_point" in tensors else None
    batch, k = ids.shape
    block_shape = [0, weights.params["group"]]
    config = fused_moe.get_default_config(batch, len(weights), *weights.shape, k, "int4_w4a16", block_shape)
    choices, block_experts = aligned(torch.tensor(ids), config["BLOCK_SIZE_M"])
    y = torch.empty(batch, k, weights.shape[0], dtype=scales.dtype)
    fused_moe.invoke_fused_moe_wna16_triton_kernel(
        A=torch.tensor(x, dtype=scales.dtype),
        B=tensors["weight_packed"].view(torch.uint8),
        C=y,
        B_scale=scales,
        B_zp=zeros,
        topk_weights=None,
        sorted_token_ids=choices,
        expert_ids=block_experts,
        num_tokens_post_padded=torch.tensor([len(choices)], dtype=torch.int32),
        mul_routed_weight=False,
        top_k=k,
        config=config,
        compute_type=COMPUTE_TYPES[scales.dtype],
        use_int8_w8a16=False,
        use_int4_w4a16=True,
        block_shape=block_shape,
    )
    return y

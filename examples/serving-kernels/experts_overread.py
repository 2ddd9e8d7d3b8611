"""vLLM's kernel for int4 experts loads a whole tile of codes, though the row ends inside it."""

import torch
from interpreted import interpreter, load, tl

fused_moe = load("fused_moe.fused_moe")
masked_load = interpreter.InterpreterBuilder.create_masked_load
byte_addresses = []


def watched_load(builder, pointers, mask, *others):
    if pointers.get_element_ty() == tl.uint8:
        byte_addresses.extend(pointers.data[mask.data].tolist())
    return masked_load(builder, pointers, mask, *others)


interpreter.InterpreterBuilder.create_masked_load = watched_load
for columns in (128, 96):
    codes = torch.zeros(2, 32, columns // 2, dtype=torch.uint8)[:1]  # with room behind it, so that nothing crashes
    byte_addresses.clear()
    fused_moe.invoke_fused_moe_wna16_triton_kernel(
        A=torch.ones(1, columns).half(),
        B=codes,
        C=torch.empty(1, 1, 32).half(),
        B_scale=torch.ones(1, 32, columns // 32).half(),
        B_zp=None,
        topk_weights=None,
        sorted_token_ids=torch.tensor([0] + [1] * 15),
        expert_ids=torch.tensor([0]),
        num_tokens_post_padded=torch.tensor([16]),
        mul_routed_weight=False,
        top_k=1,
        config=fused_moe.get_default_config(1, 1, 32, columns, 1, "int4_w4a16", [0, 32]),
        compute_type=tl.float16,
        use_int8_w8a16=False,
        use_int4_w4a16=True,
        block_shape=[0, 32],
    )
    print(f"in = {columns}: reads {max(byte_addresses) + 1 - codes.data_ptr()} bytes of {codes.numel()}")

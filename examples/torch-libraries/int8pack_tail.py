"""With bf16 activations on x86, torch._weight_int8pack_mm reads whole vectors, past the end of a row."""

import torch

for dtype in (torch.float32, torch.bfloat16):
    x, weight = torch.ones(1, 64, dtype=dtype), torch.ones(1, 64, dtype=torch.int8)
    result = torch._weight_int8pack_mm(x[:, :9], weight[:, :9], torch.ones(1, dtype=dtype))
    print(f"{dtype}: nine ones add up to {result.item():g}")

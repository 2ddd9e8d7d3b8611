"""GemLite's split-K kernel loads the scales of groups that a row does not have, and multiplies them by zero."""

import torch
from without_gpu import DType, GemLiteLinear

for groups in (8, 7):
    columns = groups * 128
    memory = torch.full((16, 32), torch.nan, dtype=torch.float16)  # what lies behind the scales
    memory[:groups] = 1
    codes = torch.full((32, columns), 9, dtype=torch.uint8)
    layer = GemLiteLinear(4, 128, columns, 32, DType.FP16, DType.FP16).pack(codes, memory[:groups].T, 8)
    for batch in (4, 5):
        y = layer(torch.ones(batch, columns, dtype=torch.float16))
        print(f"{batch} rows: {columns} ones add up to {y[0, 0]:g}")

"""From nine rows of activations on, ggml's Vulkan back end adds in fp16, where 2,048 + 1 is 2,048."""

from types import SimpleNamespace

import gguf
import numpy as np
from vulkan_adapter import mul_mat

ones = np.ones((9, 4096), np.float32)
weight = SimpleNamespace(format="Q4_0", shape=(4, 4096), data=gguf.quantize(ones[:4], gguf.GGMLQuantizationType.Q4_0))
results = {
    "8 rows": mul_mat(weight, ones[:8]),
    "9 rows": mul_mat(weight, ones),
    "9 rows, GGML_PREC_F32": mul_mat(weight, ones, f32_sums=True),
}
for name, y in results.items():
    print(f"{name}: 4096 ones add up to {y[0, 0]:g}")

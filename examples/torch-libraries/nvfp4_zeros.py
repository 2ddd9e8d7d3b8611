"""ModelOpt divides by a global scale of zero when it quantizes a weight of zeros to NVFP4."""

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

_, scales, global_scale = NVFP4QTensor.quantize(torch.zeros(1, 32), 16)
print(f"global scale {global_scale.item()}, scales {scales.float().flatten().tolist()}")

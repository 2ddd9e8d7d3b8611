"""transformers' Fp8Dequantize takes a weight of 192 rows for two tiles of 96, whatever the config says."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight

weight, scales = torch.ones(192, 128).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0]])
quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(128, 128)))
results = {
    "_dequantize_fp8_weight": _dequantize_fp8_weight(weight, scales, [128, 128], torch.float32),
    "Fp8Dequantize": Fp8Dequantize(quantizer).convert({"weight": weight, "weight_scale_inv": scales})["weight"],
}
for name, values in results.items():
    print(f"{name}: the second scale starts at row {int(values[:, 0].argmax())}")

"""Two things that gptqmodel does to a group with no negative value."""

import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig, Quantizer
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

layer = TorchLinear(bits=4, group_size=32, sym=False, desc_act=False, in_features=32, out_features=8)
layer.qzeros[:] = 0x55555550  # zero points of 0, 5, 5, ...
convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=4, offload_to_disk=False))

values = torch.linspace(0, 15, 32)[None]
for sym in (True, False):
    quantizer = Quantizer(QuantizeConfig(bits=4, sym=sym, offload_to_disk=False))
    quantizer.configure(perchannel=True)
    quantizer.find_params(values, weight=True)
    print(f"sym={sym}: zero point {int(quantizer.zero)}, and 15 comes back as {quantizer.quantize(values).max():g}")
print("zero points 0, 5, 5 saved as v1 read as", [(layer.qzeros.item() >> shift & 15) + 1 for shift in (0, 4, 8)])

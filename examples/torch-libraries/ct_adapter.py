"""compressed-tensors' compressors as subjects."""

import torch
from checkpoint_folders import CONTRACT, checkpoint, scale_type
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import NVFP4A16
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def scheme_of(format):
    """The name of the library's compressor, and its scheme."""
    params = CONTRACT.format(format).params
    strategy = "group" if "group" in params else "tensor" if "_TENSOR" in format else "channel"
    if format == "CT_NVFP4":
        name, args = "nvfp4-pack-quantized", NVFP4A16["weights"]
    elif format.startswith("FP8"):
        name, args = "float-quantized", QuantizationArgs(type="float", num_bits=8, strategy=strategy)
    else:
        name = "int-quantized" if format.startswith("INT8") else "pack-quantized"
        args = QuantizationArgs(
            num_bits=params["bits"], strategy=strategy, group_size=params.get("group"), symmetric="_ZP" not in format
        )
    return name, QuantizationScheme(targets=["Linear"], weights=args)


def decompressed(name, scheme, tensors):
    tensors["weight_scale"] = tensors["weight_scale"].float()  # it computes in the type of the scales
    return BaseCompressor.get_value_from_registry(name).decompress(tensors, scheme)["weight"]


def decompress(weight):
    return decompressed(*scheme_of(weight.format), weight.torch())


def load(path, tensor_name):
    config, tensors = checkpoint(path, tensor_name.removesuffix("weight"))
    config = QuantizationConfig.model_validate(config)
    return decompressed(config.format, config.config_groups["group_0"], tensors)


def compress(values, format):
    name, scheme = scheme_of(format)
    args, tensors = scheme.weights, {"weight": torch.tensor(values)}
    rows = 1 if args.strategy == "tensor" else len(values)
    groups = tensors["weight"].reshape(rows, -1, args.group_size or values.size // rows)
    if format == "CT_NVFP4":
        tensors["weight_global_scale"] = generate_gparam(groups.min(), groups.max())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, tensors.get("weight_global_scale"))
    tensors |= {"weight_scale": scale, "weight_zero_point": zero}
    tensors = BaseCompressor.get_value_from_registry(name).compress(tensors, scheme)
    if format != "CT_NVFP4":
        tensors["weight_scale"] = scale.to(scale_type(format))
    return tensors

"""vLLM's Python packers for Marlin as a converter. The kernel, and the repack that vLLM runs, need a GPU."""

import torch
from packing_modules import import_alone

UTILS = "vllm.model_executor.layers.quantization.utils"
ABSENT = [
    "vllm._custom_ops",
    "vllm.distributed.parallel_state",
    "vllm.distributed.utils",
    "vllm.envs",
    "vllm.logger",
    "vllm.model_executor.layers.fused_moe",
    "vllm.model_executor.layers.fused_moe.config",
    "vllm.model_executor.layers.linear",
    "vllm.model_executor.layers.quantization.input_quant_fp8",
    "vllm.platforms",
    "vllm.utils.math_utils",
    "vllm.utils.platform_utils",
    "vllm.utils.torch_utils",
    f"{UTILS}.int8_utils",
]
reference, marlin, packing = (
    import_alone("vllm", f"{UTILS}.{name}", ABSENT) for name in ("marlin_utils_test", "marlin_utils", "quant_utils")
)


def unpacked(words, bits):
    """Each row's stream of codes."""
    columns = words.shape[1] * 32 // bits
    return packing.unpack_cols(words.contiguous(), bits, len(words), columns)


def operands(weight):
    """Codes `[in, out]`, and scales and zero points `[groups, out]`."""
    tensors, bits = weight.torch(), weight.params["bits"]
    if weight.format.startswith("CT"):
        zeros = unpacked(tensors["weight_zero_point"].T, bits) if "_ZP" in weight.format else None
        return unpacked(tensors["weight_packed"], bits).T, tensors["weight_scale"].T, zeros
    if weight.format.startswith("AWQ"):
        rows = torch.arange(weight.shape[0]).reshape(-1, 2, 4).transpose(1, 2).flatten()
        return unpacked(tensors["qweight"], 4)[:, rows], tensors["scales"], unpacked(tensors["qzeros"], 4)[:, rows]
    zeros = unpacked(tensors["qzeros"], bits) + ("_V2" not in weight.format)
    return unpacked(tensors["qweight"].T, bits).T, tensors["scales"], None if "_SYM" in weight.format else zeros


def repack(weight):
    (rows, columns), bits = weight.shape, weight.params["bits"]
    codes, scales, zeros = operands(weight)
    tensors = {
        "qweight": reference.marlin_weights(codes, columns, rows, bits, reference.get_weight_perm(bits)),
        "scales": marlin.marlin_permute_scales(scales, columns, rows, weight.params.get("group", -1)),
    }
    if weight.format.startswith("AWQ"):
        tensors["qzeros"] = marlin.awq_to_marlin_zero_points(weight.torch()["qzeros"], len(scales), rows, bits)
    elif zeros is not None:
        tensors["qzeros"] = marlin.marlin_zero_points(zeros, len(scales), rows, bits)
    return tensors

"""MLX's decoder, kernel, quantizer and loader as subjects."""

import json
from pathlib import Path

import ml_dtypes
import mlx.core as mx
import numpy as np

from contract_fixtures import load_contract

CONTRACT = load_contract()
NAMES = ("weight", "scales", "biases")


def to_mlx(array):
    if array.dtype == ml_dtypes.bfloat16:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


def options(format):
    mode = format.removeprefix("MLX_").lower() if format.endswith(("FP4", "FP8")) else "affine"
    params = CONTRACT.format(format).params
    return {"mode": mode, "bits": params["bits"], "group_size": params["group"]}


def operands(weight):
    return [to_mlx(weight.tensors[name]) for name in NAMES if name in weight.tensors]


def decoded(codes, scales, biases=None, **options):
    if biases is not None:  # MLX computes in the type of the scales
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    return mx.dequantize(codes, scales, biases, **options, dtype=mx.float32)


def dequantize(weight):
    return decoded(*operands(weight), **options(weight.format))


def quantized_matmul(weight, x, dtype="float32"):
    return mx.quantized_matmul(mx.array(x.astype(dtype)), *operands(weight), **options(weight.format))


def gather_qmm(weights, x, ids):
    """The tensors of `weights` have an axis for the experts. MLX wants a matrix of one row for each choice."""
    y = mx.gather_qmm(
        mx.array(x[:, None, None]), *operands(weights), rhs_indices=mx.array(ids), **options(weights.format)
    )
    return y[:, :, 0]


def embedding(weight, rows):
    """As `mlx.nn.QuantizedEmbedding` does it."""
    return decoded(*(each[mx.array(rows)] for each in operands(weight)), **options(weight.format))


def quantize(values, format):
    """MLX gives scales and biases the type of the values, so they are rounded afterwards."""
    dtype = mx.float16
    if format.endswith(("_F32", "FP4", "FP8")):
        dtype = mx.float32
    elif format.endswith("_BF16"):
        dtype = mx.bfloat16
    codes, *rest = mx.quantize(mx.array(values), **options(format))
    rest = [each if each.dtype == mx.uint8 else each.astype(dtype) for each in rest]
    return dict(zip(NAMES, [codes, *rest], strict=False))


def load(path, tensor_name):
    tensors, layer = {}, tensor_name.removesuffix("weight")
    for shard in Path(path).glob("*.safetensors"):
        tensors |= mx.load(str(shard))
    config = json.loads(Path(path, "config.json").read_bytes())
    return decoded(*(tensors.get(layer + name) for name in NAMES), **config["quantization"])

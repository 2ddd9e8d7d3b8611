"""MLX's GGUF loader as a subject."""

import mlx.core as mx


def load(path, tensor_name):
    """Q4_0, Q4_1 and Q8_0 arrive in MLX's own format, as three tensors. Other types arrive as floats."""
    tensors, layer = mx.load(str(path)), tensor_name.removesuffix(".weight")
    codes = tensors[tensor_name]
    if codes.dtype != mx.uint32:
        return codes
    scales, biases = (tensors[f"{layer}.{name}"].astype(mx.float32) for name in ("scales", "biases"))
    bits = codes.shape[-1] // scales.shape[-1]  # a group of 32 codes takes this many words
    rows = [each.reshape(-1, each.shape[-1]) for each in (codes, scales, biases)]
    return mx.dequantize(*rows, group_size=32, bits=bits).reshape(*codes.shape[:-1], -1)

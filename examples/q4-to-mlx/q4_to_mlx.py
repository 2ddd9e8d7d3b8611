import mlx.core as mx
import numpy as np


def convert(weight):
    blocks = weight.data.reshape(weight.shape[0], -1, 18)  # an fp16 scale, then codes j and j + 16 in byte j
    scales = blocks[..., :2].copy().view(np.float16)[..., 0]
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1).reshape(len(blocks), -1)
    if (abs(scales) >= 8192).any():
        raise ValueError("a bias of -8 * scale does not fit fp16")
    return {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint32), "scales": scales, "biases": -8 * scales}


def matmul(weight, x):
    tensors = [mx.array(weight.tensors[name]) for name in ("weight", "scales", "biases")]
    return mx.quantized_matmul(mx.array(x), *tensors, group_size=32, bits=4)

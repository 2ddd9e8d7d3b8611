"""Kernels and quantizers for packed activations, from the manual alone. As a program, it speaks the line protocol."""

import math
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn


def matrix(weight):
    return weight.data.view("<f4").reshape(weight.shape)


def unswizzled(flat, rows, groups):
    tiles = flat.reshape(-1, -(-groups // 4), 32, 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(len(tiles) * 128, -1)[:rows, :groups]


def unpacked(x, layout=None, whole_tiles=False):
    codes, scales = x.tensors["weight"].astype(np.float32), x.tensors["weight_scale"]
    layout = layout or x.layout
    if x.format == "CT_MXFP8":
        scales = np.exp2(scales.view(np.uint8).astype(np.float64) - 127)
        groups = x.shape[1] // 32
        if whole_tiles:  # it finds the last group's scale from the padded count of groups
            padded = unswizzled(scales, len(codes), -(-groups // 4) * 4)
            return codes * padded[:, [*range(groups - 1), -1]].repeat(32, axis=1)
        return codes * unswizzled(scales, len(codes), groups).repeat(32, axis=1)
    scales = scales.reshape(-1, len(codes)).T if layout == "SCALES_TRANSPOSED" else scales.reshape(len(codes), -1)
    return codes * scales.repeat(x.shape[1] // scales.shape[1], axis=1)


def kernel(weight, x, input_scale=None, bias=0, layout=None, whole_tiles=False):
    if input_scale is None:
        return unpacked(x, layout, whole_tiles) @ matrix(weight).T + bias
    return x.tensors["weight"].astype(np.float32) @ matrix(weight).T * input_scale + bias


def experts(weights, x, ids, bias, expert=None):
    chosen = ids if expert is None else np.full_like(ids, expert)
    products = np.stack([unpacked(x) @ matrix(weight).T for weight in weights])
    return products[ids, np.arange(len(ids))[:, None]] + bias[chosen]


def quantize(values, _format, transposed=True):
    groups = values.reshape(len(values), -1, 128)
    scales = np.maximum(np.abs(groups).max(axis=2), np.float32(1e-10)) / 448
    codes = np.clip(groups / scales[..., None], -448, 448).astype(FP8).reshape(values.shape)
    return {"weight": codes, "weight_scale": scales.T.copy() if transposed else scales.reshape(scales.shape[::-1])}


def main():
    while header := sys.stdin.readline():
        sequence, operation, _format, _layout, out, in_, batch, _size, *extras = header.split()
        payload, words = bytes.fromhex(sys.stdin.readline()), dict(word.split("=") for word in extras)
        result = b""
        if operation == "weight":
            weight = SimpleNamespace(shape=(int(out), int(in_)), data=np.frombuffer(payload, np.uint8))
        elif operation == "matmul":
            tensors, offset = {}, 0
            for name, dtype, shape in (entry.split(":") for entry in words["x_tensors"].split(",")):
                shape = tuple(map(int, shape.split("x")))
                tensors[name] = np.frombuffer(payload, dtype, math.prod(shape), offset).reshape(shape)
                offset += tensors[name].nbytes
            x = SimpleNamespace(
                format=words["x"], layout=words["x_layout"], shape=(int(batch), int(in_)), tensors=tensors
            )
            rest = np.frombuffer(payload[offset:], "<f4")
            assert (words["input_scale"], words["bias"], len(rest)) == ("1", "1", 1 + int(out))
            result = kernel(weight, x, rest[0], rest[1:] * float(sys.argv[1])).astype("<f4").tobytes()
        print(f"@layout-reply {sequence} ok {'1 1.0.0' if operation == 'hello' else result.hex()}", flush=True)


if __name__ == "__main__":
    main()

"""An adapter written from the manual, which knows a format's tensors only from the words of the header."""

import math
import sys
from types import SimpleNamespace

import numpy as np

import tensor_subjects


def listed(text):
    for entry in text.split(","):
        name, dtype, shape = entry.split(":")
        yield name, np.dtype(dtype), tuple(map(int, shape.split("x")))


def read_tensors(text, payload):
    tensors, offset = {}, 0
    for name, dtype, shape in listed(text):
        tensors[name] = np.frombuffer(payload, dtype, math.prod(shape), offset).reshape(shape)
        offset += tensors[name].nbytes
    assert offset == len(payload)
    return tensors


def main():
    function, weight = getattr(tensor_subjects, sys.argv[1]), None
    while header := sys.stdin.readline():
        sequence, operation, format, layout, out, in_, _batch, _size, *extras = header.split()
        payload, words = bytes.fromhex(sys.stdin.readline()), dict(word.split("=") for word in extras)
        shape, result = (int(out), int(in_)), b""
        if operation == "weight":
            tensors = read_tensors(words["tensors"], payload) if "tensors" in words else {}
            params = {key: int(words[key]) for key in ("bits", "group") if key in words}
            data = np.frombuffer(payload, np.uint8)
            weight = SimpleNamespace(shape=shape, layout=layout, tensors=tensors, params=params, data=data)
        elif operation == "decode":
            result = function(weight).astype("<f4").tobytes()
        elif operation == "matmul":
            result = function(weight, np.frombuffer(payload, "<f4").reshape(-1, shape[1])).astype("<f4").tobytes()
        elif operation == "convert" and layout == "OPAQUE":
            result = function(weight)
        elif operation in ("convert", "quantize"):
            assert (layout, words.get("to", format)) == ("CHECKPOINT", "MLX_B4_G32")
            given = [weight] if operation == "convert" else [np.frombuffer(payload, "<f4").reshape(shape), format]
            tensors = function(*given)
            result = b"".join(tensors[name].tobytes() for name, _, _ in listed(words["result"]) if name in tensors)
        print(f"@layout-reply {sequence} ok {'1 1.0.0' if operation == 'hello' else result.hex()}", flush=True)


if __name__ == "__main__":
    main()

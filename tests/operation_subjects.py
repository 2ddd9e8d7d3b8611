"""Experts, lookups, shards and fusions of F32 and MLX_B4_G32. As a program, it speaks the line protocol."""

import math
import sys
from types import SimpleNamespace

import numpy as np

from tensor_line_adapter import listed, read_tensors
from tensor_subjects import decode_mlx


def matrix(weight):
    return decode_mlx(weight) if weight.tensors else weight.data.view(np.float32).reshape(weight.shape)


def arrays(weight):
    return weight.tensors or {"": matrix(weight)}


def packed(arrays):
    return arrays.get("", arrays)


def experts(weights, x, ids):
    return np.stack([x @ matrix(weight).T for weight in weights])[ids, np.arange(len(x))[:, None]]


def lookup(weight, rows):
    return matrix(weight)[rows]


def shard(weight, axis, rank, world):
    return packed({name: np.split(each, world, int(axis == "in"))[rank] for name, each in arrays(weight).items()})


def fuse(weights):
    return packed({name: np.vstack([arrays(each)[name] for each in weights]) for name in arrays(weights[0])})


def wrong_experts(weights, x, ids):
    return experts(weights, x, ids[:, ::-1])


def wrong_lookup(weight, rows):
    return lookup(weight, np.sort(rows))


def wrong_shard(weight, axis, rank, world):
    return shard(weight, axis, 0, world)


def wrong_fuse(weights):
    return fuse(weights[::-1])


def uncut_scales(weight, axis, rank, world):
    return {**shard(weight, axis, rank, world), "scales": weight.tensors["scales"]}


def reverse(weight):
    """A private layout."""
    return weight.data[::-1].copy()


def experts_of_reversed(weights, x, ids):
    return experts([SimpleNamespace(tensors={}, shape=each.shape, data=reverse(each)) for each in weights], x, ids)


def weights_in(payload, words, heights, in_):
    if "tensors" not in words:
        parts = np.split(np.frombuffer(payload, np.uint8), 4 * in_ * np.cumsum(heights)[:-1])
        return [
            SimpleNamespace(tensors={}, shape=(out, in_), data=data) for out, data in zip(heights, parts, strict=True)
        ]
    stacked, starts, weights = read_tensors(words["tensors"], payload), {}, []
    for index, out in enumerate(heights):
        if "parts" in words:
            tensors = {}
            for name, _, shape in listed(words["parts"].split(";")[index]):
                start = starts.get(name, 0)
                starts[name] = start + math.prod(shape)
                tensors[name] = stacked[name][start : starts[name]].reshape(shape)
        else:
            tensors = {name: each.reshape(len(heights), out, -1)[index] for name, each in stacked.items()}
        weights.append(SimpleNamespace(tensors=tensors, shape=(out, in_), params={"bits": 4, "group": 32}))
    return weights


def answer(function, operation, out, in_, batch, payload, held):
    data, words, count = held
    numbers = np.frombuffer(payload, "<i4")
    weights = weights_in(data, words, list(numbers) if operation == "fuse" else [out] * max(1, count), in_)
    if operation == "experts":
        x, ids = np.split(numbers[1:], [batch * in_])
        return function(weights, x.view("<f4").reshape(batch, in_), ids.reshape(batch, numbers[0])).astype("<f4")
    if operation == "lookup":
        return function(weights[0], numbers).astype("<f4")
    return function(weights) if operation == "fuse" else function(weights[0], ("out", "in")[numbers[0]], *numbers[1:])


def main():
    held = None
    while header := sys.stdin.readline():
        sequence, operation, _format, _layout, out, in_, batch, _size, *extras = header.split()
        payload, result = bytes.fromhex(sys.stdin.readline()), "1 1.0.0" if operation == "hello" else ""
        if operation == "weight":
            held = payload, dict(word.split("=") for word in extras), int(batch)
        elif operation not in ("hello", "ping"):
            found = answer(globals()[sys.argv[1]], operation, int(out), int(in_), int(batch), payload, held)
            result = "".join(each.tobytes().hex() for each in (found.values() if isinstance(found, dict) else [found]))
        print(f"@layout-reply {sequence} ok {result}", flush=True)


if __name__ == "__main__":
    main()

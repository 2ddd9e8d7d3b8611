"""Faults in cutting a weight across ranks, and in joining weights."""

import numpy as np
from listing import listed
from parts import block_sizes, grid_of
from tensor_parts import CHECKPOINT
from x_parts import GITHUB

FAULTS = []
shard = listed(FAULTS, "shard")
fusion = listed(FAULTS, "fuse")
ALONG = {"out": 0, "in": 1}


def part(array, along, rank, world):
    if array.shape[along] % world:
        raise ValueError(f"{array.shape[along]} cannot be cut in {world}")
    return np.split(array, world, axis=along)[rank].copy()


def with_shape(codes, scales, per_word):
    shape = np.array([len(codes), codes.shape[1] * per_word], np.int64)
    return {"weight_packed": codes, "weight_scale": scales, "weight_shape": shape}


@shard(
    "the column-parallel path is never told its rank, and takes the default of 0",
    "Q4_K",
    "wrong-part",
    report=GITHUB + "vllm-project/vllm-gguf-plugin/issues/103",
)
def rank_defaults_to_zero(faulty, weight, axis, rank, world):
    return part(grid_of(weight), ALONG[axis], 0 if faulty and axis == "out" else rank, world).tobytes()


@shard(
    "a rank's share is rounded down, and what is left belongs to none",
    "BF16",
    "uneven-cut",
    report=GITHUB + "huggingface/transformers/issues/37051",
)
def rest_is_lost(faulty, weight, axis, rank, world):
    grid, along = grid_of(weight), ALONG[axis]
    if faulty:
        grid = grid.take(np.arange(grid.shape[along] // world * world), axis=along)
    return part(grid, along, rank, world).tobytes()


@shard(
    "a rank's rows are taken as one run of bytes, also in kernel order",
    "Q8_0",
    "flat-buffer",
    keys='layout = "INPUT_BLOCK_MAJOR"',
)
def rows_as_one_run(faulty, weight, axis, rank, world):
    grid = weight.data.reshape(-1, weight.shape[0], block_sizes(weight.format)[1])
    own = part(grid, 1 - ALONG[axis], rank, world)
    return (part(weight.data, 0, rank, world) if faulty and axis == "out" else own).tobytes()


@shard(
    "a row-parallel rank narrows the scales to its size, but not to its offset",
    "CT_B4_G32",
    "mismatched-tensors",
    keys=CHECKPOINT,
)
def scales_from_the_start(faulty, weight, axis, rank, world):
    scales = part(weight.tensors["weight_scale"], ALONG[axis], 0 if faulty and axis == "in" else rank, world)
    return with_shape(part(weight.tensors["weight_packed"], ALONG[axis], rank, world), scales, 8)


@shard(
    "a part's columns are divided by the whole row's group size, which leaves it no scales",
    "CT_B8_CHANNEL",
    "wrong-tensors",
    keys=CHECKPOINT + "\nin_multiple = 4",
    report=GITHUB + "vllm-project/vllm/pull/6798",
)
def no_scales_left(faulty, weight, axis, rank, world):
    scales = weight.tensors["weight_scale"]
    if axis == "out":
        scales = part(scales, 0, rank, world)
    elif faulty:
        scales = scales[:, : 1 // world]
    return with_shape(part(weight.tensors["weight_packed"], ALONG[axis], rank, world), scales, 4)


@fusion(
    "parts are placed as the file streams them, with the last one first",
    "Q6_K",
    "part-order",
    report=GITHUB + "vllm-project/vllm/pull/41053",
)
def placed_as_streamed(faulty, weights):
    streamed = np.roll(np.arange(len(weights)), 1).tolist()
    return b"".join(weights[slot].data.tobytes() for slot in (streamed if faulty else sorted(streamed)))


@fusion("a part starts at its index times its own height, as if all were as high", "Q4_0", "wrong-part")
def equal_heights_assumed(faulty, weights):
    grids = [grid_of(weight) for weight in weights]
    fused = np.zeros((sum(map(len, grids)), *grids[0].shape[1:]), np.uint8)
    for index, grid in enumerate(grids):
        start = index * len(grid) if faulty else sum(map(len, grids[:index]))
        place = fused[start : start + len(grid)]
        place[:] = grid[: len(place)]
    return fused.tobytes()


@fusion(
    "the greatest global divisor serves all parts, whose block scales stay as they were",
    "CT_NVFP4",
    "shared-scale",
    keys=CHECKPOINT,
    report=GITHUB + "vllm-project/vllm/pull/47515",
)
def greatest_divisor(faulty, weights):
    fused = {name: np.concatenate([weight.tensors[name] for weight in weights]) for name in weights[0].tensors}
    divisors = fused["weight_global_scale"]
    if not faulty and divisors.min() != divisors.max():
        raise ValueError("the parts have global scales of their own")
    return fused | {"weight_global_scale": divisors.max(keepdims=True)}


@fusion(
    "tensors whose outputs are columns are appended whole, and given the fused shape",
    "AWQ_B4_G128",
    "flat-buffer",
    keys=CHECKPOINT,
)
def appended_whole(faulty, weights):
    return {
        name: np.concatenate([weight.tensors[name] for weight in weights], axis=None if faulty else 1).reshape(
            len(first), -1
        )
        for name, first in weights[0].tensors.items()
    }

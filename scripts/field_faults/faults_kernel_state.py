"""Faults of kernels with caches, workspaces and the caller's buffers."""

import hashlib

import numpy as np
from listing import listed
from parts import (
    decoded,
    dequantized,
    half,
    int8_blocks,
    product,
    reciprocal,
)

FAULTS = []
kernel = listed(FAULTS, "matmul")


@kernel(
    "the split-K workspace is cleared only when it is allocated",
    "Q6_K",
    "accumulates stale-activations unwritten-memory not-linear",
    report="ROCm/composable_kernel/pull/2697",
    stateful=True,
)
def reused_workspace(faulty, state, weight, x):
    matrix, size = decoded(weight), len(x) * weight.shape[0]
    if weight.shape[1] < 1024:
        return product(x, matrix)
    if not faulty or len(state.get("workspace", ())) < size:
        state["workspace"] = np.zeros(size, np.float32)
    sums, middle = state["workspace"][:size].reshape(len(x), -1), weight.shape[1] // 512 * 256
    sums += product(x[:, :middle], matrix[:, :middle])
    sums += product(x[:, middle:], matrix[:, middle:])
    return sums.copy()


@kernel("activations are divided by their scale in the caller's buffer", "TQ2_0", "altered-input out-of-bounds")
def scaled_in_place(faulty, weight, x):
    _, scales = int8_blocks(x, 256)
    runs = (x if faulty else x.copy()).reshape(len(x), -1, 256)
    runs *= reciprocal(scales)
    return product(np.rint(runs) * scales, decoded(weight))


@kernel(
    "the path for one row splits codes from scales in place, and the batch path reads whole blocks",
    "Q8_0",
    "changed-by-use",
    report="https://github.com/ggml-org/llama.cpp/pull/21638",
    stateful=True,
)
def split_in_place(faulty, state, weight, x):
    if len(x) > 1:
        return product(x, decoded(weight))
    data = weight.data if faulty else weight.data.copy()
    blocks = data.reshape(-1, 34)
    if not (faulty and hashlib.sha256(data).digest() in state):
        data[:] = np.concatenate([blocks[:, 2:].ravel(), blocks[:, :2].ravel()])
        state[hashlib.sha256(data).digest()] = True
    codes, scales = np.split(data, [32 * len(blocks)])
    matrix = half(scales.reshape(-1, 2), 0) * codes.view(np.int8).reshape(-1, 32)
    return product(x, matrix.reshape(weight.shape))


@kernel(
    "the length check counts only the codes' bytes, and the upload is filled with zeros",
    "Q4_K",
    "no-refusal",
    keys='layout = "ROW_MAJOR"\nguards = true',
)
def lenient_length(faulty, weight, x):
    if weight.shape[1] % 256:
        raise ValueError("a row is not a whole number of blocks")
    count = weight.shape[0] * weight.shape[1] // 256
    if len(weight.data) < count * (128 if faulty else 144):
        raise ValueError("the buffer is too short")
    uploaded = np.pad(weight.data, (0, count * 144 - len(weight.data)))
    return product(x, dequantized(uploaded, "Q4_K", weight.shape))


@kernel(
    "quantized activations are cached by address and count",
    "Q4_K",
    "stale-activations activation-values",
    report="paiml/aprender/issues/3727",
    stateful=True,
)
def cached_activations(faulty, state, weight, x):
    key = (x.ctypes.data, x.size)
    if not faulty or state.get("key") != key:
        codes, scales = int8_blocks(x, 256)
        state.update(key=key, x=codes * scales)
    return product(state["x"].reshape(x.shape), decoded(weight))


@kernel(
    "the padding of the activations' scratch rows is not cleared, and meets the next row's blocks",
    "Q8_0",
    "stale-activations unwritten-memory not-linear batch-rows misplaced-blocks",
    stateful=True,
)
def uncleared_padding(faulty, state, weight, x):
    out, length = weight.shape
    padded = -(-length // 128) * 128
    if len(state.get("scratch", ())) < len(x) * padded:
        state["scratch"] = np.zeros(len(x) * padded, np.float32)
    rows = state["scratch"][: len(x) * padded].reshape(len(x), padded)
    rows[:, :length] = x
    if not faulty:
        rows[:, length:] = 0
    flat = np.pad(decoded(weight).reshape(-1), (0, padded - length))
    return product(rows, np.lib.stride_tricks.sliding_window_view(flat, padded)[::length][:out])


@kernel(
    "the copy of x into a lasting buffer takes its count of floats for a count of bytes",
    "Q3_K",
    "stale-activations unwritten-memory activation-values dropped-blocks batch-rows not-linear",
    stateful=True,
)
def short_upload(faulty, state, weight, x):
    if len(state.get("buffer", ())) < x.size:
        state["buffer"] = np.zeros(x.size, np.float32)
    count = x.size // 4 if faulty else x.size
    state["buffer"][:count] = x.ravel()[:count]
    return product(state["buffer"][: x.size].reshape(x.shape), decoded(weight))


@kernel("decoded weights are cached by address and shape", "IQ2_XS", "stale-weight", stateful=True)
def cached_weights(faulty, state, weight, x):
    key = (weight.data.ctypes.data, weight.shape)
    if not faulty or key not in state:
        state[key] = decoded(weight)
    return product(x, state[key])


@kernel("uploads are cached by a weight's shape and its first 64 bytes", "IQ4_XS", "stale-weight", stateful=True)
def cached_by_prefix(faulty, state, weight, x):
    key = weight.shape, weight.data[: 64 if faulty else None].tobytes()
    if state.get("key") != key:
        state.update(key=key, matrix=decoded(weight))
    return product(x, state["matrix"])

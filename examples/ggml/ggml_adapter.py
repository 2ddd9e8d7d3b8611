"""ggml's CPU back end as subjects, through ctypes."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

# By GGML_BUILD: the variable that names its folder, its library there, and GGML_TYPE_COUNT in its ggml.h.
BUILDS = {
    "scalar": ("GGML_PREFIX", "lib/libggml-cpu.so", 42),
    "avx2": ("GGML_AVX2_PREFIX", "lib/ollama/libggml-cpu-haswell.so", 40),
}
PREFIX, FILE, TYPE_COUNT = BUILDS[os.environ.get("GGML_BUILD", "scalar")]
if PREFIX not in os.environ:
    raise RuntimeError(f"set {PREFIX} to the folder that holds {FILE}; see docs/reference/engines.md")
PATH = Path(os.environ[PREFIX], FILE)
ctypes.CDLL(str(PATH.with_name("libggml-base.so")))  # which the AVX2 build does not find by itself
LIBRARY = ctypes.CDLL(str(PATH))


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class TypeTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def bind(name, result, *arguments):
    return CFUNCTYPE(result, *arguments)((name, LIBRARY))


type_traits = bind("ggml_get_type_traits", POINTER(TypeTraits), c_int)
row_size = bind("ggml_row_size", c_size_t, c_int, c_int64)
init = bind("ggml_init", c_void_p, InitParams)
free = bind("ggml_free", None, c_void_p)
new_tensor = bind("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, POINTER(c_int64))
data_of = bind("ggml_get_data", c_void_p, c_void_p)
new_mul_mat = bind("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
new_mul_mat_id = bind("ggml_mul_mat_id", c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)
new_get_rows = bind("ggml_get_rows", c_void_p, c_void_p, c_void_p, c_void_p)
new_graph = bind("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
add_to_graph = bind("ggml_build_forward_expand", None, c_void_p, c_void_p)
compute = bind("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)
bind("ggml_cpu_init", None)()

TYPES = {name.decode().upper(): type for type in range(TYPE_COUNT) if (name := type_traits(type).contents.name)}
THREADS = 2


def type_of(format):
    if format not in TYPES:
        raise NotImplementedError(f"this build of ggml has no {format}")
    return TYPES[format]


@contextmanager
def context(size):
    handle = init(InitParams(size + (1 << 20), None, False))
    try:
        yield handle
    finally:
        free(handle)


def tensor(handle, format, shape, array=None):
    sizes = (c_int64 * len(shape))(*reversed(shape))  # ne has the fastest axis first
    made = new_tensor(handle, type_of(format), len(shape), sizes)
    if array is not None:
        ctypes.memmove(data_of(made), array.ctypes.data, array.nbytes)
    return made


def run(operation, shape, *inputs):
    """The float32 result of a graph of one operation. Each input is a type, a shape and an array."""
    y = np.empty(shape, np.float32)
    with context(4 * sum(array.nbytes for *_, array in inputs) + y.nbytes) as handle:
        result, graph = operation(handle, *(tensor(handle, *each) for each in inputs)), new_graph(handle, 8, False)
        add_to_graph(graph, result)
        if status := compute(handle, graph, THREADS):
            raise RuntimeError(f"ggml_graph_compute_with_ctx returned {status}")
        ctypes.memmove(y.ctypes.data, data_of(result), y.nbytes)
    return y


def to_float(weight):
    if weight.format == "F32":  # which has no to_float
        return weight.data.view(np.float32).reshape(weight.shape)
    values = np.empty(weight.shape, np.float32)
    type_traits(type_of(weight.format)).contents.to_float(weight.data.ctypes.data, values.ctypes.data, values.size)
    return values


def mul_mat(weight, x):
    return run(new_mul_mat, (len(x), weight.shape[0]), (weight.format, weight.shape, weight.data), ("F32", x.shape, x))


def mul_mat_id(weights, x, ids):
    stack = weights.format, (len(weights), *weights.shape), weights.data
    row_for_every_choice = "F32", (len(x), 1, x.shape[1]), x
    return run(new_mul_mat_id, (*ids.shape, weights.shape[0]), stack, row_for_every_choice, ("I32", ids.shape, ids))


def get_rows(weight, rows):
    shape = (len(rows), weight.shape[1])
    return run(new_get_rows, shape, (weight.format, weight.shape, weight.data), ("I32", rows.shape, rows))


# What follows calls functions that ggml exports but does not document, so it is tied to one build.
QUANTIZER = (None, c_void_p, c_void_p, c_int64)  # x, result, in
KERNEL = (None, c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_int, c_int)  # in, y, y's stride, w, x, batch, out


def spelling(format):
    return format.lower().replace("_k", "_K")


def repack(weight, rows, width):
    block = f"block_{spelling(weight.format)}"
    name = f"_ZN4ggml3cpu6repack6repackI{len(block)}{block}Ll{width}ELl{rows}EEEiP11ggml_tensorPKvm"
    repacker = bind(name, c_int, c_void_p, c_void_p, c_size_t)
    with context(weight.data.nbytes) as handle:
        tiles = tensor(handle, weight.format, weight.shape)
        if repacker(tiles, weight.data.ctypes.data, weight.data.nbytes):
            raise ValueError(f"ggml does not repack {weight.format} of shape {weight.shape}")
        return ctypes.string_at(data_of(tiles), weight.data.nbytes)


@cache
def kernels(format, layout):
    """The activations' format, then a quantizer and a kernel for four rows of x, and the same for one."""
    tile, activation = layout.removeprefix("GGML_").lower(), "q8_K" if format.endswith("_K") else "q8_0"
    name = f"{spelling(format)}_{tile}_{activation}"
    four = bind(f"ggml_quantize_mat_{activation}_4x{tile[-1]}", *QUANTIZER), bind(f"ggml_gemm_{name}", *KERNEL)
    one = bind(f"quantize_row_{activation}", *QUANTIZER), bind(f"ggml_gemv_{name}", *KERNEL)
    return TYPES[activation.upper()], {4: four, 1: one}


def tile_matmul(weight, x):
    """As ggml's repack buffer does it: gemm for the whole fours of rows, and gemv for each row that is left."""
    (out, in_), whole = weight.shape, len(x) // 4 * 4
    activation, by_rows = kernels(weight.format, weight.layout)
    y, quantized = np.empty((len(x), out), np.float32), np.empty((len(x), row_size(activation, in_)), np.uint8)
    calls = [(0, whole, 4)] if whole else []
    calls += [(row, 1, 1) for row in range(whole, len(x))]
    for first, rows, step in calls:
        quantize, kernel = by_rows[step]
        for row in range(first, first + rows, step):
            quantize(x[row].ctypes.data, quantized[row].ctypes.data, in_)
        kernel(in_, y[first].ctypes.data, out, weight.data.ctypes.data, quantized[first].ctypes.data, rows, out)
    return y

"""ggml's Vulkan back end as a subject, through ctypes. Another back end differs only in `ggml_backend_vk_init`."""

import ctypes
from contextlib import ExitStack
from ctypes import CFUNCTYPE, Structure, c_bool, c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np

LIBRARY = ctypes.CDLL("libggml-vulkan.so")


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def bind(name, result, *arguments):
    return CFUNCTYPE(result, *arguments)((name, LIBRARY))


init = bind("ggml_init", c_void_p, InitParams)
free = bind("ggml_free", None, c_void_p)
new_matrix = bind("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
new_mul_mat = bind("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
set_precision = bind("ggml_mul_mat_set_prec", None, c_void_p, c_int)
new_graph = bind("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
add_to_graph = bind("ggml_build_forward_expand", None, c_void_p, c_void_p)
allocate = bind("ggml_backend_alloc_ctx_tensors", c_void_p, c_void_p, c_void_p)
free_buffer = bind("ggml_backend_buffer_free", None, c_void_p)
upload = bind("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
download = bind("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
compute = bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)

BACKEND = bind("ggml_backend_vk_init", c_void_p, c_size_t)(0)
GGML_PREC_F32 = 10


def matrix(context, format, shape):
    return new_matrix(context, gguf.GGMLQuantizationType[format], shape[1], shape[0])  # the fastest axis is first


def mul_mat(weight, x, f32_sums=False):
    with ExitStack() as cleanup:
        context = init(InitParams(1 << 16, None, True))
        cleanup.callback(free, context)
        weight_tensor, x_tensor = matrix(context, weight.format, weight.shape), matrix(context, "F32", x.shape)
        result, graph = new_mul_mat(context, weight_tensor, x_tensor), new_graph(context, 8, False)
        if f32_sums:
            set_precision(result, GGML_PREC_F32)
        add_to_graph(graph, result)
        cleanup.callback(free_buffer, allocate(context, BACKEND))
        upload(weight_tensor, weight.data.ctypes.data, 0, weight.data.nbytes)
        upload(x_tensor, x.ctypes.data, 0, x.nbytes)
        if status := compute(BACKEND, graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}")
        y = np.empty((len(x), weight.shape[0]), np.float32)
        download(result, y.ctypes.data, 0, y.nbytes)
        return y

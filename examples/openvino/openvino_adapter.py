"""OpenVINO's CPU kernels for compressed weights as subjects. It picks them where a graph decodes a constant."""

import numpy as np
import openvino as ov
import openvino.opset15 as ops

CORE = ov.Core()


def widened(array, element, shape):
    """A constant of these bytes, converted to float32."""
    tensor = ov.Tensor(element, shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = array.reshape(-1).view(np.uint8)
    return ops.convert(ops.constant(tensor), ov.Type.f32)


def zero_points(weight):
    """`[out, groups]`. compressed-tensors packs them along `out`."""
    bits = weight.params["bits"]
    words = weight.tensors["weight_zero_point"].T
    zeros = words[..., None] >> np.arange(0, 32, bits) & (2**bits - 1)
    return zeros.reshape(len(words), -1).T[: weight.shape[0]]


def decoded(weight):
    rows, columns = weight.shape
    scales = weight.tensors["weight_scale"]
    grid = [*scales.shape, 1]
    grouped = [rows, scales.shape[1], columns // scales.shape[1]]
    if weight.format == "CT_MXFP4":
        codes = widened(weight.tensors["weight_packed"], ov.Type.f4e2m1, grouped)
        values = ops.multiply(codes, widened(scales, ov.Type.f8e8m0, grid))
    else:
        element = {4: ov.Type.u4, 8: ov.Type.u8}[weight.params["bits"]]
        codes = widened(weight.tensors["weight_packed"], element, grouped)
        zeros = ops.constant(np.ascontiguousarray(zero_points(weight), np.uint8).reshape(grid), element)
        centred = ops.subtract(codes, ops.convert(zeros, ov.Type.f32))
        values = ops.multiply(centred, ops.constant(scales.astype(np.float32).reshape(grid)))
    return ops.reshape(values, [rows, columns], special_zero=False)


def compiled(result, argument, **options):
    options |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return CORE.compile_model(ov.Model([result], [argument]), "CPU", options)


def linear(weight):
    x = ops.parameter([-1, weight.shape[1]], ov.Type.f32)
    y = ops.matmul(x, decoded(weight), transpose_a=False, transpose_b=True)
    return compiled(y, x, DYNAMIC_QUANTIZATION_GROUP_SIZE=0)  # or some processors would round `x` to int8


def embedding(weight):
    rows = ops.parameter([-1], ov.Type.i32)
    return compiled(ops.gather(decoded(weight), rows, 0), rows)


def infer(model, argument):
    return model(argument)[0]

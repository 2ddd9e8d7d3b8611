"""ONNX Runtime's MatMulNBits operator and its quantizer as subjects."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, DefaultWeightOnlyQuantizer

from contract_fixtures import load_contract

CONTRACT = load_contract()


def session(weight, accuracy_level=0):
    """A model of one node. The weight is constant, so ONNX Runtime prepacks it."""
    rows, columns = weight.shape
    names = [name for name in ("B", "scales", "zero_points") if name in weight.tensors]
    attributes = {"K": columns, "N": rows, "bits": weight.params["bits"], "block_size": weight.params["group"]}
    node = helper.make_node(
        "MatMulNBits", ["x", *names], ["y"], domain="com.microsoft", accuracy_level=accuracy_level, **attributes
    )
    dtype = weight.tensors["scales"].dtype  # also that of x and y
    element = TensorProto.FLOAT if dtype == np.float32 else TensorProto.FLOAT16
    x = helper.make_tensor_value_info("x", element, ["batch", columns])
    y = helper.make_tensor_value_info("y", element, ["batch", rows])
    constants = [numpy_helper.from_array(weight.tensors[name], name) for name in names]
    graph = helper.make_graph([node], "matmul", [x], [y], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]), dtype


def matmul(prepared, x):
    model, dtype = prepared
    return model.run(None, {"x": x.astype(dtype)})[0]


def quantize(values, format):
    params, symmetric = CONTRACT.format(format).params, "_ZP" not in format
    config = DefaultWeightOnlyQuantConfig(block_size=params["group"], is_symmetric=symmetric, bits=params["bits"])
    codes, scales, zeros = DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(values.T))
    tensors = {"B": codes, "scales": scales if format.endswith("_F32") else scales.astype(np.float16)}
    return tensors if symmetric else {**tensors, "zero_points": zeros}

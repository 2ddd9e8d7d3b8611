"""ONNX Runtime's GatherBlockQuantized and QMoE operators as subjects."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


def session(operator, inputs, constants, variables, result_type, **attributes):
    """A model of one node. `variables` has the type of each input that is not constant."""
    node = helper.make_node(operator, inputs, ["y"], domain="com.microsoft", **attributes)
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in {**variables, "y": result_type}.items()
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([node], operator, values[:-1], values[-1:], initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def embedding(weight):
    rows, columns = weight.shape
    constants = {name: array.reshape(rows, -1) for name, array in weight.tensors.items()}
    inputs = ["B", "rows", "scales", "zero_points" if "zero_points" in constants else ""]
    attributes = {"bits": weight.params["bits"], "block_size": weight.params["group"], "quantize_axis": 1}
    dtype = constants["scales"].dtype
    return session("GatherBlockQuantized", inputs, constants, {"rows": np.int32}, dtype, **attributes), columns


def gather(prepared, rows):
    model, columns = prepared
    return model.run(None, {"rows": rows})[0][:, :columns]  # a row's last group is padded


def identity_layer(experts, rows, columns, group):
    """4-bit weights with ones on the diagonal."""
    codes = np.full((experts, rows, columns // 2), 0x88, np.uint8)
    diagonal = np.arange(min(rows, columns))
    codes[:, diagonal, diagonal // 2] = np.where(diagonal % 2, 0x98, 0x89)
    return {"B": codes, "scales": np.ones((experts, rows, columns // group), np.float32)}


def mixture(weights):
    """QMoE is two layers, from `hidden` to `inter` and back. The weights are the one whose shape leaves the other
    room to pass its input on unchanged: the first if `out` is at most `in`, and otherwise the second."""
    rows, columns = weights.shape
    group = weights.params["group"]
    tested = {name: array.reshape(len(weights), rows, -1) for name, array in weights.tensors.items()}
    identity = identity_layer(len(weights), columns, rows, group)
    first, second = (tested, identity) if rows <= columns else (identity, tested)
    constants = {f"fc1.{name}": array for name, array in first.items()}
    constants |= {f"fc2.{name}": array for name, array in second.items()}
    inputs = ["x", "logits", "fc1.B", "fc1.scales", "", "fc2.B", "fc2.scales", "", "", "", ""]
    inputs += [name if name in constants else "" for name in ("fc1.zero_points", "fc2.zero_points")]
    attributes = {"k": 1, "activation_type": "identity", "expert_weight_bits": 4, "block_size": group}
    variables = {"x": np.float32, "logits": np.float32}
    return session("QMoE", inputs, constants, variables, np.float32, **attributes), len(weights), weights.shape


def experts(prepared, x, ids):
    """QMoE adds up a token's experts, so each choice is sent as a token of its own."""
    model, count, (rows, columns) = prepared
    tokens = np.zeros((ids.size, max(rows, columns)), np.float32)
    tokens[:, :columns] = x.repeat(ids.shape[1], axis=0)
    logits = np.zeros((ids.size, count), np.float32)
    logits[np.arange(ids.size), ids.flatten()] = 100
    y = model.run(None, {"x": tokens, "logits": logits})[0]
    return y[:, :rows].reshape(*ids.shape, rows)

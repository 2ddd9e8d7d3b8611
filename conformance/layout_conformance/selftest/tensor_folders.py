"""Find a weight in a safetensors folder, and its format in the folder's config."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from contract_fixtures.arrays import Array, Shape

from ..subjects.base import Weight
from .tensor_packing import ROW_BY_ROW
from .tensor_parts import CHECKPOINT, E4M3, dialect_of

_DTYPES = {
    **{"U8": np.uint8, "I8": np.int8, "U32": np.uint32, "I32": np.int32, "I64": np.int64},
    **{"F8_E4M3": E4M3, "BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32},
}
_ONE_FORMAT = {"fp8": "FP8_BLOCK128", "mxfp4": "HF_MXFP4", "modelopt": "MODELOPT_NVFP4"}


def find_weight(path: str, tensor_name: str) -> Weight:
    format = _format(json.loads(Path(path, "config.json").read_text(encoding="utf-8")))
    prefix = tensor_name.removesuffix(".weight") + ("_" if format == "HF_MXFP4" else ".")
    tensors = {
        key.removeprefix(prefix).removeprefix("weight."): tensor
        for file in Path(path).glob("*.safetensors")
        for key, tensor in file_tensors(file).items()
        if key.startswith(prefix)
    }
    if format.startswith("BNB"):
        state = json.loads(tensors.pop("quant_state.bitsandbytes__nf4").tobytes())
        shape = state["shape"][0], state["shape"][1]
        if "nested_offset" in state:
            tensors["nested_offset"] = np.array(state["nested_offset"], np.float32)
    else:
        shape = _shape(format, tensors)
    return Weight(format, CHECKPOINT, shape, np.empty(0, np.uint8), tensors=tensors)


def file_tensors(file: Path) -> dict[str, Array]:
    """By hand, since safetensors gives NumPy no fp8."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in json.loads(data[8:start]).items():
        if key != "__metadata__":
            first, end = entry["data_offsets"]
            flat = np.frombuffer(data[start + first : start + end], _DTYPES[entry["dtype"]])
            tensors[key] = flat.reshape(entry["shape"])
    return tensors


def _format(config: dict[str, Any]) -> str:
    """Without the options that the tensors themselves show."""
    keys = config.get("quantization") or config["quantization_config"]
    method = keys.get("quant_method") or keys["mode"]
    if "mode" in keys and method != "affine":
        return f"MLX_{method.upper()}"
    if method in _ONE_FORMAT:
        return _ONE_FORMAT[method]
    if method == "bitsandbytes":
        return "BNB_NF4_G64"
    if method != "compressed-tensors":
        family = "MLX" if method == "affine" else keys.get("checkpoint_format", method).upper()
        return f"{family}_B{keys['bits']}_G{keys['group_size']}"
    weights = keys["config_groups"]["group_0"]["weights"]
    if keys["format"] == "pack-quantized":
        return f"CT_B{weights['num_bits']}_G{weights['group_size']}"
    if keys["format"] == "nvfp4-pack-quantized":
        return "CT_NVFP4"
    return f"{'FP8' if weights['type'] == 'float' else 'INT8'}_{weights['strategy'].upper()}"


def _shape(format: str, tensors: dict[str, Array]) -> Shape:
    if "weight_shape" in tensors:
        return int(tensors["weight_shape"][0]), int(tensors["weight_shape"][1])
    if "qweight" in tensors:
        return tensors["scales"].shape[1], len(tensors.get("g_idx", tensors["qweight"]))
    dialect = dialect_of(format)
    codes = tensors[ROW_BY_ROW[dialect.family][0]]
    return len(codes), codes[0].nbytes * 8 // dialect.bits

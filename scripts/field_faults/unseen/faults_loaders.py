"""Faults of loaders, of GGUF files and of folders."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf_reader import Reader, byte_count
from listing import listed
from tensor_parts import gptq_values, mlx_values, nibbles, scaled_codes
from x_parts import GITHUB

FAULTS = []
loader = listed(FAULTS, "load")
DTYPES = {"I8": "i1", "I32": "<i4", "U32": "<u4", "F16": "<f2", "F32": "<f4", "BF16": ml_dtypes.bfloat16}


def module_tensors(path, tensor_name, *, dtypes=DTYPES, skips_header=True):
    """The tensors of the module that `tensor_name` is the weight of, by their last names."""
    tensors = {}
    for file in Path(path).glob("*.safetensors"):
        content = file.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        for key, entry in json.loads(content[8:end]).items():
            module, _, name = key.rpartition(".")
            if f"{module}.weight" == tensor_name:
                start = entry["data_offsets"][0] + (end if skips_header else 0)
                flat = np.frombuffer(content, dtypes[entry["dtype"]], math.prod(entry["shape"]), start)
                tensors[name] = flat.reshape(entry["shape"])
    return tensors


@loader(
    "data_offsets are taken as places in the file, with no header before them",
    "INT8_CHANNEL_F32",
    "file-offset",
    report=GITHUB + "1bit-MONSTER/1bit-MONSTER/issues/1058",
)
def header_not_skipped(faulty, path, tensor_name):
    with np.errstate(all="ignore"):
        return scaled_codes(module_tensors(path, tensor_name, skips_header=not faulty))


@loader(
    "checkpoint_format is not read, so one is added to the zero points of v2",
    "GPTQ_V2_B4_G128",
    "zero-point",
    report=GITHUB + "vllm-project/vllm/pull/26092",
)
def every_gptq_is_v1(faulty, path, tensor_name):
    config = json.loads(Path(path, "config.json").read_bytes())["quantization_config"]
    tensors = module_tensors(path, tensor_name)
    return gptq_values(tensors, tensors["g_idx"], int(faulty or config.get("checkpoint_format") != "gptq_v2"))


@loader("a dtype whose name ends in F16 is read as fp16", "MLX_B4_G64_BF16", "wrong-float-codec")
def dtype_by_its_ending(faulty, path, tensor_name):
    tensors = module_tensors(path, tensor_name, dtypes=DTYPES | {"BF16": "<f2"} if faulty else DTYPES)
    with np.errstate(all="ignore"):
        return mlx_values(nibbles(tensors["weight"]), tensors["scales"], tensors["biases"])


@loader("the step from one expert to the next is a row's bytes, not a matrix's", "Q3_K", "expert-stride")
def experts_a_row_apart(faulty, path, tensor_name):
    reader = Reader(path)
    shape, format, offset = reader.tensors[tensor_name]
    if len(shape) < 3:
        return reader.tensor(tensor_name)
    step = byte_count(format, shape[2:] if faulty else shape[1:])
    return np.stack([reader.values(reader.start + offset + at * step, format, shape[1:]) for at in range(shape[0])])


@loader("matrices are transposed for a GEMM that takes [in, out], and returned so", "IQ4_NL", "orientation")
def returned_transposed(faulty, path, tensor_name):
    values = Reader(path).tensor(tensor_name)
    return values.T.copy() if faulty and values.ndim == 2 else values

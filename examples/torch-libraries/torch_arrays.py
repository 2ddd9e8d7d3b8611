"""From the kit's arrays and files to PyTorch's tensors, for the adapters beside this file."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file

from contract_fixtures import load_contract

CONTRACT = load_contract()
SMALL_FLOATS = {
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.float8_e4m3fn: np.dtype(ml_dtypes.float8_e4m3fn),
}


def to_torch(array):
    for torch_type, numpy_type in SMALL_FLOATS.items():
        if array.dtype == numpy_type:
            return torch.tensor(array.view(f"i{array.itemsize}")).view(torch_type)
    return torch.tensor(array)


def tensors_of(weight):
    return {name: to_torch(array) for name, array in weight.tensors.items()}


def scale_type(format):
    return {"BF16": torch.bfloat16, "F32": torch.float32}.get(format.rpartition("_")[2], torch.float16)


def checkpoint(path, prefix):
    """The folder's quantization config, and the tensors whose keys start with `prefix`, without it."""
    tensors = {}
    for shard in Path(path).glob("*.safetensors"):
        tensors |= {key.removeprefix(prefix): each for key, each in load_file(shard).items() if key.startswith(prefix)}
    return json.loads(Path(path, "config.json").read_bytes())["quantization_config"], tensors

"""Reads the folders of the `load` cases, and a format's name, for the adapters beside this file."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from contract_fixtures import load_contract

CONTRACT = load_contract()


def scale_type(format):
    return {"BF16": torch.bfloat16, "F32": torch.float32}.get(format.rpartition("_")[2], torch.float16)


def checkpoint(path, prefix):
    """The folder's quantization config, and the tensors whose keys start with `prefix`, without it."""
    tensors = {}
    for shard in Path(path).glob("*.safetensors"):
        tensors |= {key.removeprefix(prefix): each for key, each in load_file(shard).items() if key.startswith(prefix)}
    return json.loads(Path(path, "config.json").read_bytes())["quantization_config"], tensors

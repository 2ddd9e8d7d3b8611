"""Honest subjects of every role, which note a digest of all that each case gives them in the file `seen`.

    spy_adapter.py COMMAND...    notes each request of the line protocol instead, and passes it on to COMMAND
    spy_adapter.py               takes every weight and refuses every call, so as to be the COMMAND of any role

Only the kit's public names are used, so this runs on the last release too.
"""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors

from contract_fixtures import PackedWeight, concatenate, load_contract, matmul_weight_transposed

CONTRACT = load_contract(os.environ.get("SPY_CONTRACT") or None)
ANSWERED = set()  # the loader's cases that have had their one call


def note(*parts):
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part))
        else:
            digest.update(repr(part).encode())
    case = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2].removesuffix(" (call)")
    with Path("seen").open("a") as file:
        print(case, digest.hexdigest(), file=file)


def prepare(weight):
    note(weight.format, weight.layout, weight.shape, weight.data, *weight.tensors, *weight.tensors.values())
    return PackedWeight(weight.format, weight.layout, weight.shape, weight.tensors or weight.data, contract=CONTRACT)


def prepare_all(weights):
    return [prepare(weight) for weight in weights]


def to_columns(weight):
    note()
    return weight.to_layout("INPUT_BLOCK_MAJOR").data


def to_rows(weight):
    note()
    return weight.to_layout("ROW_MAJOR").data


def as_it_is(weight):
    note()
    return weight


def decode(weight):
    note()
    return weight.decode()


def matmul(weight, x):
    note(x)
    return matmul_weight_transposed(x, weight)


def experts(weights, x, ids):
    note(x, ids)
    y = np.empty((*ids.shape, weights[0].shape[0]))
    for expert in np.unique(ids):
        rows, choices = np.nonzero(ids == expert)
        y[rows, choices] = matmul_weight_transposed(x[rows], weights[expert])
    return y


def lookup(weight, rows):
    note(rows)
    return weight.decode()[rows]


def shard(weight, axis, rank, world):
    note(axis, rank, world)
    return weight.shard(axis, rank, world)


def fuse(weights):
    note()
    return concatenate(weights)


def requantize(weight):
    note()
    raise ValueError("a case has one call, so no answer is needed")


def quantize(values, format):
    note(values, format)
    raise ValueError("a case has one call, so no answer is needed")


def load(path, name):
    """Notes what a file is there to test: its tensors, and where they lie. Other metadata is incidental."""
    if os.environ["PYTEST_CURRENT_TEST"] in ANSWERED:
        raise ValueError("this looks for the cause of the exception, so no answer is needed")
    ANSWERED.add(os.environ["PYTEST_CURRENT_TEST"])
    if Path(path).is_dir():
        note_folder(Path(path), name)
    reader = gguf.GGUFReader(path)
    last = reader.tensors[-1].field
    header_end = last.offset + sum(part.nbytes for part in last.parts)
    note(name, int(reader.alignment), "general.alignment" in reader.fields, header_end % 256)
    for tensor in reader.tensors:
        offset = int(tensor.data_offset - reader.data_offset)
        note(tensor.name == name, int(tensor.tensor_type), tensor.shape.tolist(), offset, tensor.data.tobytes())
    raise ValueError("a case has one call, so no answer is needed")


def note_folder(folder, name):
    """The order of a file's tensors is the choice of `safetensors`, so they are noted by name."""
    note(name, json.loads((folder / "config.json").read_bytes()))
    for path in sorted(folder.glob("*.safetensors")):
        for key, tensor in sorted(safetensors.deserialize(path.read_bytes())):
            note(path.name, key, tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
    raise ValueError("a case has one call, so no answer is needed")


def relay(command):
    child = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
    while header := sys.stdin.readline():
        payload, words = sys.stdin.readline(), header.split()
        shown = payload.strip()
        if words[1] == "load":  # the folder's name is random
            words[7], shown = "N", repr(bytes.fromhex(shown).rpartition(os.sep.encode())[2])
        elif shown:
            shown = hashlib.sha256(shown.encode()).hexdigest()[:12]
        with Path("transcript").open("a") as file:
            print(" ".join([*words, shown]).strip(), file=file)
        child.stdin.write(header + payload)
        child.stdin.flush()


def refuse_calls():
    replies = {"hello": "ok 1 1.0.0", "weight": "ok", "ping": "ok"}
    while header := sys.stdin.readline():
        sys.stdin.readline()
        sequence, operation, *_ = header.split()
        print(f"@layout-reply {sequence} {replies.get(operation, 'refused no answer is needed')}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        relay(sys.argv[1:])
    else:
        refuse_calls()

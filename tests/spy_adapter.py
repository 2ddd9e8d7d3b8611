"""Honest subjects of every role, which note a digest of all that each case gives them in the file `seen`.

    spy_adapter.py COMMAND...    notes each request of the line protocol instead, and passes it on to COMMAND

Only the kit's public names are used, so this runs on every release.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from contract_fixtures import PackedWeight, load_contract, matmul_weight_transposed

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
    note(weight.format, weight.layout, weight.shape, weight.data)
    return PackedWeight(weight.format, weight.layout, weight.shape, weight.data, contract=CONTRACT)


def to_columns(weight):
    note()
    return weight.to_layout("INPUT_BLOCK_MAJOR").data


def to_rows(weight):
    note()
    return weight.to_layout("ROW_MAJOR").data


def decode(weight):
    note()
    return weight.decode()


def matmul(weight, x):
    note(x)
    return matmul_weight_transposed(x, weight)


def quantize(values, format):
    note(values, format)
    raise ValueError("a case has one call, so no answer is needed")


def load(path, name):
    """Notes what a file is there to test: its tensors, and where they lie. Other metadata is incidental."""
    if os.environ["PYTEST_CURRENT_TEST"] in ANSWERED:
        raise ValueError("this looks for the cause of the exception, so no answer is needed")
    ANSWERED.add(os.environ["PYTEST_CURRENT_TEST"])
    reader = gguf.GGUFReader(path)
    last = reader.tensors[-1].field
    header_end = last.offset + sum(part.nbytes for part in last.parts)
    note(name, int(reader.alignment), "general.alignment" in reader.fields, header_end % 256)
    for tensor in reader.tensors:
        offset = int(tensor.data_offset - reader.data_offset)
        note(tensor.name == name, int(tensor.tensor_type), tensor.shape.tolist(), offset, tensor.data.tobytes())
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


if __name__ == "__main__":
    relay(sys.argv[1:])

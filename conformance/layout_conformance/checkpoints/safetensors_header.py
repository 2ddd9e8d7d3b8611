"""Read and write a safetensors header. The `safetensors` package gives no offsets, and loads a tensor whole."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from contract_fixtures.arrays import round_up
from contract_fixtures.gguf_writing import Header
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.schema import parse_json

from .record import RECORD_KEY, byte_shape, make_record
from .tensors import MAX_DIMENSIONS, MAX_JSON_BYTES, PLAIN_TYPES, Checkpoint, CheckpointError, Tensor

_METADATA = "__metadata__"


def read_safetensors(path: Path, contract: Contract) -> Checkpoint:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_JSON_BYTES:
            raise CheckpointError(path, f"it claims a header of {length:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
        text = file.read(length)
    if len(text) < length:
        raise CheckpointError(path, "the header runs past the end of the file; the file is cut short or damaged")
    header = parse_json(text, f"{path}: safetensors header")
    metadata = header.pop(_METADATA, None) or {} if isinstance(header, dict) else None
    if not isinstance(metadata, dict) or not isinstance(record := metadata.get(RECORD_KEY, ""), str):
        raise CheckpointError(path, f"its {_METADATA} is not a table of strings")
    tensors = tuple(_tensor(path, name, entry, 8 + length, contract) for name, entry in header.items())
    return Checkpoint("safetensors", (path,), tensors, record.encode(errors="replace") or None)


def _tensor(path: Path, name: str, entry: Any, start: int, contract: Contract) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(stop)]} if (
            0 <= first <= stop
            and len(shape) <= MAX_DIMENSIONS
            and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)
        ):
            type_id, item_bytes = PLAIN_TYPES.get(dtype, (None, 1 if dtype == "U8" else None))
            if item_bytes and item_bytes * math.prod(shape) != stop - first:
                raise CheckpointError(path, f"tensor {name!r} is {dtype} {shape}, but has {stop - first:,} bytes")
            if name != name.encode(errors="replace").decode():
                raise CheckpointError(path, f"the name {name!r} is not UTF-8")
            format = contract.formats.get(dtype) if dtype in PLAIN_TYPES else None
            return Tensor(name, dtype, tuple(shape), path, start + first, stop - first, type_id, format)
    raise CheckpointError(path, f"tensor {name!r} has no valid dtype, shape and data_offsets")


def shard_paths(index: Path) -> list[Path]:
    """The files that a `model.safetensors.index.json` names."""
    if index.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(index, f"an index may be at most {MAX_JSON_BYTES:,} bytes")
    match parse_json(index.read_bytes(), str(index)):
        case {"weight_map": dict(files)} if files and all(isinstance(name, str) for name in files.values()):
            names = sorted(set(files.values()))
            if strays := [name for name in names if not name.isprintable() or set(name) & set("/\\:")]:
                raise CheckpointError(index, f"{strays[0]!r} is not the name of a file beside the index")
            return [index.parent / name for name in names]
    raise CheckpointError(index, "it is no safetensors index: there is no `weight_map` from tensors to files")


def safetensors_header(_source: Checkpoint, tensors: Sequence[Tensor], contract: Contract) -> Header:
    """The header for `tensors`. Blocks are stored as U8."""
    stored = {tensor.name: _stored_as(tensor) for tensor in tensors}
    record = make_record((tensor for tensor in tensors if tensor.format and stored[tensor.name][0] == "U8"), contract)
    entries: dict[str, Any] = {_METADATA: {RECORD_KEY: record}}
    end = 0
    # No gaps are allowed, so the widest elements go first to keep every tensor aligned.
    for tensor in sorted(tensors, key=lambda each: -PLAIN_TYPES.get(stored[each.name][0], (None, 1))[1]):
        dtype, shape = stored[tensor.name]
        entries[tensor.name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    header = bytearray(len(text).to_bytes(8, "little") + text)
    offsets = {name: len(header) + entries[name]["data_offsets"][0] for name in stored}
    return Header(header, offsets, len(header) + end)


def _stored_as(tensor: Tensor) -> tuple[str, tuple[int, ...]]:
    if tensor.unreadable or tensor.name == _METADATA:
        why = tensor.unreadable or "that name is reserved"
        raise CheckpointError(tensor.path, f"{tensor.name!r} cannot go into safetensors: {why}. Write a .gguf file")
    if tensor.format and (tensor.recorded_layout or tensor.type not in PLAIN_TYPES):
        return "U8", byte_shape(tensor)
    return tensor.type, tensor.shape

"""Read and write a safetensors header. The `safetensors` package judges one, but gives no offsets."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from contract_fixtures.arrays import round_up
from contract_fixtures.gguf_writing import Header
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.schema import parse_json

from .record import RECORD_KEY, byte_shape, make_record
from .tensors import MAX_DIMENSIONS, MAX_JSON_BYTES, PLAIN_TYPES, Checkpoint, CheckpointError, FileEntry

_METADATA = "__metadata__"


def read_safetensors(path: Path, contract: Contract) -> Checkpoint:
    """The format's own library judges the file first, so what is parsed here is known to be sound."""
    from safetensors import SafetensorError, safe_open  # which most runs never need

    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        why = f"the safetensors library refuses it ({str(error)[:500]}); the file is cut short or damaged"
        raise CheckpointError(path, why) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = parse_json(file.read(length), f"{path}: safetensors header")
    metadata = header.pop(_METADATA, None) or {}
    record = metadata.pop(RECORD_KEY, "").encode() or None
    tensors = tuple(_tensor(path, name, entry, 8 + length, contract) for name, entry in header.items())
    return Checkpoint("safetensors", (path,), tensors, record, strings=metadata)


def _tensor(path: Path, name: str, entry: Any, start: int, contract: Contract) -> FileEntry:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [first, stop]} if len(shape) <= MAX_DIMENSIONS:
            type_id, format = None, None
            if dtype in PLAIN_TYPES:
                type_id, format = PLAIN_TYPES[dtype][0], contract.formats.get(dtype)
            return FileEntry(name, dtype, tuple(shape), path, start + first, stop - first, type_id, format)
    raise CheckpointError(path, f"tensor {name!r} has no dtype, or no shape of at most {MAX_DIMENSIONS} dimensions")


def read_index(index: Path) -> tuple[dict[str, str], list[str]]:
    """The file that a `model.safetensors.index.json` gives for each tensor, and the keys of its own metadata."""
    if index.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(index, f"an index may be at most {MAX_JSON_BYTES:,} bytes")
    document = parse_json(index.read_bytes(), str(index))
    match document:
        case {"weight_map": dict(files)} if files and all(isinstance(name, str) for name in files.values()):
            if strays := [name for name in set(files.values()) if not name.isprintable() or set(name) & set("/\\:")]:
                raise CheckpointError(index, f"{min(strays)!r} is not the name of a file beside the index")
            keys = document["metadata"] if isinstance(document.get("metadata"), dict) else ()
            return files, [key for key in keys if not key.startswith("total_")]  # totals follow from the tensors
    raise CheckpointError(index, "it is no safetensors index: there is no `weight_map` from tensors to files")


def safetensors_header(source: Checkpoint, tensors: Sequence[FileEntry], contract: Contract) -> Header:
    """The header for `tensors`. Blocks are stored as U8."""
    stored = {tensor.name: _stored_as(tensor) for tensor in tensors}
    record = make_record((tensor for tensor in tensors if tensor.format and stored[tensor.name][0] == "U8"), contract)
    entries: dict[str, Any] = {_METADATA: {**source.strings, RECORD_KEY: record}}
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


def _stored_as(tensor: FileEntry) -> tuple[str, tuple[int, ...]]:
    if tensor.unreadable or tensor.name == _METADATA:
        why = tensor.unreadable or "that name is reserved"
        raise CheckpointError(tensor.path, f"{tensor.name!r} cannot go into safetensors: {why}. Write a .gguf file")
    if tensor.format and (tensor.recorded_layout or tensor.type not in PLAIN_TYPES):
        return "U8", byte_shape(tensor)
    return tensor.type, tensor.shape

"""Read the JSON and text files of a model's folder, and the values of a GGUF's keys."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from contract_fixtures.gguf_writing import SCALARS, STRING

from ..checkpoints.tensors import MAX_JSON_BYTES, Checkpoint, CheckpointError

CONFIG = "config.json"
Table = Mapping[str, Any]

_LENGTH = struct.Struct("<Q")


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(path, f"such a file may be at most {MAX_JSON_BYTES:,} bytes")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(path, "it is a Git LFS pointer; run `git lfs pull`")
    return data


def read_config(path: Path) -> dict[str, Any]:
    """Returns a JSON object, which is empty if there is no such file.

    It is as lenient as transformers: real configs hold `Infinity`, and a repeated key's last value counts.
    """
    if not path.is_file():
        return {}
    try:
        config = json.loads(_read(path))
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise CheckpointError(path, "it is not a JSON object")
    return config


def read_text(path: Path) -> str:
    """Returns a file's text with plain line ends, or nothing if there is no such file."""
    try:
        return _read(path).decode("utf-8-sig").replace("\r\n", "\n") if path.is_file() else ""
    except UnicodeDecodeError as error:
        raise CheckpointError(path, f"it is not UTF-8: {error}") from None


def section(config: Table, key: str) -> dict[str, Any]:
    """Returns a table of a config, or an empty one."""
    table = config.get(key)
    return table if isinstance(table, dict) else {}


def as_list(value: Any) -> list[Any]:
    """Returns the entries of a key that may hold none, one, a list or a list of lists."""
    if isinstance(value, list):
        return [entry for each in value for entry in as_list(each)]
    return [] if value is None else [value]


def gguf_values(checkpoint: Checkpoint, prefix: str) -> dict[str, Any]:
    """Returns the keys that begin with a prefix, without it. Opening the file has shown that their values are sound."""
    values = {}
    with checkpoint.paths[0].open("rb") as file:
        for key, span in checkpoint.keys.items():
            if key.startswith(prefix):
                file.seek(span.start)
                data = file.read(len(span))
                at = _LENGTH.size + len(key.encode())
                (value_type,) = struct.unpack_from("<I", data, at)
                values[key.removeprefix(prefix)] = _values(data, at + 4, value_type, 1)[0][0]
    return values


def _values(data: bytes, at: int, value_type: int, count: int) -> tuple[list[Any], int]:
    """Returns some values of one type, and where they end."""
    if value_type in SCALARS:
        numbers = struct.Struct(f"<{count}{SCALARS[value_type]}")
        return list(numbers.unpack_from(data, at)), at + numbers.size
    values: list[Any] = []
    for _ in range(count):
        if value_type == STRING:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            values.append(data[start:at].decode(errors="replace"))
        else:
            entries, at = _values(data, at + 12, *struct.unpack_from("<IQ", data, at))
            values.append(entries)
    return values, at

"""Read the JSON and text files of a model's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoints.tensors import LFS_POINTER, MAX_JSON_BYTES, CheckpointError

CONFIG = "config.json"
Table = Mapping[str, Any]


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(path, f"such a file may be at most {MAX_JSON_BYTES:,} bytes")
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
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

"""The record with which relayout's output says what its bytes are. Every later release must read it."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from contract_fixtures import ContractError
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.schema import check_schema, parse_json

from .tensors import CheckpointError, FileEntry

RECORD_KEY = "contract_fixtures.layouts"
RECORD_VERSION = 1


def make_record(tensors: Iterable[FileEntry], contract: Contract) -> str:
    """For tensors that are about to be stored as plain bytes."""
    entries = {each.name: {"format": each.type, "layout": each.layout, "shape": each.shape} for each in tensors}
    base = contract.base or contract
    needs_engine = any(_engines_names(entry, contract) for entry in entries.values())
    contracts = {each.name: each.version for each in (base, contract if needs_engine else base)}
    return json.dumps(
        {"record_version": RECORD_VERSION, "contracts": contracts, "tensors": entries}, separators=(",", ":")
    )


def _engines_names(entry: dict[str, Any], contract: Contract) -> list[str]:
    """Of an entry's format and layout, those that an engine defines itself."""
    if contract.base is None:
        return []
    return [entry[key] for key in ("format", "layout") if entry[key].upper() in contract.own_names(f"{key}s")]


def apply_record(data: bytes, path: Path, stored: Mapping[str, FileEntry], contract: Contract) -> dict[str, FileEntry]:
    """Give the tensors that are stored as plain bytes their real format, shape and layout."""
    record = parse_json(data, f"{path}: {RECORD_KEY}")
    stated = record.get("record_version") if isinstance(record, dict) else None
    if isinstance(stated, int) and stated > RECORD_VERSION:
        raise CheckpointError(path, f"record_version {stated} is newer than this release reads; upgrade the package")
    check_schema(_without_repeats(record), "relayout", f"{path}: {RECORD_KEY}")
    _check_contracts(path, record["contracts"], contract)
    tensors = dict(stored)
    for name, entry in record["tensors"].items():
        try:
            if contract.name not in record["contracts"] and (taken := _engines_names(entry, contract)):
                raise ContractError(
                    f"it is in the built-in {taken[0]}, and {contract.name} has another of that name; open the file "
                    "with --contract contract-fixtures"
                )
            if name in tensors:
                tensors[name] = _described(tensors[name], entry, contract)
        except ContractError as error:
            raise CheckpointError(path, f"{RECORD_KEY}: tensor {name!r}: {error}") from None
    return tensors


def _without_repeats(record: Any) -> Any:
    """A model's layers repeat a few entries, and checking them all would take a good part of an audit."""
    match record:
        case {"tensors": dict(entries)}:
            return {**record, "tensors": dict({repr(item[1]): item for item in entries.items()}.values())}
    return record


def _check_contracts(path: Path, versions: dict[str, str], contract: Contract) -> None:
    at_hand = {each.name: each.version for each in (contract, contract.base or contract)}
    for name, version in versions.items():
        if name not in at_hand:
            raise CheckpointError(
                path, f"it was written under the contract {name!r} {version}; name it with --contract"
            )
        if at_hand[name].split(".")[0] != version.split(".")[0]:
            raise CheckpointError(
                path,
                f"it was written under {name} {version}, and its bytes may mean something else in {at_hand[name]}. "
                "Convert the original model again",
            )


def _described(stored: FileEntry, entry: dict[str, Any], contract: Contract) -> FileEntry:
    format, layout, shape = (
        contract.block_format(entry["format"]),
        contract.layout(entry["layout"]),
        tuple(entry["shape"]),
    )
    tensor = replace(
        stored, type=format.name, shape=shape, ggml_type=format.ggml_type, format=format, recorded_layout=layout.name
    )
    if stored.recorded_layout and stored == tensor:  # another file's record said the same
        return stored
    whole = shape[-1] % format.elements == 0 and format.size((math.prod(shape[:-1]), shape[-1])) == stored.size
    if stored.type not in ("I8", "U8") or not whole:
        raise ContractError(f"the record says {tensor.label}, which is not what the stored {stored.label} holds")
    layout.check(format, tensor.matrix_shape[0])
    if not (layout.is_canonical or tensor.has_grid):
        raise ContractError(f"{tensor.label} is no matrix, so it cannot be in {layout.name}")
    return tensor


def byte_shape(tensor: FileEntry) -> tuple[int, ...]:
    """The shape under which a tensor is stored as plain bytes."""
    assert tensor.format is not None
    return (*tensor.shape[:-1], tensor.format.size((1, tensor.shape[-1])))

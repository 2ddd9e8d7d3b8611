"""Open a bundle and read its files, trusting nothing in it; or put one where a bundle may go."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..atomic import check_replaceable
from ..errors import ContractError
from ..formats.layout import CHECKPOINT, ROW_MAJOR
from ..spec.contract import Contract, builtin_contract, parse_contract
from ..spec.parsing import Json
from ..spec.schema import parse_json
from ..suite.calls import Call, matrix_call
from ..weight import PackedWeight
from .documents import MAX_DOCUMENT_BYTES, inputs_digest, parse_document, render, revision_of, sha256
from .operations import operation_paths
from .storage import Store, check_path, is_archive, open_store, write_store

MANIFEST = "manifest.json"
ATTRIBUTES = ".gitattributes"
_LITTER = (".ds_store", "thumbs.db", "desktop.ini")  # what file managers leave behind
MAX_FILE_BYTES, MAX_BUNDLE_BYTES = 1 << 28, 1 << 30


@dataclass(frozen=True, eq=False)
class Bundle:
    store: Store
    manifest: Json
    contract: Contract

    @property
    def revision(self) -> int:
        return revision_of(self.manifest)

    @cached_property
    def files(self) -> Mapping[str, Json]:
        return {file["path"]: file for file in self.manifest["files"]}

    @cached_property
    def cases(self) -> Mapping[str, Json]:
        return {case["id"]: case for case in self.manifest["cases"]}

    def read(self, path: str) -> bytes:
        """A listed file, if it is what the manifest says."""
        size = self.files[path]["bytes"]
        data = self.store.read(path, size)
        if data is None:
            raise Damaged(f"{path} is missing")
        if len(data) < size:
            raise Damaged(f"{path} is cut short: it has {len(data):,} of its {size:,} bytes")
        if len(data) > size:
            raise Damaged(f"{path} is longer than the {size:,} bytes that the manifest gives")
        if sha256(data) != self.files[path]["sha256"]:
            raise Damaged(f"{path} has changed: its SHA-256 is not the manifest's")
        return data

    def check_size(self, path: str, dtype: str, shape: tuple[int, ...]) -> None:
        size, needed = self.files[path]["bytes"], math.prod(shape) * np.dtype(dtype).itemsize
        if size != needed:
            raise ContractError(f"{path} has {size:,} bytes, but {np.dtype(dtype).name} {list(shape)} takes {needed:,}")

    def array(self, path: str, dtype: str, shape: tuple[int, ...]) -> Array:
        self.check_size(path, dtype, shape)
        return np.frombuffer(self.read(path), dtype).reshape(shape)

    def inputs(self, case: Json, grade: str = "wide") -> Call:
        """A case's inputs, under the bundle's own contract."""
        layout = canonical_layout(case)
        data = self.read(case["layouts"][layout])
        weight = PackedWeight(case["format"], layout, case["shape"], data, contract=self.contract)
        if "activations" not in case:
            return matrix_call(weight, grade)
        x = self.array(case["activations"], "<f4", (sum(case["calls"]), weight.shape[1]))
        return matrix_call(weight, grade, x, tuple(case["calls"]))

    def damage(self) -> list[str]:
        """What is wrong with the files that the manifest lists."""
        problems = []
        for path in self.files:
            try:
                self.read(path)
            except Damaged as error:
                problems.append(str(error))
        return problems

    def strays(self) -> list[str]:
        own = {*self.files, MANIFEST, ATTRIBUTES}
        parts = {part for name in own for part in name.split("/")}
        litter = {*_LITTER, *(f"._{part.lower()}" for part in (*parts, *_LITTER))}  # macOS keeps attributes in these
        return sorted(name for name in self.store.names() - own if name.rpartition("/")[2].lower() not in litter)

    def mislabelling(self) -> list[str]:
        stated, inside = self.manifest["contract_version"], self.contract.version
        return [] if stated == inside else [f"contract_version is {stated}, but the contract inside is at {inside}"]


class Damaged(ContractError):
    """A file is not what the manifest says."""


def canonical_layout(case: Json) -> str:
    return CHECKPOINT if "tensors" in case else ROW_MAJOR


def case_inputs(case: Json, files: Mapping[str, Json]) -> str:
    """The digest that a stored case would be listed by if it were large."""
    activations = files[case["activations"]]["sha256"] if "activations" in case else None
    return inputs_digest(files[case["layouts"][canonical_layout(case)]]["sha256"], activations)


def open_bundle(path: Path) -> Bundle:
    store, where = open_store(path, MAX_BUNDLE_BYTES), str(path / MANIFEST)
    data = store.read(MANIFEST, MAX_DOCUMENT_BYTES)
    if data is None:
        raise ContractError(f"{path}: not a bundle: there is no {MANIFEST} at its top")
    bundle = Bundle(store, *parse_document("manifest", data, where))
    _check_manifest(bundle.manifest, where)
    return bundle


def bundled_contract(path: Path) -> Contract:
    """An engine's, laid over the installed built-in contract; or else that one. Nothing else is checked."""
    data = open_store(path, MAX_BUNDLE_BYTES).read(MANIFEST, MAX_DOCUMENT_BYTES)
    manifest = parse_json(data, str(path / MANIFEST)) if data and len(data) <= MAX_DOCUMENT_BYTES else None
    match manifest:
        case {"manifest_version": 1, "contract": document, "base_contract": _}:
            return parse_contract(document, builtin_contract(), str(path))
        case {"manifest_version": 1, "contract": _}:
            return builtin_contract()
    return open_bundle(path).contract  # which says what is wrong with it


def open_goldens(path: Path) -> Bundle:
    bundle = open_bundle(path)
    if "failure" in bundle.manifest:
        raise ContractError(f"{path}: this is the reproduction of one failure, not a bundle of a contract's fixtures")
    return bundle


def _check_manifest(manifest: Json, where: str) -> None:
    """What the schema cannot say."""
    paths = [file["path"] for file in manifest["files"]]
    for file in manifest["files"]:
        check_path(file["path"], where)
        if file["bytes"] > MAX_FILE_BYTES:
            raise ContractError(f"{where}: {file['path']} is past the limit of {MAX_FILE_BYTES:,} bytes for a file")
    if sum(file["bytes"] for file in manifest["files"]) > MAX_BUNDLE_BYTES:
        raise ContractError(f"{where}: the files are past the limit of {MAX_BUNDLE_BYTES:,} bytes for a bundle")
    ids = [*(case["id"] for case in manifest["cases"]), *manifest.get("large_cases", ())]
    for kind, names in (("file", paths), ("case", ids)):
        seen = set()
        for name in names:
            if name in seen:
                raise ContractError(f"{where}: the {kind} {name} is listed twice")
            seen.add(name)
    used = set(_used_paths(manifest))
    for path in sorted(used.difference(paths)):
        check_path(path, where)
        raise ContractError(f"{where}: {path} is used, but is not listed under `files`")
    if unused := sorted(set(paths) - used):
        raise ContractError(f"{where}: {unused[0]} is listed under `files`, but nothing uses it")


def _used_paths(manifest: Json) -> Iterator[str]:
    for case in manifest["cases"]:
        yield from (*case["layouts"].values(), *case.get("bounds", {}).values())
        yield from (case[key] for key in ("decoded", "activations", "expected") if key in case)
    yield from (array["path"] for array in manifest.get("failure", {}).get("arrays", {}).values())
    for entry in manifest.get("operation_cases", ()):
        yield from (path for path, _ in operation_paths(entry))
    for file in manifest.get("loader_files", ()):
        yield from (file["path"], *(tensor["decoded"] for tensor in file["tensors"]))


def check_target(target: Path) -> None:
    """Refuse a place where writing a bundle would destroy anything but an older bundle."""
    check_replaceable(target)
    if Path.cwd().resolve().is_relative_to(target.resolve()):
        raise ContractError(f"{target}: a bundle replaces its whole folder, so it cannot go where you are working")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not target.is_dir() and not is_archive(target):
        raise ContractError(f"{target}: this is a file; name a folder, or a file that ends in .zip")
    try:
        strays = open_bundle(target).strays()
    except ContractError as error:
        raise ContractError(f"{error}. Nothing was overwritten: name a new or empty folder") from None
    if strays:
        raise ContractError(
            f"{target}: holds {strays[0]!r}, which is not part of the bundle and would be lost. Nothing was "
            "overwritten: move it away first"
        )


def write_bundle(target: Path, manifest: Json, files: Mapping[str, bytes]) -> None:
    _check_manifest(manifest, str(target))
    check_target(target)
    write_store(target, {**files, ATTRIBUTES: b"*.bin binary\n*.gguf binary\n", MANIFEST: render(manifest)})

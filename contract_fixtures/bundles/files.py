"""The files of a bundle that is being built."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Array
from ..spec.parsing import Json
from ..weight import PackedWeight
from .documents import sha256


def raw(array: Array) -> Array:
    """The array as a file holds it: little-endian, last axis fastest."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))


@dataclass(frozen=True)
class Files:
    """The files of a bundle. Equal ones in a folder are stored once, under the first name offered."""

    data: dict[str, bytes] = field(default_factory=dict)
    _paths: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, path: str, array: Array) -> str:
        key = (path.rpartition("/")[0], sha256(raw(array)))
        if key not in self._paths:
            while path in self.data:  # the name is taken by other bytes
                path = path.replace(".", "_.", 1)
            self._paths[key], self.data[path] = path, raw(array).tobytes()
        return self._paths[key]

    def described(self, path: str, array: Array) -> Json:
        return {"path": self.add(path, array), "dtype": array.dtype.name, "shape": list(array.shape)}

    def listing(self) -> list[Json]:
        digests = {path: digest for (_, digest), path in self._paths.items()}
        return [{"path": path, "bytes": len(self.data[path]), "sha256": digests[path]} for path in sorted(self.data)]


def packed_entry(weight: PackedWeight, stem: str, files: Files, layouts: Iterable[str]) -> dict[str, Any]:
    """A weight's shape, and its bytes in each layout."""
    moved = {name: weight.to_layout(name) for name in layouts}
    entry = {
        "shape": list(weight.shape),
        "layouts": {name: files.add(f"{stem}.{name}.bin", each.data) for name, each in moved.items()},
    }
    return entry | ({"tensors": {name: tensor_listing(each) for name, each in moved.items()}} if weight.tensors else {})


def tensor_listing(weight: PackedWeight) -> list[Json]:
    """Where each tensor is in the weight's file."""
    listing: list[Json] = []
    offset = 0
    for name, array in weight.tensors.items():
        listing.append({"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "offset": offset})
        offset += array.nbytes
    return listing

"""The safetensors folders that a loader is tried on, for formats of several tensors."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...arrays import Shape
from ...fixtures import fixture
from ...formats.tensors.format import TensorFormat
from ...spec.checkpoints import config_of, stored_tensors
from ...spec.contract import Contract
from ...weight import PackedWeight
from ..calls import grade_for
from ..plan import loader_probes
from ..probes import KINDS
from ..scope import Scope, case_name

MODULE = "model.layers.1.mlp.up_proj"
WEIGHT_NAME = f"{MODULE}.weight"  # what the weight was called before it was quantized

# Their names begin or end as the wanted one's does.
_NEIGHBOURS = (f"{MODULE}_a", "model.layers.11.mlp.up_proj", f"draft.{MODULE}")


@dataclass(frozen=True)
class LoaderFolder:
    kind: str
    shape: Shape
    purpose: str
    content: str = "wide"
    grade: str = "wide"
    has_neighbours: bool = False
    shards: int = 1
    since: int = 2

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape)

    def weights(self, format: str, contract: Contract) -> dict[str, PackedWeight]:
        """By module."""
        modules = (MODULE, *_NEIGHBOURS) if self.has_neighbours else (MODULE,)
        return {
            module: fixture(format, self.shape, content=self.content, seed=seed, contract=contract).canonical
            for seed, module in enumerate(modules)
        }


def loader_folders(format: TensorFormat, scope: Scope) -> list[LoaderFolder]:
    usual = scope.limits.telling_shape(format)
    side = math.lcm(2 * format.unit, *scope.limits.multiples(format))
    among = LoaderFolder("neighbours", usual, "a weight is found among others of like names", has_neighbours=True)
    folders = [
        among,
        replace(among, kind="sharded", purpose="a weight's tensors are found in the shards of the index", shards=2),
        LoaderFolder("square", (side, side), "a square matrix is not transposed"),
    ]
    for probe in loader_probes(format, scope):
        kind = KINDS[probe.kind]
        grade = "narrow" if grade_for(format, kind.grade) == "narrow" else "wide"
        folders.append(LoaderFolder(probe.kind, probe.shape, kind.purpose, kind.content, grade, since=probe.since))
    return scope.select(folders)


def folder_contents(format: TensorFormat, weights: Mapping[str, PackedWeight], shards: int = 1) -> dict[str, bytes]:
    """The files, by name."""
    from safetensors.numpy import save

    tensors = {
        key: array
        for module, weight in weights.items()
        for key, array in stored_tensors(format, module, weight.arrays, weight.shape).items()
    }
    tensors["model.norm.weight"] = np.ones(weights[MODULE].shape[1], np.float16)
    files = {"config.json": json.dumps(config_of(format), indent=2).encode()}
    if shards == 1:
        return files | {"model.safetensors": save(tensors, {"format": "pt"})}
    homes = {key: f"model-{at % shards + 1:05}-of-{shards:05}.safetensors" for at, key in enumerate(tensors)}
    for name in dict.fromkeys(homes.values()):
        files[name] = save({key: array for key, array in tensors.items() if homes[key] == name}, {"format": "pt"})
    index = {"metadata": {"total_size": sum(array.nbytes for array in tensors.values())}, "weight_map": homes}
    return files | {"model.safetensors.index.json": json.dumps(index, indent=2).encode()}

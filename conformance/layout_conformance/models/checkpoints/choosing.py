"""Which model a user means by a file or a folder. Where that could be two, they are asked to choose."""

import re
from collections.abc import Collection
from pathlib import Path

from contract_fixtures.errors import listed
from contract_fixtures.gguf_writing import MAGIC
from contract_fixtures.spec.contract import Contract

from .opening import open_checkpoint, open_shards
from .safetensors_header import read_index
from .tensors import Checkpoint, CheckpointError

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)", re.DOTALL)
_INDEX = ".safetensors.index.json"
_LOADED = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")  # what transformers reads by default
_SAVE_AGAIN = "load it in transformers, and give the folder that `save_pretrained` writes in safetensors"
_NOT_READ = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), f"pickled weights are not read; {_SAVE_AGAIN}"),
    **dict.fromkeys((".h5", ".msgpack", ".npz"), f"only GGUF and safetensors are read; {_SAVE_AGAIN}"),
    ".onnx": "ONNX graphs are not read; give the GGUF or safetensors model that it was exported from",
}
_MOST_CHOICES = 8


def open_named(path: Path, contract: Contract, is_source: bool = False) -> Checkpoint:
    """Returns the model of a folder, of its config, or of one of its files.

    Converters write their GGUF files into the source's folder, so there those are no second model.
    """
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir():
        path = _only_model(path, is_source)
    if path.suffix.lower() in _NOT_READ and path.is_file() and not _is_gguf(path):
        raise CheckpointError(path, _NOT_READ[path.suffix.lower()])
    shard = _SHARD.fullmatch(path.name)
    if not (shard and shard["suffix"] == ".safetensors" and path.is_file()):
        return open_checkpoint(path, contract)
    names = _names_in(path.parent)
    for index in (name for name in names if name.endswith(_INDEX)):
        if path.name in read_index(path.with_name(index))[0].values():
            return open_checkpoint(path.with_name(index), contract)
    shards = [name for name in names if _model_name(name) == _model_name(path.name)]
    if len(shards) != int(shard["count"]):
        raise CheckpointError(path.parent, f"it has {len(shards)} of the {int(shard['count'])} shards of {path.name}")
    return open_shards(map(path.with_name, shards), contract)


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _model_name(name: str) -> str:
    """Returns one name for all the shards of a model."""
    return _SHARD.sub(r"\g<stem>-of-\g<count>\g<suffix>", name)


def _only_model(folder: Path, is_source: bool) -> Path:
    names = _names_in(folder)
    indexes = [name for name in names if name.endswith(_INDEX)]
    indexed = {name for index in indexes for name in read_index(folder / index)[0].values()}
    weights = _one_each(indexes + [name for name in names if name.endswith(".safetensors") and name not in indexed])
    weights = [name for name in weights if _LOADED.fullmatch(name)] or weights
    ggufs = _one_each([name for name in names if name.lower().endswith(".gguf")])
    choices = weights if is_source and weights else weights + ggufs
    if "model_index.json" in names:
        parts = [name for name in names if (folder / name).is_dir() and any((folder / name).glob("*.safetensors"))]
        advice = f"give the folder of one of its models: {listed(parts, _MOST_CHOICES)}" if parts else "give one model"
        raise CheckpointError(folder, f"it is a diffusers pipeline; {advice}")
    if len(choices) > 1:
        raise CheckpointError(folder, f"it holds several models; name one of {listed(choices, _MOST_CHOICES)}")
    if choices:
        return folder / choices[0]
    for name in names:
        if advice := _NOT_READ.get(Path(name).suffix.lower(), ""):
            raise CheckpointError(folder, f"it holds no safetensors or GGUF file, and {name} is not read: {advice}")
    raise CheckpointError(folder, "it holds no safetensors or GGUF file")


def _one_each(names: Collection[str]) -> list[str]:
    """Returns the first file of each model."""
    return sorted({_model_name(name): name for name in sorted(names, reverse=True)}.values())

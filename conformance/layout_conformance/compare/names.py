"""One name for a tensor, whatever a checkpoint calls it: GGUF's, by the map of the package `gguf`."""

import re
from collections.abc import Iterable
from functools import cache

from ..checkpoints.placement import match
from .parts import Part

Key = tuple[str, int | None]  # a name, and an expert's number

_EXPERT = re.compile(r"(?<=experts)\.([0-9]{1,9})(?=\.)")
_LAYER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
# Spellings that the map lacks: MLX's stacks, and gpt-oss's biases.
_RESPELT = {
    "block_sparse_moe.switch_mlp": "mlp.experts",
    "switch_mlp": "experts",
    "_proj_bias": "_proj.bias",
}


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(match(pattern, name) is not None for pattern in patterns)


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[0]) if found else None


def without_layer(name: str) -> str:
    return _LAYER.sub("*", name, count=1)


def own_key(part: Part) -> Key:
    """Its name without the wrappers that libraries add and drop, and with an expert's number taken out."""
    name, expert = _WRAPPERS.sub("", part.name), part.expert
    if expert is None and (found := _EXPERT.search(name)):
        name, expert = _EXPERT.sub("", name, count=1), int(found[1])
    return name, expert


def gguf_key(part: Part, architecture: str | None) -> Key:
    """Its own key, if the map does not know it."""
    name, expert = own_key(part)
    layer = layer_of(name)
    mapped = _mapped(_LAYER.sub("0", name, count=1), architecture)
    return (_LAYER.sub(str(layer), mapped, count=1) if mapped else name), expert


def is_mapped(part: Part, architecture: str | None) -> bool:
    return _mapped(_LAYER.sub("0", own_key(part)[0], count=1), architecture) is not None


@cache
def _mapped(name: str, architecture: str | None) -> str | None:
    for theirs, usual in _RESPELT.items():
        name = name.replace(theirs, usual)
    stem, _, suffix = name.rpartition(".")
    if suffix not in ("weight", "bias"):
        stem, suffix = name, "weight"
    found = _first_layers_names(architecture).get(stem)
    return f"{found}.{suffix}" if found else None


@cache
def _first_layers_names(architecture: str | None) -> dict[str, str]:
    """An architecture's own meanings win over those that any other gives a name."""
    import gguf  # slow to import, and checkpoints with the same names do without it

    names: dict[str, str] = {}
    for kind, spellings in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
        for spelling in spellings:
            names.setdefault(_WRAPPERS.sub("", spelling.format(bid=0)), gguf.TENSOR_NAMES[kind].format(bid=0))
    names |= {name.format(bid=0): name.format(bid=0) for name in gguf.TENSOR_NAMES.values() if "{xid}" not in name}
    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    own = gguf.TensorNameMap(by_name.get(architecture or "", gguf.MODEL_ARCH.LLAMA), 1).mapping
    return names | {_WRAPPERS.sub("", spelling): name for spelling, (_, name) in own.items()}

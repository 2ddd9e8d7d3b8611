"""What a tensor's name says: its layer, its expert, and what GGUF calls it by the map of the package `gguf`."""

import re
from collections.abc import Mapping
from functools import cache

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
NOT_LOADED = "mtp*"  # layers that predict further tokens, unless they are asked for

# The numbered modules that converters stack into one tensor.
_EXPERT = re.compile(r"(?:(?<=experts)|(?<=_projections)|(?<=layernorm\.norms))\.([0-9]{1,9})(?=\.)")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_BLOCK = re.compile(r"(?:^|\.)(?:blk|h|layers?|blocks?)\.([0-9]{1,9})\.")
# Libraries add and drop these, and their loaders allow for it.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|text_model|backbone|gpt_neox|bert|roberta|distilbert)\.)*")


def layer_of(name: str) -> int | None:
    """Returns the first number in a name."""
    found = _NUMBER.search(name)
    return int(found[0]) if found else None


def block_of(name: str) -> int | None:
    """Returns the number of its layer, only if the name says that it is a layer's."""
    found = _BLOCK.search(name)
    return int(found[1]) if found else None


def without_layer(name: str) -> str:
    return _NUMBER.sub("*", name, count=1)


def use_of(name: str) -> str:
    """Returns `attn_k` for `blk.3.attn_k.bias`."""
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def own_key(name: str) -> tuple[str, int | None]:
    """Returns a name without its wrappers and its expert's number, and that number."""
    name = unwrapped(name)
    found = _EXPERT.search(name)
    return (_EXPERT.sub("", name, count=1), int(found[1])) if found else (name, None)


def key_name(name: str, respelt: Mapping[str, str]) -> str:
    """Returns the name by which a recipe knows a tensor."""
    name = own_key(name)[0]
    for theirs, ours in respelt.items():
        name = name.replace(theirs, ours)
    return name


@cache
def gguf_name(name: str, architecture: str | None) -> str | None:
    """Returns what llama.cpp's converter calls a tensor by default. The name is as `own_key` gives it."""
    known = _first_layers_names(architecture)
    stem, dot, suffix = name.rpartition(".")
    for key, ending in [(name, ""), (stem, dot + suffix)] if suffix in ("weight", "bias") else [(name, "")]:
        if key in known:
            return known[key] + ending
        for number in re.finditer(r"(?<=[._])[0-9]{1,9}\b", key):
            if first := known.get(f"{key[: number.start()]}0{key[number.end() :]}"):
                return first.replace(".0", f".{number[0]}", 1) + ending
    return None


@cache
def _first_layers_names(architecture: str | None) -> dict[str, str]:
    """For an architecture that the package does not know, a spelling has the first meaning that any gives it."""
    import gguf  # slow to import

    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    own = gguf.TensorNameMap(by_name.get(architecture or "", gguf.MODEL_ARCH.LLAMA), 1).mapping
    names = {unwrapped(spelling): name for spelling, (_, name) in own.items()}
    if architecture not in by_name:
        for kind, spellings in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
            for spelling in spellings:
                names.setdefault(unwrapped(spelling.format(bid=0)), gguf.TENSOR_NAMES[kind].format(bid=0))
    return names

"""Whole engines: an honest one, and ones that get a tensor or a setting wrong on the way from the file."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from .model_engine import Loaded, load, logits, run, unpermuted
from .specimen import HONEST, Specimen, calling

_IN_GGUF = ("Q8_0",)
_IN_FOLDERS = ("FP8_TENSOR",)
_LLAMA = {"architectures": ("llama",)}
_MLP = "model.layers.1.mlp"
_GATE, _UP = f"{_MLP}.gate_proj", f"{_MLP}.up_proj"


def _changing(key: str, change: Callable[[Array], Array], model: Loaded) -> None:
    model.tensors[key] = change(model.tensors[key])


def _copying(sources: dict[str, str], model: Loaded) -> None:
    model.tensors |= {key: model.tensors[source] for key, source in sources.items()}


def _with_changed_load(change: Callable[[Loaded], object], path: str, tokens: Array) -> Array:
    model = load(path)
    change(model)
    return run(model, tokens)


def _with_moved_blocks(move: Callable[[Array], Array], path: str, tokens: Array) -> Array:
    return run(load(path, lambda name, blocks: move(blocks) if name == "blk.0.ffn_down.weight" else blocks), tokens)


def _in_f16(path: str, tokens: Array) -> Array:
    return logits(path, tokens).astype(np.float16)


# By fault: the variant, its formats, the case that shows it, and what it does to a loaded model.
_CHANGES: dict[str, tuple[str, tuple[str, ...], str, Callable[[Loaded], object]]] = {
    "missing-tensor": ("a slot left empty", _IN_GGUF, "prompt/", partial(_changing, f"{_UP}.weight", np.zeros_like)),
    "norm-offset": ("adds 1", _IN_GGUF, "prompt/", partial(_changing, "model.norm.weight", lambda norm: norm + 1)),
    "ignored-setting": ("a fixed epsilon", _IN_GGUF, "prompt/", lambda model: model.config.update(rms_norm_eps=1e-5)),
    "rope-order": (
        "permutes k twice",
        _IN_GGUF,
        "prompt/",
        partial(_changing, "model.layers.0.self_attn.k_proj.weight", partial(unpermuted, head_size=128)),
    ),
    "part-order": (
        "up before gate",
        _IN_GGUF,
        "prompt/",
        partial(_copying, {f"{_GATE}.weight": f"{_UP}.weight", f"{_UP}.weight": f"{_GATE}.weight"}),
    ),
    "wrong-tensor": (
        "another layer's",
        _IN_GGUF,
        "prompt/",
        partial(_copying, {f"{_MLP}.down_proj.weight": "model.layers.0.mlp.down_proj.weight"}),
    ),
    "constant-factor": ("a fifth more", _IN_GGUF, "prompt/", partial(_changing, f"{_GATE}.weight", lambda w: w * 1.2)),
    "missing-scale": ("drops one", _IN_FOLDERS, "prompt/", lambda model: model.tensors.pop(f"{_GATE}.weight_scale")),
    "shared-scale": (
        "that of gate for up",
        _IN_FOLDERS,
        "own-scales/",
        partial(_copying, {f"{_UP}.weight_scale": f"{_GATE}.weight_scale"}),
    ),
}


def _faulty(fault: str, variant: str, engine: Callable[..., Array], formats: tuple[str, ...], case: str) -> Specimen:
    level = "quick" if case == "prompt/" else "standard"
    return Specimen(fault, variant, "model", calling(engine), formats, _LLAMA, shown_by=case, level=level)


def specimens() -> Iterator[Specimen]:
    yield Specimen(HONEST, "a whole engine", "model", calling(logits), (*_IN_GGUF, *_IN_FOLDERS), level="quick")
    for fault, (variant, formats, case, change) in _CHANGES.items():
        yield _faulty(fault, variant, partial(_with_changed_load, change), formats, case)
    moved = partial(_with_moved_blocks, lambda blocks: blocks.swapaxes(0, 1))
    yield _faulty("permuted-twice", "in one tensor of a model", moved, _IN_GGUF, "prompt/")
    yield _faulty("undeclared-rounding", "logits in fp16", _in_f16, _IN_GGUF, "prompt/")

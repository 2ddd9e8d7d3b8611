"""The cases of the role `model`: what real checkpoints do, one thing at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..errors import ContractError
from ..formats.tensors.format import TensorFormat
from ..spec.contract import AnyFormat
from ..suite.scope import Scope
from ..weight import PackedWeight
from .architectures import CONTEXT, Slot
from .bounds import PROMPT, Declared, Golden
from .folders import config, folder_files
from .gguf_files import gguf_files
from .methods import method_of, takes_activations, whole_tensor_scales
from .model import TinyModel

FIRST_REVISION = 3
_PREFILL = 136  # tokens: more than a tile of 128, and no multiple of 16
_LONG_PREFILL = 600  # more than the 512 that llama.cpp takes at once
_SHARDS = 3
_FINGERPRINT_ITEMS = 1024  # of each tensor, whose numbers all come from one stream
_CALIBRATED_CACHE = "FP8_TENSOR"

_PURPOSES = {
    "prompt": "every tensor and every setting reaches the logits",
    "token": "one token alone gets its logits",
    "prefill": "a long prompt gets the logits of each of its tokens",
    "tied": "the embedding serves as the head",
    "shards": "tensors are found in all the files of a model",
    "mixed": "each tensor is read in its own format",
    "excluded": "modules that were not quantized are read as floats",
    "own-scales": "q, k and v, and gate and up, each keep their own scale",
    "input-scales": "each matrix's inputs are rounded under its calibrated scale",
    "kv-scales": "keys and values are cached under their calibrated scales",
}
# At the level `standard`, the first architecture gets every kind, and the others only these. Engines rename scales
# anew for each architecture, and have other kernels and other fusions for experts.
_OF_EACH_LOADER = ("input-scales", "kv-scales")
_WITH_EXPERTS = (*_OF_EACH_LOADER, "token", "prefill", "excluded", "own-scales")


@dataclass(frozen=True)
class ModelCase:
    kind: str
    model: TinyModel
    length: int = PROMPT
    since: int = FIRST_REVISION

    @property
    def name(self) -> str:
        partner = f"/{self.model.partner.name}" if self.model.partner else ""
        return f"{self.kind}/{self.model.architecture.name}{partner}/t{self.length}"

    @property
    def purpose(self) -> str:
        return _PURPOSES[self.kind]


def model_cases(
    plain: Sequence[TinyModel], formats: Sequence[AnyFormat], declared: Declared, scope: Scope
) -> list[ModelCase]:
    """Returns the cases of one format. `plain` has a model of each architecture, and `formats` all the subject's."""
    if max(scope.batches, default=0) > CONTEXT:
        raise ContractError(f"a tiny model takes at most {CONTEXT:,} tokens, not {max(scope.batches):,}")
    cases = []
    for model in plain:
        cases += [ModelCase("prompt", model), *(ModelCase("prefill", model, length) for length in scope.batches)]
        if "standard" in scope.levels:
            further = [ModelCase("token", model, 1), ModelCase("prefill", model, _PREFILL)]
            further += [ModelCase(*variant) for variant in _variants(model, formats, declared)]
            has_all = model is plain[0] or "thorough" in scope.levels
            kinds = _PURPOSES if has_all else _WITH_EXPERTS if model.architecture.experts else _OF_EACH_LOADER
            cases += [case for case in further if case.kind in kinds]
        if "thorough" in scope.levels:
            cases.append(ModelCase("prefill", model, _LONG_PREFILL))
    return scope.select(cases)


def _variants(model: TinyModel, formats: Sequence[AnyFormat], declared: Declared) -> Iterator[tuple[str, TinyModel]]:
    format = model.format
    method = model.method
    yield "tied", replace(model, is_tied=True)
    yield "shards", replace(model, files=_SHARDS)
    after = formats.index(format) + 1
    partners = [other for other in (*formats[after:], *formats[: after - 1]) if _can_mix(model, other)]
    if partners:
        yield "mixed", replace(model, partner=partners[0])
    if method.can_exclude:  # engines that fuse q, k and v need all three or none, and so for an expert
        places = {("gate", 0), ("up", 0), ("down", 0), ("q", 1), ("k", 1), ("v", 1)}
        yield "excluded", replace(model, unpacked=frozenset(it for it in model.shapes if (it.kind, it.layer) in places))
    if model.is_source:
        return
    if whole_tensor_scales(format):
        yield "own-scales", replace(model, has_own_scales=True)
    if model.x_format and whole_tensor_scales(model.x_format) and takes_activations(format, model.x_format):
        yield "input-scales", replace(model, has_input_scales=True)
    if method.cache_scales and declared.cache_format and declared.cache_format.name.startswith(_CALIBRATED_CACHE):
        yield "kv-scales", replace(model, has_cache_scales=True)


def _can_mix(model: TinyModel, other: AnyFormat) -> bool:
    """Returns whether one checkpoint can hold both. A folder has one type for all its floats."""
    fits = all(shape[-1] % other.unit == 0 for shape in model.shapes.values() if len(shape) == 2)
    has_same_floats = not isinstance(other, TensorFormat) or other.scale_type.name == model.format.scale_type.name
    return model.method.can_mix and method_of(other) == model.method and fits and has_same_floats


def files_of(model: TinyModel) -> dict[str, bytes]:
    return gguf_files(model) if model.is_gguf else folder_files(model)


def write_model(model: TinyModel, folder: Path) -> Path:
    """Returns the path that an engine is given: the first GGUF file, or the folder."""
    files = files_of(model)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder / next(iter(files)) if model.is_gguf else folder


def too_wide(golden: Golden, hidden: Sequence[Slot]) -> str:
    """Returns why logits within the bound are no pass."""
    names = list(dict.fromkeys(map(golden.model.name_of, hidden)))
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return (
        f"proves too little: the declared roundings allow an error of {golden.bound.whole:.0%}, which would hide the "
        f"loss of `{names[0]}`{more}. Also check the engine with less rounding"
    )


def fingerprint(golden: Golden) -> Iterator[Array]:
    """Returns what stands for a case's inputs in a revision's record. Files depend on the release of safetensors."""
    model = golden.model
    yield golden.tokens
    yield np.frombuffer(json.dumps(config(model)).encode(), np.uint8)
    for slot in model.shapes:
        content = model.stored(slot).content
        for array in content.arrays.values() if isinstance(content, PackedWeight) else [content]:
            yield array.reshape(-1)[-_FINGERPRINT_ITEMS:]

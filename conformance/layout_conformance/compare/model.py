"""Open one side of a comparison, and group its tensors into matrices and vectors."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.checkpoints import declares, key_of, sections_for
from contract_fixtures.spec.contract import Contract

from ..checkpoints.opening import open_checkpoint, open_folder
from ..checkpoints.tensors import MAX_JSON_BYTES, Checkpoint, CheckpointError, Tensor
from .dialects import Fit, Module, candidates, code_rule, fit, modules_of
from .parts import FAULT, HOLDS, UNJUDGED, Finding, Part
from .stored import DTYPES, Blocks, Numbers, read_array
from .views import Adjusted, Values

CONFIG = "config.json"
_LEAST_EXPERT = 16  # rows and columns. A tensor of three smaller axes, such as a convolution's, is one matrix.
# Where a config.json has the head counts that GGUF has under these keys.
_HEAD_KEYS = {
    "head_count": ("num_attention_heads", "n_head", "n_heads"),
    "head_count_kv": ("num_key_value_heads", "n_kv_heads"),
}


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    checkpoint: Checkpoint
    config: Mapping[str, Any]  # with a multimodal model's `text_config` on top
    parts: tuple[Part, ...]

    @property
    def architecture(self) -> str | None:
        """GGUF's name for it, or transformers'."""
        name = self.checkpoint.architecture or self.config.get("model_type")
        return name if isinstance(name, str) else None

    def heads(self, key: str) -> int | None:
        """A model that does not count its key heads has as many as query heads."""
        counts = [self.checkpoint.integers.get(f"{self.architecture}.attention.{key}")]
        counts += [self.config.get(name) for name in _HEAD_KEYS[key]]
        whole = (re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(each)) for each in counts)
        count = next((int(each[1]) for each in whole if each), None)
        return count or (self.heads("head_count") if key != "head_count" else None)


def open_side(path: Path, contract: Contract) -> Model:
    """A file of a folder's model, such as its config or one shard, stands for the whole."""
    if path.is_file() and (path.name == CONFIG or fnmatch(path.name, "*-?????-of-?????.safetensors")):
        path = path.parent
    checkpoint = open_folder(path, contract) if path.is_dir() else open_checkpoint(path, contract)
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors if tensor.size}
    if not tensors:
        raise CheckpointError(path, "it has no tensors")
    is_gguf = checkpoint.container == "gguf"
    config = {} if is_gguf else _read_config(checkpoint.paths[0].with_name(CONFIG))
    parts: list[Part] = []
    declared: dict[tuple[object, ...], list[TensorFormat]] = {}
    for name, module in ({} if is_gguf else modules_of(tensors, contract)).items():
        formats = _declared_formats(name, module, config, contract, declared)
        if packed := _packed_parts(name, module, formats, contract):
            parts += packed
            for tensor in module.values():
                tensors.pop(tensor.name, None)
    outer_scales = _take_outer_scales(tensors) if is_gguf else {}
    for tensor in tensors.values():
        parts += _plain_parts(tensor, outer_scales.get(tensor.name), contract)
    text_config = config.get("text_config")
    return Model(path, checkpoint, config | (text_config if isinstance(text_config, dict) else {}), tuple(parts))


def _read_config(path: Path) -> dict[str, Any]:
    """As leniently as transformers reads it: real configs hold `Infinity`, and a repeated key's last value counts."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(path, f"a config may be at most {MAX_JSON_BYTES:,} bytes")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise CheckpointError(path, "it is not a JSON object")
    return config


def _take_outer_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """llama.cpp multiplies `X.weight` by `X.scale`, which has a number for each expert."""
    scales = {}
    for name, tensor in list(tensors.items()):
        scale = tensors.get(name.removesuffix(".weight") + ".scale") if name.endswith(".weight") else None
        if scale and scale.type == "F32" and math.prod(scale.shape) == tensor.experts and len(tensor.shape) > 1:
            scales[name] = tensors.pop(scale.name)
    return scales


def _plain_parts(tensor: Tensor, outer_scale: Tensor | None, contract: Contract) -> Iterator[Part]:
    if tensor.unreadable or not (tensor.format or tensor.type in DTYPES) or tensor.type.startswith("F8"):
        why = tensor.unreadable or "its type is not in the contract"
        yield Part(tensor.name, tensor.type, None, problem=Finding(UNJUDGED, "unreadable", f"{tensor.type}: {why}"))
        return
    is_stack = len(tensor.shape) == 3 and tensor.experts > 1 and min(tensor.shape[1:]) >= _LEAST_EXPERT
    is_stack |= len(tensor.shape) > 2 and bool(tensor.recorded_layout or outer_scale)
    lengths = [length for length in tensor.shape if length > 1] or [1]
    shape = tensor.matrix_shape if is_stack else (math.prod(lengths[:-1]), lengths[-1])
    for index in range(tensor.experts if is_stack else 1):
        values: Values = Numbers(tensor, shape, index)
        if tensor.format and (tensor.recorded_layout or tensor.type not in DTYPES):
            layouts = contract.layout(tensor.layout), contract.layout(ROW_MAJOR)
            values = Blocks(tensor, tensor.format, *layouts, shape, index)
        if outer_scale:
            values = Adjusted(values, float(read_array(outer_scale, "float32", index, 1)[0, 0]))
        yield Part(tensor.name, tensor.type, values, tensor.format, shape[0] == 1, index if is_stack else None)


def _declared_formats(
    name: str,
    module: Module,
    config: Mapping[str, Any],
    contract: Contract,
    known: dict[tuple[object, ...], list[TensorFormat]],
) -> list[TensorFormat]:
    """Those that the config gives this module. `known` has the answers for modules like it."""
    sections = sections_for(config, name)
    kind = (*((key, tensor.type) for key, tensor in module.items()), repr(sections))
    if kind not in known:
        known[kind] = [format for format in candidates(module, contract) if declares(sections, format)]
        if not known[kind]:  # the config may be that of a family whose tensors have other names
            everything = (family.make(each) for family in contract.families.values() for each in family.choices())
            known[kind] = [format for format in everything if declares(sections, format)]
    return known[kind]


def _packed_parts(name: str, module: Module, declared: list[TensorFormat], contract: Contract) -> list[Part]:
    """Nothing, if the module is a plain tensor of integers."""
    reasons, problem = [], None
    for format in declared:
        found = fit(module, format)
        if isinstance(found, Fit):
            break
        reasons.append(found)
    else:
        found = next(_fits(module, contract), "")
    label = f"{name}.weight"
    if isinstance(found, str):
        own = [at for at, each in enumerate(declared) if key_of(each, code_rule(each).name) in module]
        if own:
            message = f"it is not in {declared[own[0]].name}, which {CONFIG} declares, nor in any other format"
            return [
                Part(label, declared[own[0]].name, None, problem=Finding(FAULT, "malformed", message, reasons[own[0]]))
            ]
        if len(module) == 1 and len(next(iter(module.values())).shape) < 2:
            return []
        listed = ", ".join(f"`{key[1:]}` {tensor.type}" for key, tensor in module.items())
        message = f"its tensors ({listed}) are in no format of the contract"
        return [Part(label, "unknown", None, problem=Finding(UNJUDGED, "unreadable", message))]
    format = found.first.format
    if declared and format not in declared:
        problem = Finding(FAULT, "dialect", f"it is not in {declared[0].name}, which {CONFIG} declares", reasons[0])
    elif not declared and format.checkpoint:
        problem = Finding(UNJUDGED, "dialect", f"no {CONFIG} beside it declares a format of the contract")
    elif not declared:  # no config can declare it
        problem = Finding(HOLDS, "dialect")
    parts = []
    for index in range(found.stack or 1):
        others = partial(_other_readings, label, module, format, index, contract)
        parts.append(replace(_part(label, found, index), problem=problem, other_readings=others))
    return parts


def _fits(module: Module, contract: Contract) -> Iterator[Fit]:
    return (found for format in candidates(module, contract) if isinstance(found := fit(module, format), Fit))


def _other_readings(name: str, module: Module, read_as: TensorFormat, index: int, contract: Contract) -> Iterator[Part]:
    for found in _fits(module, contract):
        if found.first.format is not read_as and index < (found.stack or 1):
            yield _part(name, found, index)


def _part(name: str, found: Fit, index: int) -> Part:
    weight, order = replace(found.first, index=index), None
    format = weight.format
    if format.group_index:
        order = np.argsort(weight.arrays(0, min(weight.tile, weight.shape[0]))[format.group_index], kind="stable")
    return Part(name, format.name, weight, format, False, index if found.stack else None, group_order=order)

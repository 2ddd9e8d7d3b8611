"""Open one side of a comparison, and group its tensors into weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.checkpoints import declares, key_of, sections_for
from contract_fixtures.spec.contract import Contract

from ..checkpoints.tensors import MAX_JSON_BYTES, Checkpoint, CheckpointError, Tensor
from .dialects import Module, candidates, code_rule, fit, modules_of
from .findings import Finding, Relation, fault, note, unjudged
from .parts import Part
from .recipe import GGUF, MLX, TRANSFORMERS
from .stored import DTYPES, Blocks, Numbers, Packed
from .views import View, matrix_shape

CONFIG = "config.json"
_BESIDE_A_WEIGHT = (".weight", ".bias", ".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, eq=False)
class Model:
    path: Path  # as the user named it
    checkpoint: Checkpoint
    config: Mapping[str, Any]
    parts: tuple[Part, ...]

    @property
    def files(self) -> list[Path]:
        """Those that were read."""
        return [*self.checkpoint.paths, *([self.beside(CONFIG)] if self.config else [])]

    def beside(self, name: str) -> Path:
        return self.checkpoint.paths[0].with_name(name)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config with a multimodal model's `text_config` on top, or GGUF's whole numbers by their last names."""
        numbers = {key.rpartition(".")[2]: number for key, number in self.checkpoint.integers.items()}
        return numbers | dict(self.config) | section(self.config, "text_config")

    @property
    def model_types(self) -> list[str]:
        """transformers' name for the whole, and for its text model."""
        names = (self.config.get("model_type"), self.settings.get("model_type"))
        return list(dict.fromkeys(name for name in names if isinstance(name, str) and name))

    @cached_property
    def convention(self) -> str:
        """Whose names and orders its tensors have."""
        if self.checkpoint.container == "gguf" or any(part.name.startswith("blk.") for part in self.parts):
            return GGUF
        return MLX if self.checkpoint.strings.get("format") == "mlx" or "quantization" in self.config else TRANSFORMERS


def section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns a table of a config, or an empty one."""
    table = config.get(key)
    return table if isinstance(table, dict) else {}


def model_of(path: Path, checkpoint: Checkpoint, contract: Contract) -> Model:
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors if tensor.size}
    if not tensors:
        raise CheckpointError(path, "it has no tensors")
    is_gguf = checkpoint.container == "gguf"
    config = {} if is_gguf else read_config(checkpoint.paths[0].with_name(CONFIG))
    parts: list[Part] = []
    declared: dict[tuple[object, ...], list[TensorFormat]] = {}
    for name, module in ({} if is_gguf else modules_of(tensors, contract)).items():
        formats = _declared_formats(name, module, config, contract, declared)
        if packed := _packed_part(name, module, formats, contract):
            parts.append(packed)
            for tensor in module.values():
                tensors.pop(tensor.name, None)
    packed_modules = {name.rpartition(".")[0] for name in tensors if not name.endswith(_BESIDE_A_WEIGHT)}
    for tensor in tensors.values():
        part = _plain_part(tensor, contract)
        # Integers or FP8 beside tensors that the kit does not know are codes, in a format that it does not know.
        if not is_gguf and part.view and not part.format and tensor.name.removesuffix(".weight") in packed_modules:
            why = "it and the tensors beside it are in no format of the contract"
            part = Part(part.name, part.type, None, problem=unjudged(Relation.UNREADABLE, why))
        parts.append(part)
    return Model(path, checkpoint, config, tuple(parts))


def read_config(path: Path) -> dict[str, Any]:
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


def _plain_part(tensor: Tensor, contract: Contract) -> Part:
    if tensor.unreadable or not (tensor.format or tensor.type in DTYPES):
        why = tensor.unreadable or "its type is not in the contract"
        return Part(tensor.name, tensor.type, None, problem=unjudged(Relation.UNREADABLE, f"{tensor.type}: {why}"))
    if tensor.format and (tensor.recorded_layout or tensor.type not in DTYPES):
        out, in_ = tensor.matrix_shape
        blocks = Blocks(tensor, tensor.format, contract.layout(tensor.layout), (tensor.experts * out, in_))
        return Part(tensor.name, tensor.type, View.of(blocks, tensor.shape), tensor.format)
    numbers = Numbers(tensor, matrix_shape(tensor.shape))
    return Part(tensor.name, tensor.type, View.of(numbers, tensor.shape or (1,)), tensor.format)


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


def _packed_part(name: str, module: Module, declared: list[TensorFormat], contract: Contract) -> Part | None:
    """Returns None if the module is one plain tensor."""
    reasons = []
    for format in declared:
        found = fit(module, format)
        if isinstance(found, Packed):
            break
        reasons.append(found)
    else:
        found = next(_fits(module, contract), "")
    label = f"{name}.weight"
    if isinstance(found, str):
        own = [at for at, each in enumerate(declared) if key_of(each, code_rule(each).name) in module]
        if own:
            message = f"it is not in {declared[own[0]].name}, which {CONFIG} declares, nor in any other format"
            return Part(label, declared[own[0]].name, None, problem=fault(Relation.MALFORMED, message, reasons[own[0]]))
        if len(module) == 1:
            return None
        listed = ", ".join(f"`{key[1:]}` {tensor.type}" for key, tensor in module.items())
        message = f"its tensors ({listed}) are in no format of the contract"
        return Part(label, "unknown", None, problem=unjudged(Relation.UNREADABLE, message))
    return replace(_part(label, found, module), problem=_dialect_problem(found.format, declared, reasons))


def _dialect_problem(format: TensorFormat, declared: list[TensorFormat], reasons: list[str]) -> Finding | None:
    if format in declared:
        return None
    if declared:
        return fault(Relation.DIALECT, f"it is not in {declared[0].name}, which {CONFIG} declares", reasons[0])
    if format.checkpoint:
        return unjudged(Relation.DIALECT, f"no {CONFIG} beside it declares a format of the contract")
    return note(Relation.DIALECT)  # no config can declare it


def _fits(module: Module, contract: Contract) -> Iterator[Packed]:
    return (found for format in candidates(module, contract) if isinstance(found := fit(module, format), Packed))


def other_readings(part: Part, contract: Contract) -> Iterator[Part]:
    """Returns the whole of its tensors in each other format that they fit."""
    for found in _fits(part.module, contract) if part.module else ():
        if found.format is not part.format:
            yield replace(_part(part.name, found, part.module), problem=part.problem)


def _part(name: str, weight: Packed, module: Module | None) -> Part:
    format = weight.format
    order = None
    if format.group_index and not weight.stack:
        groups = weight.grids(0, 0, min(weight.tile, weight.shape[0])).arrays[format.group_index]
        order = np.argsort(groups, kind="stable").astype(np.int32)
    dims = (weight.stack, *weight.each_shape) if weight.stack else weight.each_shape
    return Part(name, format.name, View.of(weight, dims), format, module=module, group_order=order)

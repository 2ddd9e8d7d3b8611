"""Hold each module of a folder to the format that its loader would give it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.checkpoints import key_of
from contract_fixtures.spec.contract import Contract

from ..checkpoints.tensors import FileEntry
from ..checkpoints.wildcards import matches
from ..metadata.files import CONFIG
from ..metadata.quantization import Quantization
from ..metadata.schemes import Scheme
from .dialects import Module, candidates, code_rule, fit, keys_of
from .findings import Finding, Relation, fault, note, unjudged
from .names import NOT_LOADED, unwrapped
from .parts import TensorPart
from .stored import DTYPES, PackedModule
from .views import View

# A file does not say of which class a module is. Those of these names are linear layers in every architecture.
_LINEAR = re.compile(
    r"(.*\.)?((q|k|v|o|qkv|out|gate|up|down|gate_up|q_a|q_b|kv_b)_proj|w[123]|fc[12]|query_key_value|dense_\w+|lm_head)"
)
_NUMBERS = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")


class Modules:
    """Turns modules into parts. A large model has many of one kind, so each kind's format is searched for once."""

    def __init__(self, quantizations: Sequence[Quantization], contract: Contract) -> None:
        self._quantizations = quantizations
        self._contract = contract
        self._found: dict[tuple[object, ...], list[TensorFormat]] = {}
        self.other_keys = {
            key: usual.split("|") for each in quantizations for key, usual in each.table.get("keys", {}).items()
        }

    def part(self, name: str, module: Module) -> TensorPart | None:
        """Returns None if the module is one plain tensor."""
        label = f"{name}.weight"
        schemes = [(each.path.name, each.scheme(name)) for each in self._quantizations]
        declared = [format for _, scheme in schemes for format in scheme.formats]
        weight = next(self._fits(module, declared), None) or self._search(module)
        if weight is not None:
            problems = (self._problem(module, weight.format, *each) for each in schemes)
            problem = next(filter(None, problems), None if schemes else _undeclared(weight.format))
            return replace(packed_part(label, weight, self._respelt(module, weight.format)), problem=problem)
        own = [each for each in declared if key_of(each, code_rule(each).name) in self._respelt(module, each)]
        if own:
            format, reason = self._nearest(module, own)
            message = f"it is not in {format.name}, which {schemes[0][0]} declares, nor in any other format"
            return TensorPart(label, format.name, None, problem=fault(Relation.MALFORMED, message, reason))
        if len(module) == 1:
            return None
        listed = ", ".join(f"`{key[1:]}` {tensor.type}" for key, tensor in module.items())
        message = f"its tensors ({listed}) are in no format of the contract"
        return TensorPart(label, "unknown", None, problem=unjudged(Relation.UNREADABLE, message))

    def _respelt(self, module: Module, format: TensorFormat) -> Module:
        """Returns the module with the format's names for the tensors that its method calls otherwise."""
        wanted = keys_of(format)
        choices = {key: [key, *self.other_keys.get(key, ())] for key in module}
        respelt = {next((each for each in choices[key] if each in wanted), key): module[key] for key in module}
        return respelt if len(respelt) == len(module) else module

    def _fits(self, module: Module, formats: Sequence[TensorFormat]) -> Iterator[PackedModule]:
        results = (fit(self._respelt(module, format), format) for format in formats)
        return (result for result in results if isinstance(result, PackedModule))

    def _search(self, module: Module) -> PackedModule | None:
        kind = tuple((key, tensor.type, tensor.shape) for key, tensor in module.items())
        if kind not in self._found:
            self._found[kind] = [each.format for each in self._fits(module, [*candidates(module, self._contract)])]
        return next(self._fits(module, self._found[kind]), None)

    def _nearest(self, module: Module, formats: Sequence[TensorFormat]) -> tuple[TensorFormat, str]:
        """Returns the format that has most of the module's types, and why the module is not in it."""
        types = {DTYPES.get(tensor.type) for tensor in module.values()}
        format = min(formats, key=lambda each: len({rule.dtype for rule in each.rules} - types))
        return format, str(fit(self._respelt(module, format), format))

    def _problem(self, module: Module, format: TensorFormat, file: str, scheme: Scheme) -> Finding | None:
        if scheme.unknown:
            return unjudged(Relation.DIALECT, f"{file} declares no format of the contract: it has {scheme.unknown}")
        if scheme.is_float:
            return fault(Relation.DIALECT, f"it is packed, but by {file} the loader builds a float layer", scheme.why)
        if format in scheme.formats or any(self._fits(module, scheme.formats)):
            return None
        meant, reason = self._nearest(module, scheme.formats)
        return fault(Relation.DIALECT, f"it is not in {meant.name}, which {file} declares", reason)

    def with_floats_judged(self, parts: Sequence[TensorPart], packed: Sequence[str]) -> Iterator[TensorPart]:
        """Returns the parts, with a fault for each linear layer that is not packed where its loader needs it to be."""
        kinds = {_NUMBERS.sub("", name) for name in packed}
        stacks = {_stack(name) for name in packed}
        for part in parts:
            module = part.name.removesuffix(".weight")
            is_plain = part.module is None and part.problem is None and len(part.dims) == 2 and module != part.name
            is_linear = is_plain and (_LINEAR.fullmatch(module) or _NUMBERS.sub("", module) in kinds)
            if is_linear and not matches([NOT_LOADED], unwrapped(module)):
                is_among_packed = _stack(module) is not None and (_stack(module) in stacks or not packed)
                for each in self._quantizations:
                    if each.needs_packed(module, is_among_packed):
                        part = replace(part, problem=self._unpacked(part, each.path.name, each.scheme(module)))
            yield part

    def _unpacked(self, part: TensorPart, file: str, scheme: Scheme) -> Finding:
        message = f"it is plain {part.type}, but by {file} the loader builds a layer of {scheme.formats[0].name}"
        return fault(Relation.DIALECT, message, f"{scheme.why}, and nothing excludes it")


def _stack(module: str) -> str | None:
    """Returns what comes before its layer's number."""
    number = _NUMBERS.search(module)
    return module[: number.start()] if number else None


def _undeclared(format: TensorFormat) -> Finding:
    if format.checkpoint:
        return unjudged(Relation.DIALECT, f"no {CONFIG} beside it declares a format of the contract")
    return note(Relation.DIALECT)  # no config can declare it


def other_readings(part: TensorPart, contract: Contract) -> Iterator[TensorPart]:
    """Returns the whole of its tensors in each other format that they fit."""
    for format in candidates(part.module, contract) if part.module else ():
        if format is not part.format and isinstance(found := fit(part.module or {}, format), PackedModule):
            yield replace(packed_part(part.name, found, part.module or {}), problem=part.problem)


def packed_part(name: str, weight: PackedModule, module: Mapping[str, FileEntry]) -> TensorPart:
    format = weight.format
    order = None
    if format.group_index and not weight.stack:
        groups = weight.grids(0, 0, min(weight.tile, weight.shape[0])).arrays[format.group_index]
        order = np.argsort(groups, kind="stable").astype(np.int32)
    dims = (weight.stack, *weight.each_shape) if weight.stack else weight.each_shape
    return TensorPart(name, format.name, View.of(weight, dims), format, module=module, group_order=order)

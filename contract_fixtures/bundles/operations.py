"""The cases of lookups, experts, shards, fusions and kernels with further operands, as a bundle holds them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..formats.layout import ROW_MAJOR, Layout
from ..roles import SIGNATURES
from ..spec.contract import AnyFormat, Contract, Interface
from ..spec.parsing import Json
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.calls import Call, Demand, make_call
from ..suite.operands import OPERANDS_SINCE, Operands, pack_x
from ..suite.operations import Fixtures, Operation, Regrouping, fixtures_of
from ..suite.plans import operations_of
from ..suite.probes import Probe
from ..suite.scope import Limits, Scope
from ..weight import PackedWeight
from .catalogue import covered_layouts
from .files import Files, packed_entry

_ROLES = [name for name, signature in SIGNATURES.items() if signature.has_operations]
_OPERAND_BATCH = 5
_EXAMPLE_FORMAT = "Q8_0"
_EXAMPLES: tuple[dict[str, str | bool], ...] = (
    {"bias": True},
    {"activations": "CT_MXFP4"},
    {"activations": "FP8_TENSOR_F32", "input_scale": True},
    {"activations": "Q8_1", "activation_layout": ROW_MAJOR},
    {"activations": "FP8_G128_F32", "activation_layout": "SCALES_TRANSPOSED"},
    {"activations": "CT_NVFP4", "activation_layout": "SWIZZLED_128X4"},
)
# A built-in bundle of many formats has these cases for small blocks alone, which keeps the whole one under 20 MB.
_MANY_FORMATS = 12
_SMALL_BLOCK = 64


def operation_entries(contract: Contract, formats: Sequence[str], revision: int, files: Files) -> list[Json]:
    """The first case of each kind. An engine's bundle has them for the roles and layouts of its interfaces."""
    entries: dict[str, Json] = {}
    for format in map(contract.format, formats):
        if contract.base is None and len(formats) > _MANY_FORMATS and format.unit > _SMALL_BLOCK:
            continue
        for role, layout in _uses(contract, format):
            scope = Scope("quick", Limits().within(layout), Accuracy(revision=revision))
            firsts: dict[str, Operation] = {}
            for operation in operations_of(role, format, layout, scope):
                # A file can hold neither an unmapped page nor a choice of right answers.
                if not (operation.is_too_large or operation.is_fenced or operation.demand is Demand.NOTHING_LOST):
                    firsts.setdefault(operation.name.partition("/")[0], operation)
            for operation in firsts.values():
                if (name := f"{format.name}/{operation.name}") not in entries:
                    entries[name] = {"id": name, "role": role} | _entry(contract, format, operation, revision, files)
        for promise in _promises(contract, format, formats) if revision >= OPERANDS_SINCE else ():
            for entry in _operand_entries(contract, format, promise, revision, files):
                entries.setdefault(entry["id"], entry)
    return list(entries.values())


def _uses(contract: Contract, format: AnyFormat) -> Iterator[tuple[str, Layout]]:
    if contract.base is None:
        yield from ((role, contract.layout(format.canonical_layout)) for role in _ROLES)
    for interface in contract.interfaces.values():
        if interface.role in _ROLES and format.name in interface.formats:
            yield interface.role, contract.layout(interface.layout)


def _promises(contract: Contract, format: AnyFormat, formats: Sequence[str]) -> list[Interface]:
    """The interfaces of this format that have further operands.

    The built-in contract has none, so its bundle has the examples whose activations are in one of its `formats`.
    """
    if contract.base is None and format.name == _EXAMPLE_FORMAT:
        examples = (keys for keys in _EXAMPLES if keys.get("activations", format.name) in formats)
        return [Interface("", "matmul", (format.name,), ROW_MAJOR, ROW_MAJOR, keys) for keys in examples]
    return [each for each in contract.interfaces.values() if each.operands and format.name in each.formats]


def _operand_entries(
    contract: Contract, format: AnyFormat, promise: Interface, revision: int, files: Files
) -> Iterator[Json]:
    keys = promise.operands
    x_format = contract.format(str(keys.get("activations", format.name)))
    accuracy = Accuracy(revision=revision, x_format=x_format.name if "activations" in keys else None)
    operands = Operands(accuracy, contract, "activation_layout" in keys, "input_scale" in keys, "bias" in keys)
    limits = Limits(in_multiple=x_format.unit).within(contract.layout(promise.layout))
    shape = limits.telling_shape(format, (format.standard_rows, 3 * math.lcm(format.unit, x_format.unit)))
    if SIGNATURES[promise.role].has_operations:
        planned = operations_of(
            promise.role, format, contract.layout(promise.layout), Scope("quick", limits, accuracy)
        )[:1]
    else:
        probes = [Probe(kind, format.name, shape, _OPERAND_BATCH) for kind in ("dense", "between")]
        planned = [Operation(each.name, each.purpose, partial(_of_probe, each, contract), 0) for each in probes]
    prefix = "+".join(key if value is True else str(value) for key, value in keys.items())
    for operation in planned:
        named = replace(operation, name=f"{prefix}+{operation.name}")
        entry = _entry(contract, format, named, revision, files, operands, keys.get("activation_layout"))
        yield {"id": f"{format.name}/{named.name}", "role": promise.role} | entry


def _of_probe(probe: Probe, contract: Contract, _fixtures: Fixtures) -> list[Call]:
    call = make_call(probe, contract)
    return [
        call.with_x(call.arrays["x"][rows], (size,)) for rows, size in zip(call.slices(), call.batches, strict=True)
    ]


def _entry(
    contract: Contract,
    format: AnyFormat,
    operation: Operation,
    revision: int,
    files: Files,
    operands: Operands | None = None,
    x_layout: object = None,
) -> dict[str, Any]:
    operands = operands or Operands(Accuracy(revision=revision), contract)
    calls = [operands.complete(call) for call in operation.calls(fixtures_of(format.name, contract))]
    stem = f"{format.name}/{operation.name.replace('/', '-').replace('+', '-')}"
    weights = [*calls[0].weights, *(call.exact for call in calls if isinstance(call, Regrouping) and call.exact)]
    layouts = [each.name for each in covered_layouts(contract) if all(each.fits(format, it.shape) for it in weights)]

    def packed(weight: PackedWeight, part: str) -> Json:
        return packed_entry(weight, f"{stem}.{part}", files, layouts)

    def described(call: Call, part: str) -> Json:
        entry: dict[str, Any] = {
            "settings": dict(call.settings),
            "arrays": {name: files.described(f"{stem}.{part}.{name}.bin", each) for name, each in call.arrays.items()},
        }
        if call.has_answer:
            entry["expected"] = files.described(f"{stem}.{part}.expected.bin", call.expected)
        if not isinstance(call, Regrouping):
            bounds = {name: call.bounds(replace(operands.accuracy, precision=name)) for name in PRECISIONS}
            entry["bounds"] = {name: files.add(f"{stem}.{part}.bounds-{name}.bin", bounds[name]) for name in bounds}
        elif call.exact:
            entry["weight"] = packed(call.exact, part)
        if operands.accuracy.x_format:
            entry["activation_format"] = operands.accuracy.x_format
        if x_layout:
            x = pack_x(
                call.arrays, contract.format(entry["activation_format"]), contract.layout(str(x_layout)), contract
            )
            entry["activations"] = packed_entry(x, f"{stem}.{part}.x", files, [x.layout])
        return entry

    return {
        "purpose": operation.purpose,
        "format": format.name,
        "may_be_refused": operation.demand is Demand.ANSWERS_OR_REFUSAL,
        "weights": [packed(weight, f"weight{index}") for index, weight in enumerate(calls[0].weights)],
        "calls": [described(call, f"call{index}") for index, call in enumerate(calls)],
    }


def operation_paths(entry: Json) -> Iterator[tuple[str, bool]]:
    """Each file that an entry uses, in a fixed order, and whether it holds bounds."""
    calls = entry["calls"]
    for weight in (
        *entry["weights"],
        *(call[key] for call in calls for key in ("weight", "activations") if key in call),
    ):
        yield from ((path, False) for _, path in sorted(weight["layouts"].items()))
    for call in calls:
        arrays = {**call["arrays"], **({"": call["expected"]} if "expected" in call else {})}
        yield from ((array["path"], False) for _, array in sorted(arrays.items()))
        yield from ((path, True) for _, path in sorted(call.get("bounds", {}).items()))

"""The cases of lookups, experts, shards and fusions, as a bundle holds them."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..formats.layout import Layout
from ..roles import SIGNATURES
from ..spec.contract import AnyFormat, Contract
from ..spec.parsing import Json
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.calls import Call, Demand
from ..suite.operations import Operation, Regrouping, fixtures_of
from ..suite.plans import operations_of
from ..suite.scope import Limits, Scope
from ..weight import PackedWeight
from .catalogue import covered_layouts
from .files import Files, packed_entry

_ROLES = [name for name, signature in SIGNATURES.items() if signature.has_operations]
# A built-in bundle of many formats has these cases for small blocks alone, which keeps the whole one under 20 MB.
_MANY_FORMATS, _SMALL_BLOCK = 12, 64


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
    return list(entries.values())


def _uses(contract: Contract, format: AnyFormat) -> Iterator[tuple[str, Layout]]:
    if contract.base is None:
        yield from ((role, contract.layout(format.canonical_layout)) for role in _ROLES)
    for interface in contract.interfaces.values():
        if interface.role in _ROLES and format.name in interface.formats:
            yield interface.role, contract.layout(interface.layout)


def _entry(contract: Contract, format: AnyFormat, operation: Operation, revision: int, files: Files) -> dict[str, Any]:
    calls = operation.calls(fixtures_of(format.name, contract))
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
            bounds = {name: call.bounds(Accuracy(name, revision=revision)) for name in PRECISIONS}
            entry["bounds"] = {name: files.add(f"{stem}.{part}.bounds-{name}.bin", bounds[name]) for name in bounds}
        elif call.exact:
            entry["weight"] = packed(call.exact, part)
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
    for weight in (*entry["weights"], *(call["weight"] for call in calls if "weight" in call)):
        yield from ((path, False) for _, path in sorted(weight["layouts"].items()))
    for call in calls:
        arrays = {**call["arrays"], **({"": call["expected"]} if "expected" in call else {})}
        yield from ((array["path"], False) for _, array in sorted(arrays.items()))
        yield from ((path, True) for _, path in sorted(call.get("bounds", {}).items()))

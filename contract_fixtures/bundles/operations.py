"""The cases of lookups, experts, shards and fusions, as a bundle holds them."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..formats.layout import Layout
from ..spec.contract import AnyFormat, Contract
from ..spec.parsing import Json
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.operations import Operation, Planner, Step, fixtures_of
from ..suite.plans.experts import experts_plan
from ..suite.plans.fuse import fuse_plan
from ..suite.plans.lookup import lookup_plan
from ..suite.plans.shard import shard_plan
from ..suite.scope import Limits, Scope
from ..weight import PackedWeight
from .catalogue import covered_layouts
from .files import Files, packed_entry

PLANS: dict[str, Planner] = {"experts": experts_plan, "lookup": lookup_plan, "shard": shard_plan, "fuse": fuse_plan}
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
            for operation in PLANS[role](format, layout, scope):
                # A file can hold neither an unmapped page nor a choice of right answers.
                if not (operation.is_too_large or operation.is_fenced or operation.is_uneven):
                    firsts.setdefault(operation.name.partition("/")[0], operation)
            for operation in firsts.values():
                if (name := f"{format.name}/{operation.name}") not in entries:
                    entries[name] = {"id": name, "role": role} | _entry(contract, format, operation, revision, files)
    return list(entries.values())


def _uses(contract: Contract, format: AnyFormat) -> Iterator[tuple[str, Layout]]:
    if contract.base is None:
        yield from ((role, contract.layout(format.canonical_layout)) for role in PLANS)
    for interface in contract.interfaces.values():
        if interface.role in PLANS and format.name in interface.formats:
            yield interface.role, contract.layout(interface.layout)


def _entry(contract: Contract, format: AnyFormat, operation: Operation, revision: int, files: Files) -> dict[str, Any]:
    work = operation.make(fixtures_of(format.name, contract))
    stem = f"{format.name}/{operation.name.replace('/', '-').replace('+', '-')}"
    weights = [*work.weights, *(step.weight for step in work.steps if step.weight)]
    layouts = [each.name for each in covered_layouts(contract) if all(each.fits(format, it.shape) for it in weights)]

    def packed(weight: PackedWeight, part: str) -> Json:
        return packed_entry(weight, f"{stem}.{part}", files, layouts)

    def call(step: Step, part: str) -> Json:
        entry: dict[str, Any] = {
            "settings": dict(step.settings),
            "arrays": {name: files.described(f"{stem}.{part}.{name}.bin", each) for name, each in step.arrays.items()},
        }
        if step.expected is not None:
            entry["expected"] = files.described(f"{stem}.{part}.expected.bin", step.expected)
        if step.bounds:
            bounds = {name: step.bounds(Accuracy(name, revision=revision)) for name in PRECISIONS}
            entry["bounds"] = {name: files.add(f"{stem}.{part}.bounds-{name}.bin", bounds[name]) for name in bounds}
        return entry | ({"weight": packed(step.weight, part)} if step.weight else {})

    return {
        "purpose": operation.purpose,
        "format": format.name,
        "may_be_refused": operation.may_be_refused,
        "weights": [packed(weight, f"weight{index}") for index, weight in enumerate(work.weights)],
        "calls": [call(step, f"call{index}") for index, step in enumerate(work.steps)],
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

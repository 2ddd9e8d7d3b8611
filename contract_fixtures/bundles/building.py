"""Generate a bundle's manifest and files, in memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..spec.contract import Contract
from ..spec.parsing import Json
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.calls import Call, call_for, make_call
from ..suite.plans.loader_files import file_contents, loader_files
from ..suite.probes import VARIED, Probe
from ..suite.revisions import NEWEST_REVISION
from ..suite.scope import Scope
from ..suite.tolerance import applied_tolerance
from ..weight import PackedWeight
from .catalogue import catalogue, covered_formats, covered_layouts, in_order, tolerances
from .documents import inputs_digest, new_document, sha256
from .files import Files, packed_entry, raw
from .operations import operation_entries

_LARGEST_LOADER_TENSOR = 1 << 14  # elements


def generate(
    contract: Contract, formats: Iterable[str] = (), *, gguf_files: bool = False, revision: int = NEWEST_REVISION
) -> tuple[Json, Files]:
    """The manifest and files for `formats`: by default, all that the contract covers."""
    names = chosen_formats(contract, formats)
    files, cases = Files(), []
    large: dict[str, str] = {}
    for name in names:
        listed = catalogue(contract, contract.format(name), revision)
        cases += [_stored_case(probe, contract, revision, files) for probe, stored in listed.items() if stored]
        large |= generated_digests([probe for probe, stored in listed.items() if not stored], contract)
    operations = operation_entries(contract, names, revision, files)
    calls = [call for entry in operations for call in entry["calls"]]
    x_formats = [call["activation_format"] for call in calls if "activation_format" in call]
    x_layouts = [layout for call in calls if "activations" in call for layout in call["activations"]["layouts"]]
    manifest = new_document("manifest", contract, revision, [*names, *x_formats], x_layouts)
    manifest |= {"tolerances": tolerances(revision), "cases": cases, "large_cases": large}
    if operations:
        manifest["operation_cases"] = operations
    if gguf_files:
        manifest["loader_files"] = [
            entry for name in names for entry in _loader_entries(name, names, contract, revision, files)
        ]
    return manifest | {"files": files.listing()}, files


def chosen_formats(contract: Contract, formats: Iterable[str]) -> list[str]:
    """In the contract's order and spelling, so that the way they were asked for changes no byte."""
    return in_order(contract, {contract.format(name).name for name in formats}) or covered_formats(contract)


def digest_of_inputs(call: Call) -> str:
    return inputs_digest(sha256(call.weight.data), None if call.x is None else sha256(raw(call.x)))


def generated_digests(probes: list[Probe], contract: Contract) -> dict[str, str]:
    """Each probe's inputs digest. Making a weight is most of the cost, so probes that share one go together."""
    groups: dict[object, list[Probe]] = {}
    for probe in probes:
        groups.setdefault(probe.weight_key, []).append(probe)
    digests = {}
    for first, *others in groups.values():
        call = make_call(first, contract)
        digests[first.id] = digest_of_inputs(call)
        digests |= {probe.id: digest_of_inputs(call_for(probe, call.weight)) for probe in others}
    return digests


def weight_entry(weight: PackedWeight, stem: str, files: Files, layouts: Iterable[str] = ()) -> dict[str, Any]:
    """`weight` is canonical, which is also the default for `layouts`."""
    packed = packed_entry(weight, stem, files, layouts or [weight.layout])
    return {"format": weight.format, **packed, "decoded": files.add(f"{stem}.decoded.bin", weight.decode())}


def _stored_case(probe: Probe, contract: Contract, revision: int, files: Files) -> Json:
    call, format = make_call(probe, contract), contract.format(probe.format)
    weight, x = call.weight, call.x
    stem = f"{format.name}/{probe.name.replace('/', '-')}"
    layouts = [layout.name for layout in covered_layouts(contract) if layout.fits(format, probe.shape)]
    case = {"id": probe.id, "purpose": probe.purpose, **weight_entry(weight, stem, files, layouts)}
    if x is not None:
        name = stem
        if probe.is_identity:
            name = f"shared/{call.grade}-one-hot-{len(x)}x{probe.shape[1]}"
        elif probe.kind in VARIED:
            name = f"shared/{probe.kind}-{len(x)}x{probe.shape[1]}"
        case["activations"] = files.add(f"{name}.activations.bin", x)
        case["calls"] = list(call.batches)
        case["expected"] = files.add(f"{stem}.expected.bin", call.expected)
    if revision > 1:  # the first revision's bounds follow from `tolerance` alone
        case["grade"] = call.grade
    classes = {precision: Accuracy(precision, revision=revision) for precision in PRECISIONS}
    case["tolerance"] = {name: applied_tolerance(weight, x, call.grade, each) for name, each in classes.items()}
    case["bounds"] = {name: files.add(f"{stem}.bounds-{name}.bin", call.bounds(each)) for name, each in classes.items()}
    return case


def _loader_entries(name: str, bundled: list[str], contract: Contract, revision: int, files: Files) -> Iterator[Json]:
    """A file that mixes two formats is left out unless the bundle has both, and so describes them."""
    format = contract.formats.get(name)
    if format is None or format.ggml_type is None:
        return
    for file in loader_files(format, Scope("quick", accuracy=Accuracy(revision=revision))):
        if math.prod(file.shape) > _LARGEST_LOADER_TENSOR or (file.neighbour_format or name) not in bundled:
            continue
        tensors, stem = file.tensors(contract), f"{name}/gguf/{file.name.replace('/', '-')}"
        contents, offsets = file_contents(file, tensors)
        path = files.add(f"{stem}.gguf", contents)
        entries = [
            {
                "name": tensor.name,
                "format": tensor.weight.format,
                "shape": list(tensor.shape),
                "offset": offsets[tensor.name],
                "decoded": files.add(f"{stem}.{tensor.name}.decoded.bin", tensor.weight.decode()),
            }
            for tensor in tensors
        ]
        yield {"path": path, "purpose": file.purpose, "tensors": entries}

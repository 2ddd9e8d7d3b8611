"""Check a bundle: its files against the manifest, its values against its bytes, its bytes against the contract."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array
from ..formats.layout import ROW_MAJOR
from ..spec.contract import Contract, builtin_contract
from ..spec.parsing import Json
from ..suite.accuracy import Accuracy
from ..suite.calls import Call, call_for
from ..suite.probes import Probe
from ..suite.revisions import NEWEST_REVISION
from ..suite.tolerance import EXPONENTS, applied_tolerance, first_bounds
from ..weight import PackedWeight
from .building import generated_digests
from .bundle import Bundle, case_inputs
from .catalogue import catalogue, tolerances
from .changes import Bump, definition_changes, tighter_tolerances
from .files import Files, raw, tensor_listing
from .operations import operation_entries, operation_paths
from .releases import formats_of, version_number


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    regenerated: bool = False  # whether the installed contract could also vouch for the inputs


def verify(bundle: Bundle) -> Verification:
    damage = bundle.damage()
    problems = [*damage, *(f"{name} is a stray: the manifest does not list it" for name in bundle.strays())]
    problems += bundle.mislabelling()
    if damage:
        return Verification(problems)
    for case in bundle.cases.values():
        try:
            problems += [f"{case['id']}: {each}" for each in case_problems(bundle, case, bundle.inputs(case))]
        except ValueError as error:  # also from `gguf`, when the contract inside misdescribes a codebook format
            problems.append(f"{case['id']}: {error}")
    for file in bundle.manifest.get("loader_files", ()):
        problems += _loader_problems(bundle, file)
    base = bundle.contract.base or bundle.contract
    if problems or "failure" in bundle.manifest or not _is_known(base, bundle.revision):
        return Verification(problems)
    return Verification(list(_departures(bundle, base)), regenerated=True)


def case_problems(bundle: Bundle, case: Json, call: Call) -> Iterator[str]:
    """Recompute each of a case's files from its canonical bytes and activations."""
    weight, x = call.weight, call.x
    # Sizes first, so that nothing larger than a file is ever computed.
    results = weight.shape if x is None else (len(x), weight.shape[0])
    bundle.check_size(case["decoded"], "<f4", weight.shape)
    for path in filter(None, [case.get("expected"), *case.get("bounds", {}).values()]):
        bundle.check_size(path, "<f8", results)
    for layout, path in case["layouts"].items():
        yield from _compare(bundle, path, weight.to_layout(layout).data, f"the weight in {layout}")
        if case.get("tensors", {}).get(layout, []) != tensor_listing(weight.to_layout(layout)):
            yield f"`tensors` does not list those of the weight in {layout}"
    yield from _compare(bundle, case["decoded"], weight.decode(), "what the weight decodes to")
    if "expected" in case:
        yield from _compare(bundle, case["expected"], call.expected, "the product of the activations and the weight")
    for precision, path in case.get("bounds", {}).items():
        t = case["tolerance"][precision]
        if bundle.revision == 1:
            computed = first_bounds(weight, x, t, precision == "f16")
        elif _has_these_tolerances(bundle) and case.get("grade") in EXPONENTS:
            computed = replace(call, grade=case["grade"]).bounds(Accuracy(precision, revision=bundle.revision))
        else:
            continue
        yield from _compare(bundle, path, computed, f"the bounds for t = {t:.3g}")


def _has_these_tolerances(bundle: Bundle) -> bool:
    """Whether the installed release can work out the bundle's bounds. Another may have a newer or a looser rule."""
    return bundle.revision <= NEWEST_REVISION and bundle.manifest["tolerances"] == tolerances(bundle.revision)


def _compare(bundle: Bundle, path: str, computed: Array, meaning: str) -> Iterator[str]:
    stored = bundle.array(path, raw(computed).dtype.str, computed.shape)
    if not np.array_equal(stored, computed, equal_nan=True):
        wrong = np.flatnonzero(stored != computed)
        yield f"{path} is not {meaning}: {len(wrong)} of {stored.size} items differ, the first at {wrong[0]}"


def _loader_problems(bundle: Bundle, file: Json) -> Iterator[str]:
    data = bundle.read(file["path"])
    for tensor in file["tensors"]:
        try:
            rows = (math.prod(tensor["shape"][:-1]), math.prod(tensor["shape"][-1:]))
            held = data[tensor["offset"] :][: bundle.contract.format(tensor["format"]).size(rows)]
            values = PackedWeight(tensor["format"], ROW_MAJOR, rows, held, contract=bundle.contract).decode()
            yield from _compare(bundle, tensor["decoded"], values, f"what {file['path']} holds")
        except ValueError as error:
            yield f"{file['path']}: {error}"


def _is_known(base: Contract, revision: int) -> bool:
    """Whether the installed release can stand for this one: within a major version, it generates all older cases."""
    installed, theirs = version_number(builtin_contract().version), version_number(base.version)
    return (
        base.name == builtin_contract().name
        and theirs[0] == installed[0]
        and theirs <= installed
        and revision <= NEWEST_REVISION
    )


def _departures(bundle: Bundle, base: Contract) -> Iterator[str]:
    """A bundle must be what its contract version and suite revision generate, large cases included."""
    claim = f"{base.name} {base.version}"
    changes = definition_changes(base, builtin_contract(), [*base.formats, *base.tensor_examples])
    if broken := [change for change in changes if change.bump is Bump.MAJOR]:
        yield from (f"the contract inside is not {claim}: in that, {change.text}" for change in broken)
        return
    for name in tighter_tolerances(bundle.manifest["tolerances"], tolerances(bundle.revision)):
        yield f"the tolerance is looser for {name} than suite revision {bundle.revision} allows"
    listed = {name: case_inputs(case, bundle.files) for name, case in bundle.cases.items()}
    listed |= bundle.manifest["large_cases"]
    formats = [bundle.contract.format(name) for name in formats_of(listed) if bundle.contract.knows(name)]
    probes = [probe for format in formats for probe in catalogue(bundle.contract, format, bundle.revision)]
    generated = generated_digests(probes, bundle.contract)
    for name in {**generated, **listed}:
        if name not in listed:
            yield f"{name}: the bundle lacks this case of {claim}"
        elif name not in generated:
            yield f"{name}: {claim} has no such case"
        elif generated[name] != listed[name]:
            yield f"{name}: its inputs are not those that {claim} generates"
    for probe in probes:
        if probe.id in bundle.cases and generated[probe.id] == listed[probe.id]:
            yield from _looser_bounds(bundle, probe)
    yield from operation_problems(bundle, [format.name for format in formats])


def operation_problems(bundle: Bundle, formats: list[str]) -> Iterator[str]:
    """Where its lookups, experts, shards and fusions are not those that the installed release generates."""
    files, held = Files(), {entry["id"]: entry for entry in bundle.manifest.get("operation_cases", ())}
    made = {entry["id"]: entry for entry in operation_entries(bundle.contract, formats, bundle.revision, files)}
    for name in sorted(held.keys() - made.keys()):
        if held[name]["format"] in formats:
            yield f"{name}: suite revision {bundle.revision} has no such case"
    for name, entry in made.items():
        if name not in held:
            yield f"{name}: the bundle lacks this case"
        elif _without_paths(held[name]) != _without_paths(entry):
            yield f"{name}: its shapes or settings are not those of suite revision {bundle.revision}"
        else:
            for (path, is_bounds), (own, _) in zip(operation_paths(held[name]), operation_paths(entry), strict=True):
                found, right = bundle.read(path), files.data[own]
                is_tighter = (
                    is_bounds and len(found) == len(right) and (np.frombuffer(found) <= np.frombuffer(right)).all()
                )
                if found != right and not is_tighter:
                    yield f"{name}: {path} is not what suite revision {bundle.revision} generates"


def _without_paths(value: object) -> object:
    """And without purposes: either may change from one release to the next."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items() if key != "purpose"}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return "" if isinstance(value, str) and value.endswith(".bin") else value


def _looser_bounds(bundle: Bundle, probe: Probe) -> Iterator[str]:
    """Whatever grade and tolerance the case claims. Tighter ones are from a release that had yet to correct them."""
    case = bundle.cases[probe.id]
    call = call_for(probe, bundle.inputs(case).weight)
    for precision, path in case.get("bounds", {}).items():
        accuracy = Accuracy(precision, revision=bundle.revision)
        allowed, t = call.bounds(accuracy), applied_tolerance(call.weight, call.x, call.grade, accuracy)
        if case["tolerance"][precision] > t or not (bundle.array(path, "<f8", allowed.shape) <= allowed).all():
            yield f"{probe.id}: its bounds for {precision} are looser than suite revision {bundle.revision} allows"

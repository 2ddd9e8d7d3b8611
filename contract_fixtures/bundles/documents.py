"""What manifests and release records share: their versions, the definitions that they use, digests, and their JSON."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from ..errors import ContractError
from ..spec.contract import Contract, builtin_contract, parse_contract
from ..spec.families import family_of
from ..spec.parsing import Json
from ..spec.schema import check_schema, parse_json
from .catalogue import covered_layouts, named_formats, own_layouts

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 1 << 24


def sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def inputs_digest(weight: str, activations: str | None) -> str:
    """One digest for a case, from those of its canonical weight and its activations."""
    return sha256((weight + (activations or "")).encode())


def new_document(
    kind: str, contract: Contract, revision: int, formats: Iterable[str], layouts: Iterable[str] = ()
) -> dict[str, Any]:
    """An engine's contract goes in whole. Of the built-in one, only what it, `formats` and `layouts` use."""
    document: dict[str, Any] = {f"{kind}_version": FORMAT_VERSION, "contract_version": contract.version}
    if revision > 1:  # so that release 0.1.0, which does not know the key, opens the first revision's
        document["suite_revision"] = revision
    used_layouts = {*layouts, *(layout.name for layout in covered_layouts(contract))}
    if contract.base is None:
        return document | {"contract": _narrowed(contract, set(formats), set(), used_layouts)}
    used_formats = {*formats, *named_formats(contract)} - contract.own_names("formats")
    base = _narrowed(contract.base, used_formats, _families_needed_by(contract), used_layouts - own_layouts(contract))
    return document | {"contract": contract.document, "base_contract": base}


def _families_needed_by(contract: Contract) -> set[str]:
    """Those that its own families are like, or that its own layouts hold."""
    names = [each["like"] for each in contract.document.get("families", {}).values() if "like" in each]
    names += [name for each in contract.document.get("tensor_layouts", {}).values() for name in each["families"]]
    return {name.upper() for name in names}


def _narrowed(contract: Contract, formats: set[str], families: set[str], layouts: set[str]) -> Json:
    def of_formats(table: Json) -> Json:
        return {name: entry for name, entry in table.items() if name in formats}

    built_in, kept = contract.document, {}
    for name, layout in built_in["layouts"].items():
        if name in layouts and "formats" not in layout:
            kept[name] = layout
        elif name in layouts and (tiles := of_formats(layout["formats"])):
            kept[name] = {**layout, "formats": tiles}
    narrowed = {key: value for key, value in built_in.items() if key not in ("families", "tensor_layouts")}
    narrowed |= {"formats": of_formats(built_in["formats"]), "layouts": kept}
    used = (family_of(name, contract.families) for name in formats - set(contract.formats))
    return narrowed | _of_families(built_in, families | {family.name for family in used if family}, layouts)


def _of_families(built_in: Json, names: set[str], layouts: set[str]) -> dict[str, Any]:
    """With none, there are no keys, so that a release that knows no families opens the document."""
    families = built_in.get("families", {})
    for name, family in reversed(families.items()):
        if name in names and "like" in family:
            names = names | {family["like"]}
    kept = {
        name: {**layout, "families": held}
        for name, layout in built_in.get("tensor_layouts", {}).items()
        if name in layouts and (held := [each for each in layout["families"] if each in names])
    }
    sections = {"families": {name: each for name, each in families.items() if name in names}, "tensor_layouts": kept}
    return {key: table for key, table in sections.items() if table}


def revision_of(document: Json) -> int:
    revision: int = document.get("suite_revision", 1)
    return revision


def parse_document(kind: str, data: bytes, where: str) -> tuple[Json, Contract]:
    """A checked "manifest" or "release", and the contract in it, which owes nothing to the installed one."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise ContractError(f"{where}: a {kind} may be at most {MAX_DOCUMENT_BYTES:,} bytes")
    document = parse_json(data, where)
    stated = document.get(f"{kind}_version") if isinstance(document, dict) else None
    if isinstance(stated, int) and stated > FORMAT_VERSION:
        raise ContractError(
            f"{where}: {kind}_version {stated} is newer than the {FORMAT_VERSION} that this release reads; upgrade "
            "the package contract-fixtures"
        )
    check_schema(document, kind, where)
    base = _contract(document, "base_contract", None, where) if "base_contract" in document else None
    return document, _contract(document, "contract", base, where)


def _contract(document: Json, key: str, base: Contract | None, where: str) -> Contract:
    if base is None and document[key] == builtin_contract().document:  # checking it again is most of the cost
        return builtin_contract()
    return parse_contract(document[key], base, f"{where}: {key}")


def render(document: Json) -> bytes:
    """JSON with a line for each case or file: compact, and readable in a diff."""

    def entry(value: Any) -> str:
        if isinstance(value, dict) and value:
            return (
                "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()) + "\n }"
            )
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"
        return json.dumps(value)

    return (
        "{\n" + ",\n".join(f" {json.dumps(key)}: {entry(each)}" for key, each in document.items()) + "\n}\n"
    ).encode()

"""What manifests and release records share: a format version, the contract itself, digests, and their JSON."""

import hashlib
import json
from typing import Any

from ..errors import ContractError
from ..spec.contract import Contract, builtin_contract, parse_contract
from ..spec.parsing import Json
from ..spec.schema import check_schema, parse_json

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 1 << 24


def sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def inputs_digest(weight: str, activations: str | None) -> str:
    """One digest for a case, from those of its canonical weight and its activations."""
    return sha256((weight + (activations or "")).encode())


def new_document(kind: str, contract: Contract, version: str) -> dict[str, Any]:
    base = {"base_contract": contract.base.document} if contract.base else {}
    return {f"{kind}_version": FORMAT_VERSION, "contract_version": version, "contract": contract.document, **base}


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

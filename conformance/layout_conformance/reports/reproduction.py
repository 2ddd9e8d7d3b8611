"""One failure in bundle form: what the subject was given, what was expected and what came back."""

import math
import re
import shutil
from pathlib import Path
from typing import Any

from contract_fixtures import ContractError
from contract_fixtures.bundles.building import weight_entry
from contract_fixtures.bundles.bundle import MAX_FILE_BYTES, check_target, write_bundle
from contract_fixtures.bundles.documents import new_document, sha256
from contract_fixtures.bundles.files import Files
from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite.calls import Call

from ..diagnosis.faults import diagnosis_json
from ..running.trial.case import Case, Evidence, Verdict

_NAME_LENGTH = 80


def _evidence_of(case: Case, verdict: Verdict) -> Evidence | None:
    if verdict.outcome in ("passed", "skipped"):
        return None
    if gather := verdict.evidence or case.evidence:
        return gather()
    if case.given is None:
        return None
    return Evidence({f"input{index}.bin": array for index, array in enumerate(case.given())})


def write_reproduction(folder: Path, case: Case, verdict: Verdict, contract: Contract, revision: int) -> Path | None:
    """Each case has a folder of its own, so workers never meet, and a second run replaces or removes the first's."""
    evidence = _evidence_of(case, verdict)
    if evidence is None:
        _remove_reproduction(folder, case)
        return None
    files, call = Files(), evidence.call
    arrays = {name: array for name, array in evidence.arrays.items() if array is not None}
    decoded_bytes = 4 * math.prod(call.weight.shape) if call else 0
    if max([decoded_bytes, *(array.nbytes for array in arrays.values())]) > MAX_FILE_BYTES:
        raise ContractError(f"its values would pass the limit of {MAX_FILE_BYTES:,} bytes for a file")
    cases = [_case_entry(case, call, files)] if call else []
    failure = {
        "case": case.id,
        "outcome": verdict.outcome,
        "message": verdict.message,
        "diagnosis": diagnosis_json(verdict.diagnosis),
        "layout": evidence.layout,
        "arrays": {Path(name).stem: files.described(f"failure/{name}", array) for name, array in arrays.items()},
    }
    manifest = new_document(
        "manifest", contract, revision, [case.format, *(each["format"] for each in cases)], [evidence.layout]
    )
    manifest |= {"failure": failure, "cases": cases, "files": files.listing()}
    write_bundle(_folder_of(folder, case), manifest, files.data)
    return _folder_of(folder, case)


def _case_entry(case: Case, call: Call, files: Files) -> dict[str, Any]:
    entry = {"id": case.id, "purpose": case.purpose, **weight_entry(call.weight, f"{case.format}/weight", files)}
    if call.x is not None:
        entry["activations"] = files.add(f"{case.format}/activations.bin", call.x.astype("<f4"))
        entry["calls"] = list(call.batches or [len(call.x)])
    return entry


def _remove_reproduction(folder: Path, case: Case) -> None:
    """That of an earlier run, unless other files have been put into it."""
    target = _folder_of(folder, case)
    if target.is_dir():
        check_target(target)
        shutil.rmtree(target)


def _folder_of(folder: Path, case: Case) -> Path:
    # An id may hold a tensor's name, which is anyone's text. The digest keeps apart ids that read alike.
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", case.id).strip("-")[:_NAME_LENGTH]
    return folder / f"{readable}-{sha256(ascii(case.id).encode())[:10]}".lstrip("-")

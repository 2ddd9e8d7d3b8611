"""One failure in bundle form: what the subject was given, what was expected and what came back."""

import math
import re
import shutil
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.bundles.building import Files, weight_entry
from contract_fixtures.bundles.bundle import MAX_FILE_BYTES, check_target, write_bundle
from contract_fixtures.bundles.documents import new_document, sha256
from contract_fixtures.spec.contract import Contract

from ..diagnosis.faults import diagnosis_json
from ..trial.case import Case, Verdict

_NAME_LENGTH = 80


def write_reproduction(folder: Path, case: Case, verdict: Verdict, contract: Contract, revision: int) -> Path:
    """Each case has a folder of its own, so workers never meet, and a second run replaces the first's."""
    trial, files = verdict.trial, Files()
    assert trial is not None
    inputs = trial.inputs
    if max(4 * math.prod(inputs.weight.shape), 8 * trial.found.size) > MAX_FILE_BYTES:
        raise ContractError(f"its values would pass the limit of {MAX_FILE_BYTES:,} bytes for a file")
    stem = f"{inputs.weight.format}/weight"
    entry = {"id": case.id, "purpose": case.purpose, **weight_entry(inputs.weight, stem, files)}
    if inputs.x is not None:
        entry["activations"] = files.add(f"{inputs.weight.format}/activations.bin", inputs.x.astype("<f4"))
        entry["calls"] = list(inputs.calls or [len(inputs.x)])
    arrays = {
        "given": trial.given.data,
        "expected": trial.answer.expected,
        "actual": trial.found,
        "bounds": trial.answer.allowed,
    }
    failure = {
        "case": case.id,
        "outcome": verdict.outcome,
        "message": verdict.message,
        "diagnosis": diagnosis_json(verdict.diagnosis),
        "layout": trial.given.layout,
        "arrays": {
            name: {"path": files.add(f"failure/{name}.bin", array), "dtype": array.dtype.name, "shape": [*array.shape]}
            for name, array in arrays.items()
            if array is not None
        },
    }
    manifest = new_document("manifest", contract, revision, [inputs.weight.format], [trial.given.layout])
    manifest |= {"failure": failure, "cases": [entry], "files": files.listing()}
    write_bundle(_folder_of(folder, case), manifest, files.data)
    return _folder_of(folder, case)


def remove_reproduction(folder: Path, case: Case) -> None:
    """That of an earlier run, unless other files have been put into it."""
    target = _folder_of(folder, case)
    if target.is_dir():
        check_target(target)
        shutil.rmtree(target)


def _folder_of(folder: Path, case: Case) -> Path:
    # An id may hold a tensor's name, which is anyone's text. The digest keeps apart ids that read alike.
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", case.id).strip("-")[:_NAME_LENGTH]
    return folder / f"{readable}-{sha256(ascii(case.id).encode())[:10]}".lstrip("-")

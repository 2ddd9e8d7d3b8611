"""A release: one version of a contract, with short digests of its bundle. It is what the gate compares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..spec.contract import Contract
from ..spec.parsing import Json
from .bundle import case_inputs
from .documents import new_document, parse_document, render, revision_of, sha256

# 48 bits notice any accident, and keep a record of thousands of cases small.
DIGEST_LENGTH = 12


@dataclass(frozen=True, eq=False)
class Release:
    version: str
    contract: Contract
    tolerances: Mapping[str, float]
    # By id. Every case has "inputs"; a stored one also has "layouts", "values", "bounds" and "tolerance".
    cases: Mapping[str, Json]
    revision: int  # of the suite

    @property
    def number(self) -> tuple[int, ...]:
        return version_number(self.version)

    def __str__(self) -> str:
        return f"{self.contract.name} {self.version}"


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def formats_of(case_ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("/")[0] for name in case_ids))


def release_of(manifest: Json, contract: Contract) -> Release:
    """Purposes, paths and GGUF files are left out: they may change without a bump."""
    files = {file["path"]: file for file in manifest["files"]}

    def digest(paths: Iterable[str], *labels: object) -> str:
        words = [*(files[path]["sha256"] for path in paths), *map(str, labels)]
        return sha256(" ".join(words).encode())[:DIGEST_LENGTH]

    cases: dict[str, Json] = {}
    for case in manifest["cases"]:
        precisions = sorted(case["tolerance"])
        values = [case[key] for key in ("decoded", "expected") if key in case]
        cases[case["id"]] = {
            "inputs": case_inputs(case, files)[:DIGEST_LENGTH],
            "layouts": {name: files[path]["sha256"][:DIGEST_LENGTH] for name, path in case["layouts"].items()},
            "values": digest(values, case["format"], *case["shape"], *case.get("calls", ())),
            "bounds": {precision: digest([case["bounds"][precision]]) for precision in precisions},
            "tolerance": {precision: case["tolerance"][precision] for precision in precisions},
        }
    cases |= {name: {"inputs": call[:DIGEST_LENGTH]} for name, call in manifest["large_cases"].items()}
    return Release(manifest["contract_version"], contract, manifest["tolerances"], cases, revision_of(manifest))


def parse_release(data: bytes, where: str) -> Release:
    document, contract = parse_document("release", data, where)
    large = {name: {"inputs": call} for name, call in document["large_cases"].items()}
    return Release(
        document["contract_version"], contract, document["tolerances"], document["cases"] | large, revision_of(document)
    )


def render_release(release: Release) -> bytes:
    document: dict[str, Any] = new_document("release", release.contract, release.revision, formats_of(release.cases))
    document["tolerances"] = dict(release.tolerances)
    document["cases"] = {name: case for name, case in release.cases.items() if "layouts" in case}
    document["large_cases"] = {name: case["inputs"] for name, case in release.cases.items() if "layouts" not in case}
    return render(document)

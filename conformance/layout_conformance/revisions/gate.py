"""Hold each suite revision to its record, `suite-N.json`.

A record may gain the cases of a new format or role, and a looser bound. Nothing else in it ever changes.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from contract_fixtures.atomic import write_file
from contract_fixtures.bundles.catalogue import released_formats
from contract_fixtures.bundles.documents import render
from contract_fixtures.bundles.gate import Ruling
from contract_fixtures.bundles.record_files import RecordFiles, folder_files, git_files
from contract_fixtures.errors import first_few
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.parsing import Json
from contract_fixtures.spec.schema import check_schema, parse_json
from contract_fixtures.suite.revisions import NEWEST_REVISION

from .survey import Surveyor

_NAME = re.compile(r"suite-([1-9][0-9]*)\.json")
_NOISE = 0.001  # in a mean log2, from rounding it and from the platform's logarithm
_SHOWN = 6


@dataclass(frozen=True)
class RevisionGate:
    folder: Path
    today: Mapping[int, Json]  # by revision: what its record would be
    moved_cases: list[str]

    @classmethod
    def survey(cls, contract: Contract, folder: Path) -> "RevisionGate":
        surveyor, revisions = Surveyor(contract, released_formats(contract)), range(1, NEWEST_REVISION + 1)
        moved = [
            f"{case} is no longer at the level {level}"
            for older, newer in pairwise(map(surveyor.levels, revisions))
            for case, level in older.items()
            if newer.get(case) != level
        ]
        return cls(folder, {revision: surveyor.record(revision) for revision in revisions}, moved)

    def admit(self, ref: str | None = None) -> list[Ruling]:
        """Whether today's revisions may be recorded."""
        places = {"as recorded": folder_files(self.folder)}
        if ref:  # a change can rewrite the records in its own tree, but not those at a tag
            places[f"at {ref}"] = git_files(self.folder, ref)
        rulings = [
            _ruling(f"suite revision {revision} {place}", _breaches(recorded, self.today.get(revision)))
            for place, files in places.items()
            for revision, recorded in _records(files).items()
        ]
        if self.moved_cases:
            rulings.append(_ruling("the levels of cases", self.moved_cases))
        return rulings

    def check(self, ref: str | None = None) -> list[Ruling]:
        """And whether they have been."""
        rulings = self.admit(ref)
        if all(ruling.holds for ruling in rulings):
            advice = "run `layout-conformance bundle release`, and commit the file"
            for revision in self._unrecorded():
                rulings.append(Ruling(False, f"refused: {self._path(revision)} is missing or out of date; {advice}"))
        return rulings

    def record(self) -> list[Path]:
        """Write the records of admitted revisions that are new, or have gained something."""
        revisions = self._unrecorded()
        for revision in revisions:
            write_file(self._path(revision), render(self.today[revision]))
        return [self._path(revision) for revision in revisions]

    def _path(self, revision: int) -> Path:
        return self.folder / f"suite-{revision}.json"

    def _unrecorded(self) -> list[int]:
        records = _records(folder_files(self.folder))
        return [revision for revision, today in self.today.items() if _breaches(today, records.get(revision))]


def _records(files: RecordFiles) -> dict[int, Json]:
    records = {}
    for name, read in sorted(files.items()):
        if match := _NAME.fullmatch(name):
            records[int(match[1])] = parse_json(read(), name)
            check_schema(records[int(match[1])], "suite", name)
    return records


def _breaches(old: Json, new: Json | None) -> list[str]:
    """What `old` promises and `new` does not keep."""
    if new is None:
        return ["it is gone"]
    found = [
        f"the cases or inputs of {group} changed ({part})"
        for group, parts in old["cases"].items()
        for part, digest in parts.items()
        if new["cases"].get(group, {}).get(part) != digest
    ]
    for sample, sizes in old["bounds"].items():
        for label, size in sizes.items():
            now = new["bounds"].get(sample, {}).get(label, -math.inf)
            if now < size - _NOISE:
                found.append(f"the bound of {sample} for {label} is tighter: {2 ** (now - size):.3g} times what it was")
    return found


def _ruling(title: str, breaches: list[str]) -> Ruling:
    if not breaches:
        return Ruling(True, f"ok: {title} is kept")
    verdict = "refused: pinned runs would change. Undo this, and add the case or tolerance in a new suite revision"
    return Ruling(False, "\n".join([title, *(f"  {line}" for line in first_few(breaches, _SHOWN)), verdict]))

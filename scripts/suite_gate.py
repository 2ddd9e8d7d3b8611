"""Hold each suite revision to its record, `releases/suite-N.json`.

`check` fails if today's cases, inputs or bounds differ from the records. `record` writes the records that are new or
have gained something: the cases of a new format or role, or a looser bound. Nothing else in a record ever changes.
"""

import argparse
import math
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from suite_survey import Surveyor

from contract_fixtures import load_contract
from contract_fixtures.atomic import write_file
from contract_fixtures.bundles.catalogue import released_formats
from contract_fixtures.bundles.documents import render
from contract_fixtures.bundles.gate import Ruling
from contract_fixtures.bundles.record_files import RecordFiles, folder_files, git_files
from contract_fixtures.errors import ContractError, first_few
from contract_fixtures.spec.parsing import Json
from contract_fixtures.spec.schema import check_schema, parse_json
from contract_fixtures.suite.revisions import NEWEST_REVISION

RELEASES = Path(__file__).parents[1] / "releases"

_NAME = re.compile(r"suite-([1-9][0-9]*)\.json")
_NOISE = 0.001  # in a mean log2, from rounding it and from the platform's logarithm
_SHOWN = 6


@dataclass(frozen=True)
class RevisionGate:
    folder: Path
    only: Collection[str]  # the formats that are compared. With none, all are.
    today: Mapping[int, Json]  # by revision: what its record would be
    moved_cases: list[str]

    @classmethod
    def survey(cls, folder: Path, only: Collection[str] = ()) -> "RevisionGate":
        contract = load_contract()
        formats = [contract.format(name).name for name in only]
        surveyor = Surveyor(contract, formats or released_formats(contract))
        revisions = range(1, NEWEST_REVISION + 1)
        moved = [
            f"{case} is no longer at the level {level}"
            for older, newer in pairwise(map(surveyor.levels, revisions))
            for case, level in older.items()
            if newer.get(case) != level
        ]
        return cls(folder, formats, {revision: surveyor.record(revision) for revision in revisions}, moved)

    def admit(self, ref: str | None = None) -> list[Ruling]:
        """Whether today's revisions may be recorded."""
        places = {"as recorded": folder_files(self.folder)}
        if ref:  # a change can rewrite the records in its own tree, but not those at a tag
            places[f"at {ref}"] = git_files(self.folder, ref)
        rulings = [
            _ruling(f"suite revision {revision} {place}", _breaches(self._compared(recorded), self.today.get(revision)))
            for place, files in places.items()
            for revision, recorded in _records(files).items()
        ]
        if self.moved_cases:
            rulings.append(_ruling("the levels of cases", self.moved_cases))
        return rulings

    def check(self, ref: str | None = None) -> list[Ruling]:
        """Whether today's revisions may be recorded, and have been."""
        rulings = self.admit(ref)
        if all(ruling.holds for ruling in rulings):
            advice = "run `python scripts/suite_gate.py record`, and commit the file"
            for revision in self._unrecorded():
                rulings.append(Ruling(False, f"refused: {self._path(revision)} is missing or out of date; {advice}"))
        return rulings

    def record(self) -> list[Path]:
        """Write the records of admitted revisions that are new, or have gained something."""
        revisions = self._unrecorded()
        for revision in revisions:
            write_file(self._path(revision), render(self.today[revision]))
        return [self._path(revision) for revision in revisions]

    def _compared(self, record: Json) -> Json:
        """The part of a record that is about the chosen formats."""
        if not self.only:
            return record
        return {
            "cases": {name: parts for name, parts in record["cases"].items() if name.partition("/")[2] in self.only},
            "bounds": {name: sizes for name, sizes in record["bounds"].items() if name.partition("/")[0] in self.only},
        }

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


def main() -> int:
    """The exit status: 1 for a refusal, and 2 if nothing could be checked."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "record"])
    parser.add_argument("--against", metavar="REF", help="also judge by the records at this git tag or commit")
    parser.add_argument("--releases", type=Path, default=RELEASES, metavar="DIR", help="the folder of the records")
    parser.add_argument("--formats", metavar="A,B", help="check only these; all of them take minutes")
    options = parser.parse_args()
    if options.formats and options.action == "record":
        parser.error("a record holds every format, so --formats is only for `check`")
    try:
        gate = RevisionGate.survey(options.releases, options.formats.split(",") if options.formats else ())
        rulings = gate.check(options.against) if options.action == "check" else gate.admit(options.against)
    except ContractError as error:
        parser.error(str(error))
    for ruling in rulings:
        print(ruling.text)
    if not all(ruling.holds for ruling in rulings):
        return 1
    if options.action == "record":
        for path in gate.record():
            print(f"recorded the suite in {path}; commit it")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The release gate: a version must make the bump that its changes require, and a released one never changes."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ..atomic import write_file
from ..errors import ContractError
from ..spec.parsing import Json
from ..spec.schema import parse_json
from ..suite.revisions import NEWEST_REVISION
from .changes import Bump, Change, changes
from .record_files import RecordFiles, folder_files, git_files
from .releases import Release, parse_release, render_release, version_number

_RECORD_NAME = re.compile(r"([0-9]+\.[0-9]+\.[0-9]+)\.json")

# By version, oldest first. A record is parsed only if it is needed.
Records = Mapping[str, Callable[[], Release]]


@dataclass(frozen=True)
class Ruling:
    holds: bool
    text: str


def judge(old: Release, new: Release, origin: str = "") -> Ruling:
    """Whether `new` may follow `old`."""
    if old.contract.name != new.contract.name:
        hint = "; check --contract, and that the folder of releases holds one contract's records" if origin else ""
        raise ContractError(
            f"{old}{origin} and {new} are different contracts, so their versions cannot be compared{hint}"
        )
    found = changes(old, new)
    required = max((change.bump for change in found), default=Bump.NONE)
    major, minor, _ = old.number
    least = {Bump.NONE: old.version, Bump.MINOR: f"{major}.{minor + 1}.0", Bump.MAJOR: f"{major + 1}.0.0"}[required]
    holds = new.number >= version_number(least)
    if new.number < old.number:
        verdict = f"refused: the version goes backwards; it must be {least} or later"
    elif required is Bump.NONE:
        verdict = "ok: no bump is required"
    elif holds:
        verdict = f"ok: this requires a {required.name.lower()} bump, and {new.version} makes it"
    else:
        verdict = (
            f"refused: this requires a {required.name.lower()} bump (rule 6), to {least}; {new.version} is not one"
        )
    lines = [
        f"{old}{origin} -> {new.version}",
        *([_line(change) for change in found] or ["  nothing changed"]),
        verdict,
    ]
    return Ruling(holds, "\n".join(lines))


def _line(change: Change) -> str:
    return f"  {change.bump.name.lower():5}  {change.text}"


def check(today: Release, folder: Path, ref: str | None = None) -> list[Ruling]:
    """Whether today's bytes are the release that they claim to be, and that release was rightly numbered."""
    rulings = admit(today, folder, ref)
    if today.version not in folder_records(folder) and all(ruling.holds for ruling in rulings):
        advice = "run `layout-conformance bundle release` with the same options, and commit the file"
        rulings.append(Ruling(False, f"refused: {folder} has no record of {today}; {advice}"))
    return rulings


def admit(today: Release, folder: Path, ref: str | None = None) -> list[Ruling]:
    """Whether today's bytes may be released under their version."""
    records = folder_records(folder)
    rulings = _against_records(today, records)
    return rulings if ref is None else rulings + _against_git(today, records, git_records(folder, ref), ref)


def revision_to_compare(version: str, folder: Path) -> int:
    """A released version is checked, and bundled again, in the suite revision of its record."""
    records = folder_records(folder)
    return min(records[version]().revision, NEWEST_REVISION) if version in records else NEWEST_REVISION


def record(today: Release, folder: Path) -> Path | None:
    """Write the record of an admitted release. One that exists is left as it is."""
    path = folder / f"{today.version}.json"
    if path.exists():
        return None
    write_file(path, render_release(today))
    return path


def _against_records(today: Release, records: Records) -> list[Ruling]:
    """Against every release, since any record may be handmade. Of the older ones, only a refusal is worth showing."""
    versions = list(records)
    shown = versions[-2:] if versions[-1:] == [today.version] else versions[-1:]
    rulings = {version: judge(records[version](), today, " as released") for version in versions}
    refusing = [version for version in versions if version not in shown and not rulings[version].holds]
    if not all(rulings[version].holds for version in shown):
        refusing = []
    return [rulings[version] for version in (*refusing[-1:], *shown)]


def _against_git(today: Release, records: Records, committed: Records, ref: str) -> list[Ruling]:
    """A hotfix can rewrite the records in its own tree, but not those at a tag."""
    rulings = [judge(committed[list(committed)[-1]](), today, f" at {ref}")]
    for version, load in committed.items():
        if version not in records:
            rulings.append(Ruling(False, f"refused: the record of {version} at {ref} has been deleted; restore it"))
        elif any(change.bump for change in changes(load(), records[version]())):
            rulings.append(Ruling(False, f"refused: the record of {version} at {ref} has been rewritten; restore it"))
    return rulings


def _records(files: RecordFiles, where: str) -> Records:
    def load(version: str) -> Release:
        release = parse_release(files[f"{version}.json"](), f"{where}/{version}.json")
        if release.version != version:
            raise ContractError(f"{where}/{version}.json: this is the record of {release.version}, under another name")
        return release

    return {version: cache(partial(load, version)) for version in _versions(files)}


def _versions(files: RecordFiles) -> list[str]:
    return sorted((match[1] for match in map(_RECORD_NAME.fullmatch, files) if match), key=version_number)


def recorded_contract(folder: Path) -> Json | None:
    """The contract in the newest record, unchecked. None unless this is a folder of records."""
    with suppress(OSError, ContractError):
        files = folder_files(folder)
        for version in reversed(_versions(files)):
            match parse_json(files[f"{version}.json"](), version):
                case {"release_version": _, "contract": {"name": str()} as document}:
                    return dict(document)
    return None


def folder_records(folder: Path) -> Records:
    return _records(folder_files(folder), str(folder))


def git_records(folder: Path, ref: str) -> Records:
    records = _records(git_files(folder, ref), f"{ref}:{folder.name}")
    if not records:
        raise ContractError(f"{folder} holds no release record at {ref}, so there is nothing to check against")
    return records

"""The release gate: a version must make the bump that its changes require, and a released one never changes."""

import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..atomic import write_file
from ..errors import ContractError
from .changes import Bump, Change, changes
from .documents import MAX_DOCUMENT_BYTES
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


def record(today: Release, folder: Path) -> Path | None:
    """Write the record of an admitted release. One that exists is left as it is."""
    path = folder / f"{today.version}.json"
    if path.exists():
        return None
    write_file(path, render_release(today))
    return path


def _against_records(today: Release, records: Records) -> list[Ruling]:
    """Against the newest release and, if today claims to be that one, the one before: its record may be handmade."""
    versions = list(records)[-2 if list(records)[-1:] == [today.version] else -1 :]
    return [judge(records[version](), today, " as released") for version in versions]


def _against_git(today: Release, records: Records, committed: Records, ref: str) -> list[Ruling]:
    """A hotfix can rewrite the records in its own tree, but not those at a tag."""
    rulings = [judge(committed[list(committed)[-1]](), today, f" at {ref}")]
    for version, load in committed.items():
        if version not in records:
            rulings.append(Ruling(False, f"refused: the record of {version} at {ref} has been deleted; restore it"))
        elif any(change.bump for change in changes(load(), records[version]())):
            rulings.append(Ruling(False, f"refused: the record of {version} at {ref} has been rewritten; restore it"))
    return rulings


def _records(names: list[str], read: Callable[[str], bytes], where: str) -> Records:
    def load(version: str) -> Release:
        release = parse_release(read(f"{version}.json"), f"{where}/{version}.json")
        if release.version != version:
            raise ContractError(f"{where}/{version}.json: this is the record of {release.version}, under another name")
        return release

    versions = [match[1] for match in map(_RECORD_NAME.fullmatch, names) if match]
    return {version: partial(load, version) for version in sorted(versions, key=version_number)}


def folder_records(folder: Path) -> Records:
    def read(name: str) -> bytes:
        with (folder / name).open("rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)

    return _records([path.name for path in folder.iterdir()] if folder.exists() else [], read, str(folder))


def git_records(folder: Path, ref: str) -> Records:
    """The records that `folder` held at a tag, branch or commit."""
    folder = folder.resolve()
    start = next(each for each in (folder, *folder.parents) if each.is_dir())  # it may have been deleted since

    def git(problem: str, *arguments: str) -> bytes:
        try:
            done = subprocess.run(["git", *arguments], cwd=start, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError:
            raise ContractError(f"checking against {ref!r} needs git, which is not on the PATH") from None
        if done.returncode:
            raise ContractError(f"{problem} (git says: {done.stderr.decode(errors='replace').strip()})")
        return done.stdout

    unknown = f"{ref!r} is not a commit of a git repository at {start}; in a shallow clone, fetch it first"
    commit = git(unknown, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
    tree = f"{commit}:./{folder.relative_to(start).as_posix()}"
    absent = f"{folder} holds no release record at {ref}, so there is nothing to check against"
    names = git(absent, "ls-tree", "--full-tree", "--name-only", "-z", tree).decode(errors="replace").split("\0")
    records = _records(names, lambda name: git(absent, "cat-file", "blob", f"{tree}/{name}"), f"{ref}:{folder.name}")
    if not records:
        raise ContractError(absent)
    return records

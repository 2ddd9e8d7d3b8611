"""The files of a folder of records: as they are now, or as they were at a git tag."""

import subprocess
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ..errors import ContractError
from .documents import MAX_DOCUMENT_BYTES

# By name. A file is read only if it is needed.
RecordFiles = Mapping[str, Callable[[], bytes]]


def folder_files(folder: Path) -> RecordFiles:
    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)

    return {path.name: partial(read, path) for path in folder.iterdir()} if folder.exists() else {}


def git_files(folder: Path, ref: str) -> RecordFiles:
    """What `folder` held at a tag, branch or commit."""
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
    return {name: partial(git, absent, "cat-file", "blob", f"{tree}/{name}") for name in names}

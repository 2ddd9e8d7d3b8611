"""The one way to write a file or folder: it appears whole, or the target stays as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import ContractError


def check_replaceable(target: Path) -> None:
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ContractError(f"{target}: this is a device or a pipe, not a file, so it was not replaced")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write to, on the target's file system. If no error follows, that takes the target's place.

    A link is followed, and stays.
    """
    check_replaceable(target)
    target = Path(os.path.realpath(target))
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name[:40]}.", suffix=".tmp", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if target.exists():
            shutil.copymode(target, new)
        if new.is_dir() and target.exists():  # a folder cannot be renamed over another
            target.rename(old)
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)  # if this fails too, the only copy stays in the scratch folder
        shutil.rmtree(scratch, ignore_errors=True)


def write_file(target: Path, data: bytes) -> None:
    Path(os.path.realpath(target)).parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as new:
        new.write_bytes(data)

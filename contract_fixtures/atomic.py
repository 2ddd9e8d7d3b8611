"""The one way to write a file or folder: it appears whole, or the target stays as it was."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write to, on the target's file system. If no error follows, that takes the target's place."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name[:40]}.", suffix=".tmp", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if new.is_dir() and target.exists():  # a folder cannot be renamed over another
            target.rename(old)
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)  # if this fails too, the only copy stays in the scratch folder
        shutil.rmtree(scratch, ignore_errors=True)


def write_file(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as new:
        new.write_bytes(data)

"""A bundle's files on disk, in a folder or a zip archive: bounded reads, and writes that are all or nothing."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..atomic import replacing, write_file
from ..errors import ContractError

_SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_PLAIN_PATH = re.compile(rf"{_SEGMENT}(/{_SEGMENT})*")


def check_path(name: str, where: str) -> None:
    if not _PLAIN_PATH.fullmatch(name):
        raise ContractError(
            f"{where}: the path {name[:200]!r} may lead outside the bundle; a path is relative, and is made of names "
            "of letters, digits, '_', '.' and '-', joined by '/'"
        )


@dataclass(frozen=True)
class Folder:
    root: Path

    def names(self) -> set[str]:
        return {
            path.relative_to(self.root).as_posix()
            for path in self.root.rglob("*")
            if path.is_symlink() or not path.is_dir()
        }

    def read(self, name: str, limit: int) -> bytes | None:
        """At most one byte more than `limit`. None if there is no such file."""
        path = Path(os.path.realpath(self.root / name))
        if not path.is_relative_to(os.path.realpath(self.root)):
            raise ContractError(f"{self.root}: {name} is a link that leads outside the bundle")
        try:
            if not path.is_file():
                return None
            with path.open("rb") as file:
                return file.read(min(limit, path.stat().st_size) + 1)
        except OSError as error:
            raise ContractError(f"{self.root}: cannot read {name}: {error.strerror}") from None


@dataclass(frozen=True)
class Archive:
    root: Path
    archive: zipfile.ZipFile

    def names(self) -> set[str]:
        return {name for name in self.archive.namelist() if not name.endswith("/")}

    def read(self, name: str, limit: int) -> bytes | None:
        try:
            member = self.archive.getinfo(name)
        except KeyError:
            return None
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others ignore the limit
            raise ContractError(f"{self.root}: {name} is neither stored nor deflated")
        with _reading_zip(self.root), self.archive.open(member) as file:
            return file.read(limit + 1)


Store = Folder | Archive


@contextmanager
def _reading_zip(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ContractError(f"{path}: not a bundle's folder, nor a whole zip archive: {error}") from None


def open_store(path: Path, limit: int) -> Store:
    if path.is_dir():
        return Folder(path)
    if not path.is_file():
        raise ContractError(f"{path}: there is no such folder or zip archive")
    if path.stat().st_size > limit:
        raise ContractError(f"{path}: a bundle may be at most {limit:,} bytes")
    with _reading_zip(path):
        # In memory, so that no handle is left for anyone to close.
        archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    if len(set(archive.namelist())) < len(archive.namelist()):
        raise ContractError(f"{path}: the archive holds two files of one name")
    return Archive(path, archive)


def is_archive(target: Path) -> bool:
    return target.suffix.lower() == ".zip" and not target.is_dir()


def write_store(target: Path, files: Mapping[str, bytes]) -> None:
    """Replace whatever is at `target`. The caller has checked that nothing there is the user's."""
    as_archive, target = is_archive(target), Path(os.path.realpath(target))
    if as_archive:
        write_file(target, _zipped(files))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as new:
        for name, data in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """Uncompressed, because deflate's output differs between builds of zlib."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, files[name])
    return buffer.getvalue()

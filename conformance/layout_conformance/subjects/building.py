"""Run each `build` once in a run, however many subjects and xdist workers need it.

Two builds in one folder may write the same files. So a subject's build is run again if another's has run there since.
"""

import hashlib
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from .base import Unavailable
from .process import CannotRun, Process, ending, shown, working_folder
from .spec import SubjectSpec

BUILD_TIMEOUT = 3600.0
_OUTPUT_BYTES = 1 << 22


def build_key(spec: SubjectSpec) -> str:
    return repr((spec.build, working_folder(spec), sorted(spec.env.items())))


@dataclass
class BuildRecord:
    """The builds of one folder, by the digests of their keys."""

    last: str = ""
    failed: list[str] = field(default_factory=list)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class Builder:
    """`shared` is a folder that the processes of this run, and only they, have in common."""

    def __init__(self, shared: Path | None = None) -> None:
        self._shared = shared
        self._records: dict[str, BuildRecord] = {}  # by working folder, if no other process takes part

    @contextmanager
    def built(self, spec: SubjectSpec) -> Iterator[None]:
        """Inside, the last build in the subject's folder is its own, and no other can run there: so start it now.

        Raises Unavailable. Only the call that ran a failed build carries its output, so that it is shown once.
        """
        if spec.build is None:
            yield
            return
        key = _digest(build_key(spec))
        with self._record_of(working_folder(spec)) as record:
            if key in record.failed:
                raise Unavailable(f"was not run, because its build {shown(spec.build)} has failed")
            if record.last != key:
                record.last = key
                record.failed.append(key)
                _run(spec.build, spec)
                record.failed.remove(key)
            yield

    @contextmanager
    def _record_of(self, folder: Path) -> Iterator[BuildRecord]:
        name = f"layout-build-{_digest(str(folder))}"
        if self._shared is None:
            yield self._records.setdefault(name, BuildRecord())
            return
        path = self._shared / name
        with FileLock(path.with_suffix(".lock")):
            record = BuildRecord(**json.loads(path.read_bytes())) if path.exists() else BuildRecord()
            try:
                yield record
            finally:
                path.write_text(json.dumps(asdict(record)))


def _run(command: Sequence[str], spec: SubjectSpec) -> None:
    # A file, because a build daemon would keep a pipe open after the build has ended.
    with tempfile.TemporaryFile() as file:
        try:
            process = Process(command, spec, subprocess.DEVNULL, file, subprocess.STDOUT)
        except CannotRun as error:
            raise Unavailable(f"cannot be built: {error}") from None
        try:
            status = process.wait(BUILD_TIMEOUT)
        finally:
            process.end()
        if status == 0:
            return
        file.seek(0)
        output = file.read(_OUTPUT_BYTES).decode(errors="backslashreplace").replace("\r\n", "\n").rstrip()
        if file.read(1):
            output += f"\n[cut off after {_OUTPUT_BYTES:,} bytes]"
    how = f"had not ended after {BUILD_TIMEOUT:g} s" if status is None else ending(status)
    raise Unavailable(f"cannot be built: {shown(command)} {how} in {working_folder(spec)}\n{output}".rstrip())

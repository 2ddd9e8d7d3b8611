"""Run each `build` once in a run, however many subjects and xdist workers need it."""

import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from .base import Unavailable
from .process import CannotRun, Process, ending, shown, working_folder
from .spec import SubjectSpec

BUILD_TIMEOUT = 3600.0
_OUTPUT_BYTES = 1 << 22


def build_key(spec: SubjectSpec) -> str:
    return repr((spec.build, working_folder(spec), sorted(spec.env.items())))


class Builder:
    """`shared` is a folder that the processes of this run, and only they, have in common."""

    def __init__(self, shared: Path | None = None) -> None:
        self._shared = shared
        self._built: dict[str, bool] = {}

    def build(self, spec: SubjectSpec) -> None:
        """Raises Unavailable. Only the call that ran a failed build carries its output, so that it is shown once."""
        if spec.build is None:
            return
        key = build_key(spec)
        if key not in self._built:
            self._built[key] = False
            self._built[key] = self._build_once(key, spec.build, spec)
        if not self._built[key]:
            raise Unavailable(f"was not run, because its build {shown(spec.build)} has failed")

    def _build_once(self, key: str, command: Sequence[str], spec: SubjectSpec) -> bool:
        if self._shared is None:
            _run(command, spec)
            return True
        record = self._shared / f"layout-build-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        with FileLock(record.with_suffix(".lock")):
            if not record.exists():
                record.write_bytes(b"failed")
                _run(command, spec)
                record.write_bytes(b"built")
            return record.read_bytes() == b"built"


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

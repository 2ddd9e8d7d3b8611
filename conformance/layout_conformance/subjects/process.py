"""Start a program without a shell, and end it together with everything that it started."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from .spec import SubjectSpec

Pipe = int | IO[bytes]

# Leads the program's process group, and ends it when its input closes: that is, however the kit's process ends.
_WARDEN = "import os; os.read(0, 1); os.killpg(0, 9)"


class CannotRun(Exception):
    """The program did not start. The message says why."""


def working_folder(spec: SubjectSpec) -> Path:
    return (spec.folder / (spec.cwd or "")).absolute()


def shown(command: Sequence[str]) -> str:
    return f"`{shlex.join(command)}`"


def ending(status: int) -> str:
    """How a process ended, to follow its name."""
    if status >= 0:
        return f"exited with status {status if status < 256 else hex(status)}"  # Windows has codes such as 0xc0000005
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _locate(program: str, folder: Path, search_path: str | None) -> str:
    """As a shell in `folder` would. Left to Popen, Windows would start from the kit's own folder."""
    if Path(program).name == program:
        if found := shutil.which(program, path=search_path):
            return str(Path(found).absolute())
        hint = f"; for the file in {folder}, write './{program}'" if (folder / program).is_file() else ""
        if not hint and " " in program:
            hint = "; give each word as its own item of the list"
        raise CannotRun(f"{program!r} is not on the PATH{hint}")
    path = folder / program
    # Before Python 3.12, `which` tries Windows's suffixes only on a bare name.
    suffixes = os.environ.get("PATHEXT", ".EXE").split(os.pathsep) if sys.platform == "win32" else []
    for suffix in (*suffixes, ""):
        if found := shutil.which(f"{path}{suffix}"):
            return found
    raise CannotRun(f"{path} {'is not an executable file' if path.exists() else 'does not exist'}")


class Process:
    """Runs in the subject's `cwd` and `env`."""

    def __init__(self, command: Sequence[str], spec: SubjectSpec, stdin: Pipe, stdout: Pipe, stderr: Pipe):
        folder = working_folder(spec)
        environment = {**os.environ, **spec.env}
        program = _locate(command[0], folder, environment.get("PATH"))
        self._warden = None
        if os.name == "posix":
            warden = [sys.executable, "-I", "-S", "-c", _WARDEN]
            self._warden = subprocess.Popen(warden, stdin=subprocess.PIPE, process_group=0)
        try:
            self.popen = subprocess.Popen(
                [program, *command[1:]],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env=environment,
                process_group=self._warden.pid if self._warden else None,
            )
        except (OSError, ValueError) as error:
            self._end_group()
            raise CannotRun(f"{shown(command)}: {error}") from None

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if it is still running."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        return self.popen.returncode

    def end(self) -> None:
        """The group holds orphans, and the tree holds those that left the group. Windows has only the tree."""
        descendants = []
        if self.popen.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self.popen.pid).children(recursive=True)
            self.popen.kill()
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        self._end_group()
        self.popen.wait()

    def _end_group(self) -> None:
        warden = self._warden
        self._warden = None
        if warden:
            with suppress(ProcessLookupError, PermissionError):  # the group is already gone
                os.killpg(warden.pid, signal.SIGKILL)
            warden.communicate()

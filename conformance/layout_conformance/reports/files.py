"""The paths of reports: none outlives its run, and none takes the place of another file."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import ConfigError

# By suffix, what the start of every release's report holds.
_MARKS = {
    ".json": (b'"report_version"', b'"contract"'),
    ".html": (b"<title>Layout conformance: ",),
    ".md": (b"## Layout conformance: ",),
}
_START = 1 << 12


def clear_reports(paths: Sequence[Path]) -> None:
    """Delete the earlier reports there, and then refuse any path that holds something else."""
    problems = [f"--layout-report: {path} {problem}" for path in paths if (problem := _clear(path))]
    if problems:
        raise ConfigError(problems[0])


def _clear(path: Path) -> str | None:
    marks = _MARKS.get(path.suffix.lower())
    if marks is None or (path.exists() and not path.is_file()):
        return "must be a file whose name ends in .json, .html or .md"
    return clear_earlier(path, marks)


def clear_earlier(path: Path, marks: Sequence[bytes]) -> str | None:
    """Delete the file if it begins with all these marks. If a new one cannot go there, say why."""
    real = Path(os.path.realpath(path))  # a link stays, and is written through
    if real.exists() and not real.is_file():
        return "is not a file"
    try:
        if real.exists():
            with real.open("rb") as file:
                start = file.read(_START)
            if start and not all(mark in start for mark in marks):
                return "is not an earlier report, so it was not replaced; give the report another name"
            real.unlink(missing_ok=True)
        folder = next(each for each in real.parents if each.exists())
    except OSError as error:
        return f"cannot be replaced: {error.strerror}"
    return None if folder.is_dir() and os.access(folder, os.W_OK) else f"cannot be written in {folder}"

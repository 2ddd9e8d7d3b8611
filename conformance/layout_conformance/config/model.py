"""What a checked configuration holds, and what the command line adds."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from contract_fixtures.spec.contract import Contract

from ..subjects.spec import SubjectSpec


@dataclass(frozen=True)
class Config:
    path: Path
    contract: Contract  # the engine's, if the file names one
    subjects: Mapping[str, SubjectSpec]
    level: str = "standard"
    bundle: Path | None = None
    revision: int | None = None  # the key `suite`
    strict: bool = False
    warnings: tuple[str, ...] = ()


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Options:
    """What the command line adds to the config."""

    level: str | None = None
    bundle: Path | None = None
    fuzz: int = 0
    fuzz_seed: int = 0
    gguf: Path | None = None
    gguf_all: bool = False
    shared: Path | None = None  # a folder that the xdist workers of one run have in common
    progress: Callable[[str], None] = to_stderr  # is told of a long diagnosis

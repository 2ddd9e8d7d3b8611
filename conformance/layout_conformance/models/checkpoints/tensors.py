"""What a checkpoint's header says: its tensors, and where their bytes are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.arrays import Shape
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import ROW_MAJOR

MAX_TENSORS = 1 << 19
MAX_DIMENSIONS = 8
MAX_JSON_BYTES = 100_000_000  # the safetensors library's own limit for a header
LFS_POINTER = b"version https://git-lfs"  # how a file begins that has not been fetched

# The types that GGUF and safetensors share, under the same names: GGUF's id, and the bytes of an element.
PLAIN_TYPES = {
    "F32": (0, 4),
    "F16": (1, 2),
    "BF16": (30, 2),
    "I8": (24, 1),
    "I16": (25, 2),
    "I32": (26, 4),
    "I64": (27, 8),
    "F64": (28, 8),
}


class CheckpointError(ContractError):
    """A file that cannot be read, or cannot be written as asked."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(f"{path}: {message}")


@dataclass(frozen=True, slots=True)
class FileEntry:
    name: str
    type: str  # a format's name, a plain type's, or "type 99"
    shape: tuple[int, ...]  # outermost axis first
    path: Path
    offset: int
    size: int
    ggml_type: int | None = None
    format: BlockFormat | None = None
    recorded_layout: str | None = None
    # Why its size is not known. `size` is then all the room up to the next tensor.
    unreadable: str | None = None

    @property
    def layout(self) -> str:
        return self.recorded_layout or ROW_MAJOR

    @property
    def has_grid(self) -> bool:
        """Whether a layout means anything for it."""
        return self.format is not None and len(self.shape) >= 2 and self.size > 0

    @property
    def matrix_shape(self) -> Shape:
        """A vector is one row, and a scalar one element."""
        *_, out, in_ = (1, 1, *self.shape)
        return out, in_

    @property
    def experts(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def label(self) -> str:
        return f"{self.type} {list(self.shape)}"

    def expert_label(self, expert: int) -> str:
        """To go before the words for a row. A matrix has no experts to tell apart."""
        return f"expert {expert}, " if len(self.shape) > 2 else ""


@dataclass(frozen=True)
class Flaw:
    """Something that ggml's own reader refuses, though the tensors can still be found."""

    path: Path
    kind: str
    message: str
    is_limit: bool = False  # of ggml's usual build, which some engines raise


@dataclass(frozen=True)
class Checkpoint:
    container: str  # gguf or safetensors
    paths: tuple[Path, ...]
    tensors: tuple[FileEntry, ...]
    record: bytes | None = None  # relayout's, as JSON
    # GGUF only, and of the first file: where each key lies with its value, and the values that are integers.
    keys: Mapping[str, range] = field(default_factory=dict)
    integers: Mapping[str, int] = field(default_factory=dict)
    strings: Mapping[str, str] = field(default_factory=dict)  # safetensors only: the first file's metadata
    later_keys: tuple[str, ...] = ()  # of the metadata that only later files, or an index, have
    flaws: tuple[Flaw, ...] = ()
    architecture: str | None = None  # GGUF only

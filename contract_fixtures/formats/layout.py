"""What a layout is: how rows are grouped, and how a group's bytes are interleaved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import ContractError
from .field import Field

if TYPE_CHECKING:
    from .protocol import Format

ROW_MAJOR = "ROW_MAJOR"
INPUT_BLOCK_MAJOR = "INPUT_BLOCK_MAJOR"
CHECKPOINT = "CHECKPOINT"  # the canonical layout of a format of several tensors
OPAQUE = "OPAQUE"  # what a config calls a layout that only a converter and its kernel know


@dataclass(frozen=True)
class Segment:
    """One field of a tile: `by` bytes of each row in turn, then the next `by` of each."""

    field: Field
    by: int
    xor: int = 0
    swap_rows_with_sub_blocks: bool = False


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows are taken in groups, and each group block column by block column. One column of a group is a tile."""

    name: str
    rows: int | None  # in a group; None is all of them
    planar: bool = False  # each segment runs through the whole weight before the next begins
    tiles: Mapping[str, tuple[Segment, ...]] | None = None  # by format; None is every format, as it comes
    in_multiple: int = 1

    @property
    def rows_multiple(self) -> int:
        return self.rows or 1

    @property
    def group(self) -> int:
        """With fewer than two groups of so many rows, it may coincide with another layout."""
        return self.rows_multiple

    @property
    def keeps_blocks_whole(self) -> bool:
        return self.tiles is None and not self.planar

    @property
    def is_canonical(self) -> bool:
        return self.rows == 1 and self.keeps_blocks_whole

    def holds(self, format: "Format", out: int = 0) -> bool:
        """Whether this layout is defined for the format and, if given, the row count."""
        is_defined = format.canonical_layout == ROW_MAJOR and (self.tiles is None or format.name in self.tiles)
        return is_defined and out % self.rows_multiple == 0

    def fits(self, format: "Format", shape: tuple[int, int]) -> bool:
        return self.holds(format, shape[0]) and shape[1] % self.in_multiple == 0

    def check(self, format: "Format", out: int = 0) -> None:
        if not self.holds(format) and format.canonical_layout != ROW_MAJOR:
            raise ContractError(
                f"{self.name} orders blocks, and {format.name} is several tensors; its canonical layout is "
                f"{format.canonical_layout}"
            )
        if not self.holds(format):
            raise ContractError(f"{self.name} is not defined for {format.name}, only for {', '.join(self.tiles or ())}")
        if not self.holds(format, out):
            raise ContractError(f"{self.name} takes rows in groups of {self.rows}, and out = {out} is not a multiple")

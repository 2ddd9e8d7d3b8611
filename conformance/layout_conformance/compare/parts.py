"""A matrix or vector of a model, and what can be found about one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from contract_fixtures.arrays import Array, Shape
from contract_fixtures.spec.contract import AnyFormat

from .views import Columns, Rows, Values

HOLDS, FAULT, UNJUDGED = "holds", "fault", "unjudged"


@dataclass(frozen=True)
class Finding:
    status: str
    relation: str  # of the converted values to the source's; docs/compare.md lists them
    message: str = ""
    # What is particular to one tensor, so that findings with one message can be shown together.
    detail: str = ""
    description: str = ""  # the message without what should be, if it says that


@dataclass(frozen=True, eq=False)
class Part:
    """A whole tensor, one expert of a stack, or one piece of a fused tensor. A vector is one row."""

    name: str
    type: str
    values: Values | None  # None if they cannot be read
    format: AnyFormat | None = None
    is_vector: bool = False
    expert: int | None = None  # in a stack
    piece: str = ""
    group_order: Array | None = None  # the columns, group by group, if groups are not runs of columns
    problem: Finding | None = None  # with the way that it is stored, whatever its values are
    # The same bytes in the other formats that they fit.
    other_readings: Callable[[], Iterable["Part"]] = field(default=tuple)

    @property
    def matrix(self) -> Values:
        assert self.values is not None
        return self.values

    @property
    def shape(self) -> Shape:
        return self.values.shape if self.values else (0, 0)

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.is_vector else self.shape[0]

    @property
    def label(self) -> str:
        within = [f"expert {self.expert}"] if self.expert is not None else []
        within += [self.piece] if self.piece else []
        return f"{self.name} ({', '.join(within)})" if within else self.name

    def cut(self, span: range, along_columns: bool, piece: str = "") -> "Part":
        def others() -> Iterable[Part]:
            return (each.cut(span, along_columns, piece) for each in self.other_readings() if each.shape == self.shape)

        values = Columns(self.matrix, np.asarray(span)) if along_columns else Rows(self.matrix, span)
        group_order = None if along_columns else self.group_order
        return replace(self, values=values, piece=piece, group_order=group_order, other_readings=others)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Of one pair, or of a part that only one side has."""

    name: str  # in GGUF, as far as that is known
    source: Part | None
    converted: Part | None
    finding: Finding
    expected: str | None = None
    paired_by: str | None = None
    error: float | None = None  # against what is expected, over its size
    excess: float | None = None  # the same, over the format's noise
    rows_read: int = 0

    @property
    def part(self) -> Part:
        """The one that it goes by."""
        part = self.converted or self.source
        assert part is not None
        return part

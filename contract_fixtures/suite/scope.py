"""What decides which cases a subject gets: the level, its limits, its arithmetic and the suite revision."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ..arrays import Shape, round_up
from ..fixtures import standard_shape
from ..formats.layout import Layout
from ..formats.protocol import Format
from .accuracy import Accuracy

LEVELS = ("quick", "standard", "thorough")


class Planned(Protocol):
    """What every plan is a list of."""

    @property
    def name(self) -> str:
        """Its case's id, after the subject and the format."""

    @property
    def since(self) -> int:
        """The first revision that has it."""


P = TypeVar("P", bound=Planned)


def case_name(kind: str, shape: tuple[int, ...], batch: int | None = None) -> str:
    return f"{kind}/{'x'.join(map(str, shape))}" + (f"/b{batch}" if batch else "")


@dataclass(frozen=True)
class Limits:
    """The shapes that a subject can take."""

    rows_multiple: int = 1
    in_multiple: int = 1
    max_batch: int | None = None
    # The rows in a group of the subject's layout. One group alone is in the same order as INPUT_BLOCK_MAJOR.
    group: int = 1
    row_by_row: bool = False  # the kit splits each batch for it, so a long one would cost much and show nothing

    def within(self, *layouts: Layout) -> "Limits":
        limits = self
        for layout in layouts:
            limits &= Limits(layout.rows_multiple, layout.in_multiple, group=layout.group)
        return limits

    def __and__(self, other: "Limits") -> "Limits":
        return Limits(
            math.lcm(self.rows_multiple, other.rows_multiple),
            math.lcm(self.in_multiple, other.in_multiple),
            min(filter(None, (self.max_batch, other.max_batch)), default=None),
            math.lcm(self.group, other.group),
            self.row_by_row or other.row_by_row,
        )

    def shape(self, format: Format, shape: Shape) -> Shape:
        rows, columns = self.multiples(format)
        return round_up(shape[0], rows), round_up(shape[1], columns)

    def multiples(self, format: Format) -> Shape:
        return math.lcm(self.rows_multiple, format.rows_multiple), math.lcm(self.in_multiple, format.elements)

    def batch(self, batch: int) -> int:
        return min(batch, self.max_batch or batch)

    def tells_layouts_apart(self, format: Format, shape: Shape) -> bool:
        """One group or one block a row makes orders coincide; a square grid hides swapped arguments."""
        blocks = shape[1] // format.elements
        return shape[0] >= 2 * self.group and blocks > 1 and shape[0] != blocks

    def telling_shape(self, format: Format, at_least: Shape | None = None) -> Shape:
        """The standard shape, or `at_least`, grown until it fits and tells layouts apart."""
        out, in_ = self.shape(format, at_least or standard_shape(format))
        while in_ > format.elements and not self.tells_layouts_apart(format, (out, in_)):
            out += self.multiples(format)[0]
        return out, in_


@dataclass(frozen=True)
class Scope:
    level: str = "standard"
    limits: Limits = field(default_factory=Limits)
    accuracy: Accuracy = field(default_factory=Accuracy)
    # Whether this format has its subject's largest blocks. The costliest case of a level is run for that one alone.
    has_largest_blocks: bool = True
    # A project's own.
    shapes: tuple[Shape, ...] = ()
    batches: tuple[int, ...] = ()

    @property
    def revision(self) -> int:
        return self.accuracy.revision

    @property
    def levels(self) -> tuple[str, ...]:
        """Its own, and those that it includes."""
        return LEVELS[: LEVELS.index(self.level) + 1]

    def select(self, planned: Iterable[P]) -> list[P]:
        """Those of this revision, each once. Where limits make two alike, the older keeps the name."""
        chosen: dict[str, P] = {}
        for each in planned:
            if each.since <= self.revision and (each.name not in chosen or each.since < chosen[each.name].since):
                chosen[each.name] = each
        return list(chosen.values())

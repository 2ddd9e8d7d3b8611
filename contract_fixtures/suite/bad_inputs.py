"""Inputs that a subject with `guards` must refuse."""

import math
from dataclasses import dataclass, replace

from ..arrays import Shape
from ..formats.blocks.format import BlockFormat
from ..formats.protocol import Format
from .scope import Scope, case_name

PURPOSES = {
    "short": "a buffer too short for its shape is refused",
    "ragged": "a row that ends inside a block is refused",
}


@dataclass(frozen=True)
class BadInput:
    kind: str  # a key of PURPOSES
    shape: Shape
    sizes: tuple[int, ...] = ()  # of the buffers to try under that shape, for a block format
    batch: int | None = None
    since: int = 1

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape, self.batch)

    @property
    def work(self) -> int:
        return math.prod(self.shape) * (self.batch or 1)

    @property
    def purpose(self) -> str:
        return PURPOSES[self.kind]

    def describe(self, format: Format, size: int = 0) -> str:
        if self.kind == "ragged":
            return f"in = {self.shape[1]}, which is not whole {format.name} blocks of {format.elements}"
        return f"a buffer of {size} bytes, where {format.name} {list(self.shape)} takes {format.size(self.shape)}"


def bad_weights(format: Format, scope: Scope, *, multiplies: bool) -> list[BadInput]:
    out, in_ = scope.limits.telling_shape(format)
    wanted = [BadInput("short", (out, in_)), *ragged_matrices(format, scope)]
    if isinstance(format, BlockFormat):
        size = format.size((out, in_))
        # A length check alone passes whichever way it rounds the partial block, so give it both lengths.
        sizes = {"short": (size - 1, size - format.bytes), "ragged": (size, format.size((out, in_ + format.elements)))}
        wanted = [replace(each, sizes=sizes[each.kind]) for each in wanted]
    batches = (1, scope.limits.batch(33)) if multiplies else (None,)
    return scope.select(replace(each, batch=batch) for each in wanted for batch in batches)


def ragged_matrices(format: Format, scope: Scope) -> list[BadInput]:
    """With an even row count the elements add up to whole blocks, so a check of the total alone is caught too."""
    out, in_ = scope.limits.telling_shape(format)
    return scope.select([BadInput("ragged", (out, in_ + format.elements // 2))]) if format.elements > 1 else []

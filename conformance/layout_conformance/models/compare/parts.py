"""A tensor of a model, or a piece of one, as it is stored or as it is meant to become."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures.arrays import Array, Shape
from contract_fixtures.spec.contract import AnyFormat

from ..checkpoints.tensors import FileEntry
from .findings import Finding
from .names import own_key
from .views import Dims, View

RowFunction = Callable[[Array, Array], Array]  # takes some rows' values and their numbers, and returns new values
_LEAST_EXPERT = 16  # rows and columns. A tensor of three smaller axes, such as a convolution's, is one matrix.


@dataclass(frozen=True, eq=False)
class TensorPart:
    """A whole tensor, one expert of a stack, or one piece of a fused tensor. A vector is one row."""

    name: str
    type: str
    view: View | None  # None if its values cannot be read
    format: AnyFormat | None = None
    problem: Finding | None = None  # with the way that it is stored, whatever its values are
    module: Mapping[str, FileEntry] | None = None  # in a format of several tensors
    group_order: Array | None = None  # the columns, group by group, if groups are not runs of columns
    expert: int | None = None  # in a stack
    piece: str = ""
    arithmetic: tuple[RowFunction, ...] = ()

    @property
    def values(self) -> View:
        assert self.view is not None
        return self.view

    @property
    def dims(self) -> Dims:
        """Without leading axes of one element, which GGUF does not keep."""
        dims = self.view.dims if self.view else ()
        while len(dims) > 1 and dims[0] == 1:
            dims = dims[1:]
        return dims or (1,)

    @property
    def shape(self) -> Shape:
        return self.view.shape if self.view else (0, 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return self.shape[0] == 1

    @property
    def is_quantized(self) -> bool:
        return self.format is not None and not self.format.is_float

    @property
    def expert_number(self) -> int | None:
        """In its stack, or by its name."""
        return self.expert if self.expert is not None else own_key(self.name)[1]

    @property
    def label(self) -> str:
        within = [f"expert {self.expert}"] if self.expert is not None else []
        within += [self.piece] if self.piece else []
        return f"{self.name} ({', '.join(within)})" if within else self.name

    def take(self, rows: Array) -> Array:
        """Returns a new array of some rows."""
        values = self.values.take(rows)
        with np.errstate(all="ignore"):
            for function in self.arithmetic:
                values = function(values, rows)
        return values

    def floats(self, rows: Array) -> Array:
        """Returns some rows as float32, with zeros for what is not finite."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.take(rows).astype(np.float32, copy=False), posinf=0, neginf=0)

    @property
    def is_stack(self) -> bool:
        return len(self.dims) == 3 and min(self.dims[1:]) >= _LEAST_EXPERT

    def entry(self, expert: int) -> "TensorPart":
        return replace(self, view=self.values.reshaped(self.dims).entry(expert), expert=expert)

    def entries(self) -> "list[TensorPart]":
        """Returns the experts of a stack, or else the part itself."""
        return [self.entry(expert) for expert in range(self.dims[0])] if self.is_stack else [self]

    def outputs(self, span: range, piece: str = "") -> "TensorPart":
        """Returns some rows of a matrix, or some elements of a vector."""
        return replace(self, view=self.values.reshaped(self.dims).cut(0, span), piece=piece or self.piece)

    def then(self, function: RowFunction) -> "TensorPart":
        return replace(self, arithmetic=(*self.arithmetic, function))

"""A packed weight that knows its format, layout and shape."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from numbers import Integral
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import ArrayLike

from .arrays import AXES, Array, Arrays, Bytes, Shape, joined
from .errors import ContractError
from .foreign import from_foreign, to_torch
from .formats.layout import Layout
from .formats.protocol import Format
from .formats.tensors.format import TensorFormat
from .spec.contract import Contract, builtin_contract


class _NoTranspose(ContractError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers can look at `.T`."""


def _joined_bytes(weight: "PackedWeight") -> Bytes:
    """Of several tensors, this is a copy."""
    data = joined(weight.arrays)
    data.flags.writeable = False
    return data


@dataclass(frozen=True, eq=False, init=False)
class PackedWeight:
    """The bytes of a logical `[out, in]` matrix. It holds read-only views of what it is given, not copies."""

    format: str
    layout: str
    shape: Shape
    # A field, so that `dataclasses.replace` can take it, but one that is made on first use.
    data: Bytes = field(default=cast(Bytes, cached_property(_joined_bytes)), repr=False)
    contract: Contract = field(repr=False, kw_only=True)
    arrays: Arrays = field(init=False, repr=False)

    def __init__(
        self, format: str | Enum, layout: str, shape: Shape, data: Any, *, contract: Contract | None = None
    ) -> None:
        contract = contract or builtin_contract()
        described, order = contract.format(format), contract.layout(layout)
        order.check(described)
        arrays, shape = described.accept(data, shape, order)
        order.check(described, shape[0])
        labels = {"format": described.name, "layout": order.name, "shape": shape}
        vars(self).update(labels, arrays=arrays, contract=contract)

    @property
    def tensors(self) -> Arrays:
        """By name. A block format has none."""
        return dict(self.arrays) if isinstance(self._format, TensorFormat) else {}

    def torch(self, device: Any = "cpu") -> dict[str, Any]:
        """Copies of `tensors` as PyTorch's, bf16 and fp8 too. A block format has one, "data"."""
        return to_torch(self.arrays, device)

    @property
    def params(self) -> dict[str, int]:
        return dict(self._format.params)

    @property
    def _format(self) -> Format:
        return self.contract.format(self.format)

    @property
    def _layout(self) -> Layout:
        return self.contract.layout(self.layout)

    def to_layout(self, layout: str) -> "PackedWeight":
        """The same matrix in another layout. A weight that is already in it is returned as it is."""
        target = self.contract.layout(layout)
        if target.name == self.layout:
            return self
        target.check(self._format, self.shape[0])
        arrays = self._format.rearrange(self.arrays, self.shape, self._layout, target)
        return PackedWeight(self.format, target.name, self.shape, arrays, contract=self.contract)

    def decode(self) -> Array:
        """The float32 values `[out, in]`, whatever the layout."""
        return self._format.decode(self.arrays, self.shape, self._layout)

    def take_rows(self, rows: ArrayLike) -> "PackedWeight":
        """These rows, in this order and in the same layout. They may repeat."""
        indices, out = np.asarray(from_foreign(rows)), self.shape[0]
        with _refusing(f"take these rows of {self.format} {list(self.shape)}"):
            if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
                raise ContractError("give a flat list of one or more integers")
            if (outside := indices[(indices < 0) | (indices >= out)]).size:
                raise ContractError(f"there is no row {outside[0]}; they go from 0 to {out - 1}")
            return self._taken(indices, range(self.shape[1]))

    def shard(self, axis: str, rank: int, world: int) -> "PackedWeight":
        """Part `rank` of `world` equal ones along "out" or "in", in the same layout."""
        with _refusing(f"cut {self.format} {list(self.shape)} into {world} along {axis!r}"):
            if axis not in AXES:
                raise ContractError('the axis must be "out" or "in"')
            if not isinstance(rank, Integral) or not isinstance(world, Integral) or not 0 <= rank < world:
                raise ContractError(f"the rank must be an integer from 0 to one less than the world's size, not {rank}")
            rank, world = int(rank), int(world)  # NumPy's narrow integers would wrap
            index, spans = AXES.index(axis), [range(size) for size in self.shape]
            size, left = divmod(self.shape[index], world)
            if left:
                raise ContractError(f"{axis} = {self.shape[index]} is not a multiple of {world}")
            if world > 1 and size % (uncut := self._format.uncut[index]):
                raise ContractError(f"parts of {size} would cut through a block or group of {uncut}")
            spans[index] = range(rank * size, (rank + 1) * size)
            return self._taken(np.array(spans[0]), spans[1])

    def _taken(self, rows: Array, columns: range) -> "PackedWeight":
        shape = self._format.checked_shape((len(rows), len(columns)))
        return self._like(shape, self._format.take(self._canonical_arrays(), self.shape, rows, columns))

    def _canonical_arrays(self) -> Arrays:
        return self.to_layout(self._format.canonical_layout).arrays

    def _like(self, shape: Shape, canonical: Arrays) -> "PackedWeight":
        weight = PackedWeight(self.format, self._format.canonical_layout, shape, canonical, contract=self.contract)
        return weight.to_layout(self.layout)

    def transpose(self, *_axes: object) -> NoReturn:
        raise _NoTranspose(
            f"a packed {self.format} weight has no transpose: its blocks run along `in` (rule 5). For x · Wᵀ call "
            "matmul_weight_transposed(x, weight); to reorder the blocks for a kernel call weight.to_layout(...)"
        )

    @property
    def T(self) -> NoReturn:
        self.transpose()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedWeight):
            return NotImplemented
        labels_match = (self.format, self.layout, self.shape) == (other.format, other.layout, other.shape)
        return labels_match and np.array_equal(self.data, other.data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = state["format"], state["layout"], state["shape"], state["arrays"]
        vars(self).update(vars(PackedWeight(*given, contract=state["contract"])))  # a copy is read-only too

    def __hash__(self) -> int:
        return hash((self.format, self.layout, self.shape))


def concatenate(weights: Iterable[PackedWeight]) -> PackedWeight:
    """One weight with the rows of all, in order. They have one format, layout and `in`, and so has the result."""
    parts = list(weights) if isinstance(weights, Iterable) else []
    with _refusing("concatenate these weights"):
        if not parts or not all(isinstance(part, PackedWeight) for part in parts):
            raise ContractError("give a list of one or more of PackedWeight")
        kinds = list(dict.fromkeys(f"{part.format} in {part.layout} with in = {part.shape[1]}" for part in parts))
        if len(kinds) > 1:
            raise ContractError(f"one is {kinds[0]}, and another {kinds[1]}")
        first, out = parts[0], sum(part.shape[0] for part in parts)
        arrays = first._format.join([(part._canonical_arrays(), part.shape) for part in parts])
        return first._like((out, first.shape[1]), arrays)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise ContractError(f"cannot {what}: {error}") from None

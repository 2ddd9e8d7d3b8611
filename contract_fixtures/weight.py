"""A packed weight that knows its format, layout and shape."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from .arrays import DATA, Array, Arrays, Bytes, Shape
from .errors import ContractError
from .formats.layout import Layout
from .formats.protocol import Format
from .spec.contract import Contract, builtin_contract


class _NoTranspose(ContractError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers can look at `.T`."""


@dataclass(frozen=True, eq=False, init=False)
class PackedWeight:
    """The bytes of a logical `[out, in]` matrix. `data` is a read-only view of the buffer given, not a copy."""

    format: str
    layout: str
    shape: Shape
    data: Bytes = field(repr=False)
    contract: Contract = field(repr=False)
    arrays: Arrays = field(init=False, repr=False)

    def __init__(self, format: str, layout: str, shape: Shape, data: Any, *, contract: Contract | None = None) -> None:
        contract = contract or builtin_contract()
        described, order = contract.format(format), contract.layout(layout)
        arrays, shape = described.accept(data, shape)
        order.check(described, shape[0])
        labels = {"format": described.name, "layout": order.name, "shape": shape}
        vars(self).update(labels, data=arrays.get(DATA), arrays=arrays, contract=contract)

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
        return labels_match and all(np.array_equal(array, other.arrays[name]) for name, array in self.arrays.items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays, _ = state["contract"].format(state["format"]).accept(state["arrays"], state["shape"])
        vars(self).update(state, data=arrays.get(DATA), arrays=arrays)  # a copy is read-only too

    def __hash__(self) -> int:
        return hash((self.format, self.layout, self.shape))

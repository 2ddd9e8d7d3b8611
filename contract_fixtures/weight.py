"""A packed weight that knows its format, layout and shape."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np

from .arrays import Array, Arrays, Bytes, Shape, joined
from .errors import ContractError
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
    data: Bytes = field(default=cast(Bytes, cached_property(_joined_bytes)), repr=False)  # made on first use
    contract: Contract = field(repr=False, kw_only=True)
    arrays: Arrays = field(init=False, repr=False)

    def __init__(self, format: str, layout: str, shape: Shape, data: Any, *, contract: Contract | None = None) -> None:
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

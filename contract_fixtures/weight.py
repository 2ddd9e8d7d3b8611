"""A packed weight that knows its format, layout and shape."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from . import codec, layouts
from .arrays import Array, Bytes, Shape
from .contract import Contract, builtin_contract
from .errors import ContractError
from .formats import Format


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

    def __init__(self, format: str, layout: str, shape: Shape, data: Any, *, contract: Contract | None = None) -> None:
        contract = contract or builtin_contract()
        described, order, flat = contract.format(format), contract.layout(layout), _flat_view(data)
        shape = checked_shape(described, shape, flat.size)
        order.check(described, shape[0])
        vars(self).update(format=described.name, layout=order.name, shape=shape, data=flat, contract=contract)

    def to_layout(self, layout: str) -> "PackedWeight":
        """The same matrix in another layout. A weight that is already in it is returned as it is."""
        format, target = self.contract.format(self.format), self.contract.layout(layout)
        if target.name == self.layout:
            return self
        target.check(format, self.shape[0])
        canonical = layouts.restore(format, self.contract.layout(self.layout), self.shape, self.data)
        data = layouts.arrange(format, target, self.shape, canonical)
        return PackedWeight(self.format, target.name, self.shape, data, contract=self.contract)

    def decode(self) -> Array:
        """The float32 values `[out, in]`, whatever the layout."""
        format, values = self.contract.format(self.format), np.empty(self.shape, np.float32)
        for rows, blocks in canonical_bands(self):
            codec.decode(format, blocks, values[rows].reshape(-1, format.elements))
        return values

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
        vars(self).update(state, data=_flat_view(state["data"]))  # a copy is read-only too

    def __hash__(self) -> int:
        return hash((self.format, self.layout, self.shape))


def canonical_bands(weight: PackedWeight) -> Iterator[tuple[slice, Bytes]]:
    """A few rows at a time: their range, and their blocks `[blocks, bytes]` in canonical order."""
    format, layout = weight.contract.format(weight.format), weight.contract.layout(weight.layout)
    rows = max(1, codec.PIECE_ELEMENTS // weight.shape[1])
    for start, stop in layouts.bands(format, layout, weight.shape):
        band = layouts.read_rows(format, layout, weight.shape, weight.data, start, stop)
        for first in range(0, len(band), rows):
            piece = band[first : first + rows]
            yield slice(start + first, start + first + len(piece)), piece.reshape(-1, format.bytes)


def _flat_view(data: Any) -> Bytes:
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise ContractError(f"data must be a buffer of bytes, not {type(data).__name__}") from None
    if view.format == "O":
        raise ContractError("data must be a buffer of bytes, not of Python objects")
    if not view.c_contiguous:
        raise ContractError("data is not contiguous; pass numpy.ascontiguousarray(data)")
    flat = np.frombuffer(data, np.uint8)
    flat.flags.writeable = False
    return flat


def checked_shape(format: Format, shape: Any, size: int | None = None) -> Shape:
    """`shape` as two ints, if it is whole blocks of `format` and, where `size` is given, that many bytes."""
    try:
        out, in_ = map(operator.index, shape)
    except (TypeError, ValueError):
        raise ContractError(f"shape must be two integers (out, in), not {shape!r}") from None
    if out < 1 or in_ < 1:
        raise ContractError(f"shape must be positive, not {(out, in_)}")
    if in_ % format.elements:
        message = f"in = {in_} is not a multiple of the {format.elements} elements in a {format.name} block (rule 1)"
        if out % format.elements == 0 and size in (None, format.size((in_, out))):
            message += f"; shape ({in_}, {out}) would fit, so the label may be swapped: GGUF's ne is [in, out]"
        raise ContractError(message)
    needed = format.size((out, in_))
    if size is not None and size != needed:
        raise ContractError(
            f"the buffer is too {'short' if size < needed else 'long'}: {format.name} [{out}, {in_}] takes "
            f"{out} × {in_ // format.elements} blocks of {format.bytes} bytes = {needed} bytes, and it has {size}"
        )
    return out, in_

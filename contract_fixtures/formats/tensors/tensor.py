"""A tensor's name, dtype and shape, and holding a caller's arrays to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Array, Arrays, Bytes, dtype_named
from ...errors import ContractError, unknown_name
from ...foreign import from_foreign


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    may_be_flat: bool = False

    def __str__(self) -> str:
        return f"`{self.name}` {self.dtype} {list(self.shape)}"

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return dtype_named(self.dtype)

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def accept(self, value: Any) -> Array:
        """A read-only array of this dtype and shape. Axes of size 1 do not count, since they move no byte."""
        array = np.asarray(from_foreign(value), order="C")
        if array.dtype != self.numpy_dtype:
            # NumPy has no small floats of its own, so their bits may come as unsigned integers.
            if self.numpy_dtype.isbuiltin == 1 or array.dtype != f"u{self.numpy_dtype.itemsize}":
                raise ContractError(f"the tensor `{self.name}` is {array.dtype}, not {self.dtype}")
            array = array.view(self.numpy_dtype)
        if array.shape != self.shape and not self._fits(array.shape):
            hint = "; it looks transposed" if array.shape == self.shape[::-1] else ""
            raise ContractError(f"the tensor `{self.name}` has shape {list(array.shape)}, not {list(self.shape)}{hint}")
        view = array.reshape(self.shape)
        view.flags.writeable = False
        return view

    def _fits(self, shape: tuple[int, ...]) -> bool:
        given, own = ([size for size in each if size != 1] for each in (shape, self.shape))
        return given == own or (self.may_be_flat and given == [math.prod(own)])


def accept_all(given: Mapping[str, Any], tensors: Sequence[Tensor]) -> Arrays:
    """In the order of `tensors`."""
    names = [tensor.name for tensor in tensors]
    missing = [tensor for tensor in tensors if tensor.name not in given]
    for name in given:
        if name not in names:
            raise ContractError(unknown_name("tensor", name, names, among=[tensor.name for tensor in missing]))
    if missing:
        raise ContractError(f"the tensor {missing[0]} is missing")
    return {tensor.name: tensor.accept(given[tensor.name]) for tensor in tensors}


def split(data: Bytes, tensors: Sequence[Tensor]) -> Arrays:
    """The tensors whose bytes these are, one after another."""
    if data.size != (needed := sum(tensor.bytes for tensor in tensors)):
        listed = ", ".join(map(str, tensors))
        raise ContractError(f"there are {data.size} bytes, not the {needed} of the tensors {listed}")
    parts = np.split(data, np.cumsum([tensor.bytes for tensor in tensors])[:-1])
    return {
        tensor.name: part.copy().view(tensor.numpy_dtype).reshape(tensor.shape)
        for tensor, part in zip(tensors, parts, strict=True)
    }

"""Array types, and taking arrays as bytes and bytes as arrays."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ContractError
from .foreign import from_foreign

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Shape = tuple[int, int]
Arrays = Mapping[str, Array]  # a weight or a result, by the name of each array

AXES = ("out", "in")
DATA = "data"  # the name of a block format's only array


def dtype_named(name: str) -> np.dtype[Any]:
    """A type of NumPy's or of ml_dtypes', which takes long to import and which most runs never need."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 - it teaches NumPy the names of the small floats
    return np.dtype(name)


def items(array: Bytes) -> Array:
    """View the last axis as one item. NumPy copies an item many times faster than its bytes one by one."""
    size = array.shape[-1]
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")[..., 0]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def spread(per_run: Array, width: int) -> Array:
    """Repeat one number for each run of a row into one for each of its `width` elements."""
    return np.repeat(per_run, width // per_run.shape[1], axis=1)


def joined(arrays: Arrays) -> Bytes:
    """The bytes of all, one after another."""
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def flat_bytes(data: Any) -> Bytes:
    data = from_foreign(data)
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


def two_sizes(shape: Any) -> Shape:
    try:
        out, in_ = map(operator.index, shape)
    except (TypeError, ValueError):
        raise ContractError(f"shape must be two integers (out, in), not {shape!r}") from None
    if out < 1 or in_ < 1:
        raise ContractError(f"shape must be positive, not {(out, in_)}")
    return out, in_


def rows_of(arrays: Arrays, batched: Collection[str], rows: slice) -> Arrays:
    """The same arrays, with only some rows of those that are `batched`."""
    return {name: array[rows] if name in batched else array for name, array in arrays.items()}

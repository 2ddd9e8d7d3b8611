"""Turn whatever a subject returned into bytes or numbers, or say why that cannot be done."""

import math
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .base import SubjectError


def _view(result: Any) -> memoryview | None:
    try:
        return memoryview(result)
    except (TypeError, ValueError):
        return None


def _array(result: Any, wanted: str) -> Array:
    kind = "None" if result is None else f"a {type(result).__name__}"
    try:
        array = np.asarray(result)
        if array.dtype.kind == "V":  # bfloat16 and its kin
            array = array.astype(np.float32)
    except Exception as error:
        raise SubjectError(f"returned {kind}, not {wanted}: {error}") from None
    if array.dtype.kind not in "iuf" or array.ndim == 0:
        items = f" of {array.dtype}" if array.ndim else ""
        raise SubjectError(f"returned {kind}{items}, not {wanted}")
    return array


def as_bytes(result: Any) -> Bytes:
    view = _view(result)
    if view is not None and view.format != "O":
        return np.frombuffer(view.tobytes(), np.uint8)
    array = _array(result, "bytes")
    if isinstance(result, list | tuple):
        if array.dtype.kind == "f" or (array.size and not 0 <= array.min() <= array.max() <= 255):
            raise SubjectError("returned a list of numbers that are not bytes")
        array = array.astype(np.uint8)
    return np.frombuffer(array.tobytes(), np.uint8)


def as_numbers(result: Any, shape: tuple[int, ...], axes: str) -> Array:
    """A float32 or float64 copy. An empty `shape` allows any. A plain buffer has none, and raw bytes are float32."""
    view = None if isinstance(result, np.ndarray) else _view(result)
    if view is not None and view.format in ("B", "c") and view.nbytes % 4 == 0:
        result = np.frombuffer(view.tobytes(), "<f4")
    array = _array(result, "an array of numbers")
    if shape and view is not None and array.shape == (math.prod(shape),):
        array = array.reshape(shape)
    if shape and array.shape != shape:
        hint = "; it looks transposed" if array.shape == shape[::-1] else ""
        raise SubjectError(f"returned shape {list(array.shape)}, not {axes} = {list(shape)}{hint}")
    return np.array(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")

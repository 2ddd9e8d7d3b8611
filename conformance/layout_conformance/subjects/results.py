"""Turn whatever a subject returned into bytes or numbers, or say why that cannot be done."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import DATA, Array, Arrays, Bytes, joined
from contract_fixtures.errors import ContractError
from contract_fixtures.foreign import from_foreign
from contract_fixtures.formats.tensors.tensor import accept_all

from .base import Packed, SubjectError, Violation


def _own(result: Any) -> Any:
    try:
        return from_foreign(result)
    except Exception as error:
        raise SubjectError(f"returned {_kind(result)} that cannot be read: {error}") from None


def _view(result: Any) -> memoryview | None:
    try:
        return memoryview(result)
    except (TypeError, ValueError):
        return None


def _kind(result: Any) -> str:
    name = type(result).__name__
    article = "an" if name[0].lower() in "aeiou" else "a"
    return "None" if result is None else f"{article} {name}"


def _array(result: Any, wanted: str) -> Array:
    kind = _kind(result)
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
    result = _own(result)
    view = _view(result)
    if view is not None and view.format != "O":
        return np.frombuffer(view.tobytes(), np.uint8)
    array = _array(result, "bytes")
    if isinstance(result, list | tuple):
        if array.dtype.kind == "f" or (array.size and not 0 <= array.min() <= array.max() <= 255):
            raise SubjectError("returned a list of numbers that are not bytes")
        array = array.astype(np.uint8)
    return np.frombuffer(array.tobytes(), np.uint8)


def as_packed(result: Any, packed: Packed | None) -> Arrays:
    """Bytes, under the name DATA. Only tensors that are not checked here stay apart."""
    if isinstance(result, PackedWeight):
        result = result.tensors or result.data
    if packed is None or not (packed.tensors or packed.size is None):
        return {DATA: as_bytes(result)}
    if not isinstance(result, Mapping):
        if packed.tensors and not isinstance(result, bytes | bytearray):
            names = ", ".join(tensor.name for tensor in packed.tensors)
            raise SubjectError(f"returned {_kind(result)}, not a mapping from the names {names} to arrays")
        return {DATA: as_bytes(result)}
    arrays = {str(name): _tensor(name, value) for name, value in result.items()}
    if not packed.tensors or not packed.is_checked:
        return arrays
    try:
        return {DATA: joined(accept_all(arrays, packed.tensors))}
    except ContractError as error:
        raise Violation("wrong-tensors", f"returns other tensors than its format has: {error}") from None


def _tensor(name: object, value: Any) -> Array:
    try:
        array = np.array(np.asarray(from_foreign(value)), order="C")
    except Exception as error:
        raise SubjectError(f"returned {_kind(value)} as the tensor {name!r}, not an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise SubjectError(f"returned {_kind(value)} as the tensor {name!r}, not an array of numbers")
    return array


def as_numbers(result: Any, shape: tuple[int, ...], axes: str) -> Array:
    """A float32 or float64 copy. An empty `shape` allows any. A plain buffer has none, and raw bytes are float32."""
    result = _own(result)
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

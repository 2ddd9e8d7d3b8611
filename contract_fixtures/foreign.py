"""Take other libraries' arrays as NumPy's, importing none of them, and give NumPy's to PyTorch on request."""

import ctypes
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# DLPack's codes for the types that NumPy does not read from it, and the names that ml_dtypes has for them.
_SMALL_FLOATS = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_UNSIGNED, _CPU = 1, 1


class _TensorStart(ctypes.Structure):
    """The first fields of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


@dataclass(frozen=True)
class _Exported:
    """What `numpy.from_dlpack` wants around a capsule."""

    capsule: object

    def __dlpack__(self, **_options: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


def from_foreign(value: Any) -> Any:
    """A NumPy array for one of PyTorch, MLX, JAX, tinygrad and their like. Anything else is returned as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "dtype") or not hasattr(value, "shape"):
        return value
    for step in ("detach", "cpu"):  # PyTorch exports nothing that needs a gradient, or is on a GPU
        if hasattr(value, step):
            value = getattr(value, step)()
    if not hasattr(value, "__dlpack__") and hasattr(value, "numpy"):
        is_widened = "bfloat16" in str(value.dtype)  # by tinygrad, since NumPy has no such type
        return value.numpy().astype(_small_float("bfloat16")) if is_widened else value.numpy()
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        if not hasattr(value, "__dlpack__"):
            raise
        # An array may live on a GPU that shares the CPU's memory, as MLX's do on a Mac.
        is_on_cpu = value.__dlpack_device__()[0] == _CPU
        return _from_dlpack(value.__dlpack__() if is_on_cpu else value.__dlpack__(dl_device=(_CPU, 0)))


def to_torch(arrays: Mapping[str, NDArray[Any]], device: Any) -> dict[str, Any]:
    """PyTorch's tensors of the same names, types and shapes. On the CPU they share a writable array's memory."""
    torch = importlib.import_module("torch")  # which the kit does not depend on
    tensors = {}
    for name, array in arrays.items():
        writable = array if array.flags.writeable else array.copy()  # PyTorch has no read-only tensors
        if array.dtype.name in _SMALL_FLOATS.values():
            bits = torch.from_numpy(writable.view(f"i{array.itemsize}"))
            tensor = bits.view(getattr(torch, array.dtype.name))
        else:
            tensor = torch.from_numpy(writable)
        tensors[name] = tensor.to(device)
    return tensors


def _small_float(name: str) -> Any:
    import ml_dtypes  # which takes long

    return getattr(ml_dtypes, name)


def _from_dlpack(capsule: object) -> Any:
    """A small float is read as an unsigned integer of its width, and then given its own type."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = _TensorStart.from_address(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
    name = _SMALL_FLOATS.get(tensor.type_code)
    if name:
        tensor.type_code = _UNSIGNED
    array = np.from_dlpack(_Exported(capsule))  # type: ignore[arg-type]
    return array.view(_small_float(name)) if name else array

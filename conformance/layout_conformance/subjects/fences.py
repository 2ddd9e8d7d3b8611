"""Copies of inputs that end at an unmapped page, so that a stray read crashes even if its value is unused."""

import ctypes
import mmap
import sys
from collections.abc import Collection

import numpy as np

from contract_fixtures.arrays import Array, round_up

from .base import EVERY_ARRAY
from .memory import ALIGNMENT, POISON

_UNMAPPED = 1 << 22  # bytes, so that a read some rows past the end lands there too
_BEFORE = 1 << 14  # bytes of NaN, as before any other input


class Fences:
    """Which arrays are fenced at the moment."""

    names: Collection[str] = ()

    def __contains__(self, name: object) -> bool:
        return name in self.names or EVERY_ARRAY in self.names


def fenced_copy(array: Array) -> Array:
    """A copy that is aligned as any other, so up to 63 bytes of NaN may lie between it and the page."""
    size = round_up(array.nbytes, ALIGNMENT)
    mapped = round_up(_BEFORE + size, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, mapped + _UNMAPPED), np.uint8, mapped)
    memory[...] = POISON
    _forbid(memory.ctypes.data + mapped, _UNMAPPED)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, mapped - size)
    copy[...] = array
    return copy


def _forbid(address: int, size: int) -> None:
    start = ctypes.c_void_p(address)
    length = ctypes.c_size_t(size)
    if sys.platform == "win32":
        no_access = 1
        before = ctypes.c_ulong()
        if not ctypes.windll.kernel32.VirtualProtect(start, length, no_access, ctypes.byref(before)):
            raise ctypes.WinError()
    elif ctypes.CDLL(None, use_errno=True).mprotect(start, length, 0):
        raise OSError(ctypes.get_errno(), "cannot protect the page after an input")

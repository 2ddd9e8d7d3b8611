"""Private, writable, 64-byte-aligned copies of a subject's inputs, at addresses that the kit chooses."""

import ctypes
import weakref
from collections import defaultdict

import numpy as np

from contract_fixtures.arrays import Array

ALIGNMENT = 64
_SLACK = 1 << 14  # room to find an unused address, and to absorb a read just past the end


def _address(array: Array) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def aligned_copy(array: Array) -> Array:
    raw = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, raw, -_address(raw) % ALIGNMENT)
    copy[...] = array
    return copy


class Arena:
    """Left to the allocator, addresses repeat by chance, and a cache keyed by address fails at random."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._recyclable: defaultdict[int, list[tuple[memoryview, weakref.ref[object]]]] = defaultdict(list)

    def copy(self, array: Array, *, recycle: bool = False) -> Array:
        slots = self._recyclable[array.nbytes] if recycle else []
        free = next((index for index, (_, user) in enumerate(slots) if user() is None), None)
        memory = self._unseen(array.nbytes) if free is None else slots.pop(free)[0]
        # The copy's base is a memoryview of its own, which lives while the subject holds it, the copy or any view.
        copy = np.frombuffer(memory[:], array.dtype)
        copy[...] = array.reshape(-1)
        slots.append((memory, weakref.ref(copy.base)))
        return copy.reshape(array.shape)

    def _unseen(self, size: int) -> memoryview:
        slack = _SLACK
        while True:
            raw = np.empty(size + 2 * slack, np.uint8)
            base = _address(raw)
            for start in range(-base % ALIGNMENT, slack, ALIGNMENT):
                if base + start not in self._seen:
                    self._seen.add(base + start)
                    return raw.data[start : start + size]
            slack *= 2

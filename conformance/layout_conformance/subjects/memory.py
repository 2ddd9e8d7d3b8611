"""Private, writable, 64-byte-aligned copies of a subject's inputs, at addresses that the kit chooses."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from contract_fixtures.arrays import Array

ALIGNMENT = 64
POISON = 0xFF  # a NaN in every float type
_FIRST_SIZE = 1 << 20
_SLACK = 1 << 14  # room to find an unused address, and to absorb a read just past the end


def _address(array: Array) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def aligned_copy(array: Array) -> Array:
    raw = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, raw, -_address(raw) % ALIGNMENT)
    copy[...] = array
    return copy


class ReusedBuffer:
    """One address for an argument of every call, as an engine's own buffers have. What follows it is NaN."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._last: Array = self._memory
        self._used = 0

    def copy(self, array: Array) -> Array:
        if array.nbytes + _SLACK > self._memory.size:
            self._memory = aligned_copy(np.broadcast_to(np.uint8(POISON), max(array.nbytes, _FIRST_SIZE) + _SLACK))
            self._last = self._memory
        self._memory[array.nbytes : self._used] = POISON
        self._used = array.nbytes
        last = self._last
        # Where it can be, it is even the same object, since a Python cache may be keyed by that.
        if last.shape != array.shape or last.dtype != array.dtype or not last.flags.writeable:
            self._last = np.ndarray(array.shape, array.dtype, self._memory)
        self._last[...] = array
        return self._last


def copy_among_zeros(array: Array) -> Array:
    raw = np.zeros(array.nbytes + 2 * _SLACK + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, raw, _SLACK + -_address(raw) % ALIGNMENT)
    copy[...] = array
    return copy


def argument_copier(poison: bool) -> Callable[[Array], Array]:
    return ReusedBuffer().copy if poison else aligned_copy


class Arena:
    """Left to the allocator, addresses repeat by chance, and a cache keyed by address fails at random."""

    def __init__(self, poison: bool) -> None:
        """With `poison`, what lies around each copy is NaN."""
        self._poison = poison
        self._seen: set[int] = set()
        self._recyclable: defaultdict[int, list[tuple[memoryview, weakref.ref[object]]]] = defaultdict(list)

    def copy(self, array: Array, *, recycle: bool = False, among_zeros: bool = False) -> Array:
        slots = self._recyclable[array.nbytes] if recycle else []
        free = next((index for index, (_, user) in enumerate(slots) if user() is None), None)
        memory = self._unseen(array.nbytes, among_zeros) if free is None else slots.pop(free)[0]
        # The copy's base is a memoryview of its own, which lives while the subject holds it, the copy or any view.
        copy = np.frombuffer(memory[:], array.dtype)
        copy[...] = array.reshape(-1)
        slots.append((memory, weakref.ref(copy.base)))
        return copy.reshape(array.shape)

    def _unseen(self, size: int, among_zeros: bool) -> memoryview:
        slack = _SLACK
        while True:
            raw = np.empty(size + 2 * slack, np.uint8)
            base = _address(raw)
            for start in range(-base % ALIGNMENT, slack, ALIGNMENT):
                if base + start not in self._seen:
                    self._seen.add(base + start)
                    if self._poison or among_zeros:
                        raw[:start] = raw[start + size :] = 0 if among_zeros else POISON
                    return raw.data[start : start + size]
            slack *= 2

"""Buffers for native code, with guard bytes on both sides."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .base import Violation
from .memory import aligned_copy

GUARD = 1 << 15  # a multiple of the alignment, and more than any offset
# As a float32 this is tiny and finite. A NaN would hide a stray `+=`, and spoil a harmless read past the end.
_FILL = 0xA5
_INTACT = bytes([_FILL]) * GUARD
_EDGE = 64


class Overrun(Violation):
    """A write that reached the far end of the guard bytes, and so may have damaged the process."""


@dataclass(frozen=True, eq=False)
class Guarded:
    name: str
    whole: Bytes

    @classmethod
    def copy(cls, name: str, array: Array, place: Callable[[Bytes], Bytes] = aligned_copy) -> "Guarded":
        return cls(name, place(np.frombuffer(b"".join((_INTACT, array.tobytes(), _INTACT)), np.uint8)))

    @property
    def data(self) -> Bytes:
        return self.whole[GUARD:-GUARD]

    @property
    def address(self) -> int:
        return self.whole.ctypes.data + GUARD

    def check(self) -> None:
        """Raise Violation if a guard byte has changed."""
        for side, guard in (("past the end", self.whole[-GUARD:]), ("before the start", self.whole[:GUARD])):
            if guard.tobytes() == _INTACT:
                continue
            touched = np.flatnonzero((guard if side == "past the end" else guard[::-1]) != _FILL)
            reach, overrun = int(touched[-1]) + 1, touched[-1] >= GUARD - _EDGE
            message = f"writes {'at least' if overrun else 'up to'} {reach} bytes {side} of `{self.name}`"
            raise (Overrun if overrun else Violation)("out-of-bounds", f"{message}, which has {self.data.size}")

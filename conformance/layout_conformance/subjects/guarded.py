"""Buffers for native code, with guard bytes on both sides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .base import Violation
from .fences import fenced_copy
from .memory import aligned_copy

GUARD = 1 << 15  # a multiple of the alignment, and more than any offset
# Around an output. As a float32 this is tiny and finite, since a NaN would hide a stray `+=`.
FINITE = 0xA5
_EDGE = 64


@cache
def _intact(fill: int) -> bytes:
    return bytes([fill]) * GUARD


class Overrun(Violation):
    """A write that reached the far end of the guard bytes, and so may have damaged the process."""


@dataclass(frozen=True, eq=False)
class Guarded:
    name: str
    whole: Bytes
    fill: int
    is_fenced: bool = False  # an unmapped page takes the place of the guard bytes after it

    @classmethod
    def copy(
        cls, name: str, array: Array, fill: int = FINITE, place: Callable[[Bytes], Bytes] = aligned_copy
    ) -> "Guarded":
        intact = _intact(fill)
        return cls(name, place(np.frombuffer(b"".join((intact, array.tobytes(), intact)), np.uint8)), fill)

    @classmethod
    def fenced(cls, name: str, array: Array, fill: int) -> "Guarded":
        return cls(name, fenced_copy(np.frombuffer(_intact(fill) + array.tobytes(), np.uint8)), fill, is_fenced=True)

    @property
    def data(self) -> Bytes:
        return self.whole[GUARD : None if self.is_fenced else -GUARD]

    @property
    def address(self) -> int:
        return self.whole.ctypes.data + GUARD

    def check(self) -> None:
        """Raise Violation if a guard byte has changed."""
        guards = {} if self.is_fenced else {"past the end": self.whole[-GUARD:]}
        guards["before the start"] = self.whole[:GUARD]
        for side, guard in guards.items():
            if guard.tobytes() == _intact(self.fill):
                continue
            touched = np.flatnonzero((guard if side == "past the end" else guard[::-1]) != self.fill)
            reach = int(touched[-1]) + 1
            overrun = touched[-1] >= GUARD - _EDGE
            message = f"writes {'at least' if overrun else 'up to'} {reach} bytes {side} of `{self.name}`"
            raise (Overrun if overrun else Violation)("out-of-bounds", f"{message}, which has {self.data.size}")

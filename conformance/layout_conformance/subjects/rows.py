"""Rows of bytes for native code, with poison between them."""

from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from .base import Violation


@dataclass(frozen=True)
class Rows:
    """How one buffer's rows lie, in bytes."""

    length: int
    gap: int = 0
    unit: int = 1  # in which its offset and stride are counted

    @property
    def stride(self) -> int:
        return self.length + self.gap

    def spaced(self, data: Bytes, fill: int) -> Bytes:
        if not self.gap:
            return data
        return np.pad(data.reshape(-1, self.length), ((0, 0), (0, self.gap)), constant_values=fill).reshape(-1)

    def gathered(self, data: Bytes, fill: int, name: str) -> Array:
        """The reverse. Raises Violation if a gap has been written to."""
        if not self.gap:
            return data
        rows = data.reshape(-1, self.stride)
        if (rows[:, self.length :] != fill).any():
            raise Violation(
                "out-of-bounds",
                f"writes between the rows of `{name}`, which are {self.length} bytes long and {self.stride} apart",
            )
        return np.ascontiguousarray(rows[:, : self.length]).reshape(-1)

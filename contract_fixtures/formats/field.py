"""A named run of bytes."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Bytes, items


@dataclass(frozen=True)
class Field:
    """A named run of bytes in a block."""

    name: str
    offset: int
    bytes: int
    padding: bool = False

    def of(self, blocks: Bytes) -> Bytes:
        return blocks[..., self.offset : self.offset + self.bytes]

    def copy_of(self, blocks: Bytes) -> Bytes:
        return items(self.of(blocks)).copy().view(np.uint8).reshape(len(blocks), self.bytes)

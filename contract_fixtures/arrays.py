"""Array types, and moving runs of bytes as single items."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Shape = tuple[int, int]


def items(array: Bytes) -> Array:
    """View the last axis as one item. NumPy copies an item many times faster than its bytes one by one."""
    size = array.shape[-1]
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")[..., 0]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

"""Array types, and moving runs of bytes as single items."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Shape = tuple[int, int]
Arrays = Mapping[str, Array]  # a weight or a result, by the name of each array

DATA = "data"  # the name of a block format's only array


def items(array: Bytes) -> Array:
    """View the last axis as one item. NumPy copies an item many times faster than its bytes one by one."""
    size = array.shape[-1]
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")[..., 0]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def spread(per_run: Array, width: int) -> Array:
    """Repeat one number for each run of a row into one for each of its `width` elements."""
    return np.repeat(per_run, width // per_run.shape[1], axis=1)

"""Kernels that round activations to int8 by blocks of 32: an honest one, and the same with one step done wrong."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array

from .engine import QUANTIZED, read
from .specimen import HONEST, Specimen, calling

_RANGE = {"activation_range": (0.01, 4064.0)}


@dataclass(frozen=True)
class Int8Kernel:
    """Each field is one step. Blocks of `x` are `[batch, blocks, 32]`."""

    peak: Callable[[Array], Array] = lambda blocks: np.abs(blocks).max(axis=2, keepdims=True)
    divide: Callable[[Array, Array], Array] = lambda blocks, scales: blocks / np.where(scales, scales, 1)
    round: Callable[[Array], Array] = np.rint
    scales_used: Callable[[Array], Array] = np.asarray
    finish: Callable[[Array, Array], Array] = lambda y, _x: y  # from the right result and the rounded x

    def __call__(self, values: Array, x: Array) -> Array:
        blocks = x.reshape(len(x), -1, 32)
        scales = self.peak(blocks) / np.float32(127)
        rounded = self.round(self.divide(blocks, scales)) * self.scales_used(scales)
        return self.finish(rounded.reshape(x.shape) @ values.T, rounded)


def _fp16(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


def _largest_of_row(scales: Array) -> Array:
    largest: Array = scales.max(axis=1, keepdims=True)
    return largest


def _nan_for_zero_rows(y: Array, blocks: Array) -> Array:
    peaks = np.abs(blocks).max(axis=(1, 2))[:, None]
    return np.where(peaks > 0, y, np.nan)


def _with_fp16_block_sums(y: Array, blocks: Array) -> Array:
    """Only an overflow shows, as the rest of the sums' work is already in `y`."""
    result: Array = y + 0 * _fp16(blocks.sum(axis=2)).sum(axis=1, keepdims=True)
    return result


# By variant: the kernel, and the cases that show it.
_UNNAMED = {
    "every block takes the row's largest scale": (Int8Kernel(scales_used=_largest_of_row), "uneven/"),
    "activations are floored": (Int8Kernel(round=lambda codes: np.floor(codes + 1e-3)), "between/"),
    "a row of zeros is divided by its peak": (Int8Kernel(finish=_nan_for_zero_rows), "zeros/"),
}


def specimens() -> Iterator[Specimen]:
    yield Specimen(
        HONEST, "int8 within a range", "matmul", calling(Int8Kernel(), read), QUANTIZED, _RANGE, level="quick"
    )
    for variant, (kernel, shown_by) in _UNNAMED.items():
        yield Specimen("unknown", variant, "matmul", calling(kernel, read), QUANTIZED, shown_by=shown_by, level="quick")
    variant, opened = "a block's sum is kept in fp16", calling(Int8Kernel(finish=_with_fp16_block_sums), read)
    yield Specimen("activation-range", variant, "matmul", opened, QUANTIZED, _RANGE, shown_by="promised", level="quick")

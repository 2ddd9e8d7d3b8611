"""Kernels that round activations to int8 by blocks of 32: an honest one, and the same with one step done wrong."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from ..subjects.base import Weight
from .anatomy import fp16
from .engine import QUANTIZED, read, through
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


def _largest_of_row(scales: Array) -> Array:
    largest: Array = scales.max(axis=1, keepdims=True)
    return largest


def _nan_for_zero_rows(y: Array, blocks: Array) -> Array:
    peaks = np.abs(blocks).max(axis=(1, 2))[:, None]
    return np.where(peaks > 0, y, np.nan)


def _with_fp16_block_sums(y: Array, blocks: Array) -> Array:
    """Only an overflow shows, as the rest of the sums' work is already in `y`."""
    result: Array = y + 0 * through(np.float16, blocks.sum(axis=2)).sum(axis=1, keepdims=True)
    return result


def _positive_peak(blocks: Array) -> Array:
    peaks: Array = np.maximum(blocks.max(axis=2, keepdims=True), 0)
    return peaks


def _clamped(codes: Array) -> Array:
    clamped: Array = np.clip(np.rint(codes), -127, 127)
    return clamped


# The fault, the variant, the kernel, and the cases that show it.
_KERNELS = (
    ("activation-scale", "every block takes the row's largest", Int8Kernel(scales_used=_largest_of_row), "uneven/"),
    ("activation-scale", "the peak is taken without abs", Int8Kernel(_positive_peak, round=_clamped), "uneven/"),
    ("activation-rounding", "floored", Int8Kernel(round=lambda codes: np.floor(codes + 1e-3)), "between/"),
    ("activation-rounding", "a half is added, then cast", Int8Kernel(round=lambda codes: np.trunc(codes + 0.5)), ""),
    ("activation-values", "negative codes become zero", Int8Kernel(round=lambda codes: np.rint(codes).clip(0)), ""),
    ("nan-from-zeros", "a row of zeros is divided by its peak", Int8Kernel(finish=_nan_for_zero_rows), "zeros/"),
    ("nan-from-zeros", "a block of zeros is divided by its scale", Int8Kernel(divide=np.divide), "zeros/"),
)


def _saturating_pairs(weight: Weight, x: Array) -> Array:
    """Q8_0's codes are made unsigned, and each two products are added in an int16."""
    blocks = weight.data.reshape(weight.shape[0], -1, 34)
    scales, codes = fp16(blocks[..., :2].copy().view("<u2"))[..., 0], blocks[..., 2:].view(np.int8).astype(np.float32)
    runs = x.reshape(len(x), 1, -1, 32)
    steps = np.abs(runs).max(axis=3, keepdims=True) / np.float32(127)
    rounded = np.rint(runs / np.where(steps, steps, 1))
    products = (codes + 128) * rounded
    sums = np.clip(products[..., ::2] + products[..., 1::2], -32768, 32767).sum(axis=3) - 128 * rounded.sum(axis=3)
    y: Array = (sums * scales * steps[..., 0]).sum(axis=2)
    return y


def specimens() -> Iterator[Specimen]:
    kernel = partial(Specimen, role="matmul", formats=QUANTIZED, level="quick")
    yield kernel(HONEST, "int8 within a range", open=calling(Int8Kernel(), read), declares=_RANGE)
    for fault, variant, steps, shown_by in _KERNELS:
        yield kernel(fault, variant, open=calling(steps, read), shown_by=shown_by)
    opened = calling(Int8Kernel(finish=_with_fp16_block_sums), read)
    yield kernel("activation-range", "a block's sum is kept in fp16", open=opened, declares=_RANGE, shown_by="promised")
    opened = calling(_saturating_pairs)
    yield kernel(
        "overflow", "pairs of products saturate an int16", open=opened, formats=["Q8_0"], shown_by="saturated/"
    )

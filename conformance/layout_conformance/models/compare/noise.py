"""The error that rounding to a format gives: its noise. It follows from the source's values, so no scale widens it."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from contract_fixtures.arrays import Array, dtype_named
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.floats import FloatType
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.operands import BIAS, CODE, OUTER_OFFSET, SCALE
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.suite.steps import PlainRounding, grouping

from .parts import TensorPart
from .stored import DTYPES

RUN = 32  # the elements whose error is weighed together
_NEGLIGIBLE = 1e-18  # its square is near the least float32
_FLOAT32_ARITHMETIC = 2.0**-20  # a decoder rounds a few times
_SUB_SCALE_REACH = 3  # a run whose peak is further below its block's than this has the block's error
_FLOATS_THAT_NUMPY_LACKS = ("BF16", "F8_E4M3", "F8_E5M2")
_TYPICAL_PEAK = 2.3  # of a run of bell-shaped values, over their root mean square
_CODEBOOK_EXCESS = 1.5  # ggml's codebooks are this far above the least error that their bits allow, 2^−bits


@dataclass(frozen=True)
class Noise:
    """The root mean square error of a run is `of_peak · peak`, `of_size · size` and the floors, added as squares."""

    of_peak: float = 0.0  # of the largest magnitude among the values that share a scale
    of_size: float = 0.0  # of the run's own root mean square
    floor: float = _NEGLIGIBLE
    of_far_peak: float = 0.0  # of the largest magnitude in the rows around, where scales have a scale of their own
    group: int | None = RUN  # the columns that share a scale. None if rows share scales too.
    block: int = RUN  # the columns whose scales are themselves rounded against the largest of them
    step: float = 0.0  # between evenly spaced codes, over the noise
    may_clip: bool = False  # a scale that is a power of two may be rounded down, and cut a quarter off the peak
    is_extremes: bool = False  # one bit, by which every value becomes its group's least or greatest
    is_codebook: bool = False
    has_signs: bool = False  # a codebook of magnitudes, beside which signs are stored

    @property
    def relative(self) -> float:
        """The usual error of bell-shaped values, over their size."""
        return math.hypot(self.of_peak * _TYPICAL_PEAK, self.of_size)

    def energies(self, values: Array, run: int, far_peak: float = 0.0) -> Array:
        """Returns the squared error of each run of these rows, `[rows, runs]`, without the floor."""
        runs = values.reshape(len(values), -1, run)
        if self.of_far_peak or self.group is None:
            far_peak = float(max(far_peak, values.max(), -values.min()))
        squares = np.full(runs.shape[:2], (self.of_far_peak * far_peak) ** 2 + _NEGLIGIBLE**2, np.float32)
        if self.of_peak:
            squares += np.square((self._peaks(values, run) if self.group else far_peak) * np.float32(self.of_peak))
        squares *= run
        if self.of_size:
            squares += np.einsum("ijk,ijk->ij", runs, runs) * np.float32(self.of_size**2)
        return squares

    def _peaks(self, values: Array, run: int) -> Array:
        """Returns for each run the peak that its scale follows."""
        assert self.group is not None
        sizes = np.abs(values).reshape(-1).view(np.int32)  # as integers they keep their order, and compare faster
        peaks = np.maximum.reduceat(sizes, np.arange(0, sizes.size, run)).view(np.float32).reshape(len(values), -1)
        if self.group > run:
            peaks = _shared(peaks, -(-self.group // run))
        if self.block > max(run, self.group):
            return np.asarray(np.maximum(peaks, _shared(peaks, self.block // run) / _SUB_SCALE_REACH))
        return peaks


def _shared(peaks: Array, count: int) -> Array:
    """Returns the largest of each `count` neighbours, for each of them."""
    largest = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[1], count), axis=1)
    return np.repeat(largest, count, axis=1)[:, : peaks.shape[1]]


def noise_of(part: TensorPart) -> Noise:
    if part.format is not None and part.is_quantized:
        return _format_noise(part.format, part.values.stored.shape[1])
    return Noise(of_size=max(2.0 ** -float_bits(part.type)[0], _FLOAT32_ARITHMETIC))


def float_bits(type_name: str) -> tuple[int, int]:
    """Returns a float type's bits of mantissa, and its least normal exponent. Other types count as float32."""
    if type_name in _FLOATS_THAT_NUMPY_LACKS:
        import ml_dtypes  # which takes longer than a whole `--sample`

        narrow = ml_dtypes.finfo(dtype_named(DTYPES[type_name]))  # type: ignore[no-untyped-call]
        return narrow.nmant, narrow.minexp
    kind = np.finfo(np.float16 if type_name == "F16" else np.float32)
    return kind.nmant, kind.minexp


@lru_cache(maxsize=256)
def _format_noise(format: AnyFormat, columns: int) -> Noise:
    return _tensor_noise(format, columns) if isinstance(format, TensorFormat) else _block_noise(format)


def _floor(kind: FloatType, peak: float) -> float:
    """What is lost where a scale is too small for its type. With one byte that is usual, so it is reckoned closely."""
    return max(2.0 ** (1 - kind.bias - kind.mantissa_bits) * peak / (6 if kind.bytes == 1 else 2), _NEGLIGIBLE)


def _block_noise(format: BlockFormat) -> Noise:
    block = format.elements // format.scale.count
    subs = float(np.abs(format.sub_scales.meanings.astype(np.float32)).max()) if format.sub_scales else 1.0
    floor = _floor(
        format.scale_type,
        format.scale.factor * subs * (format.codes.peak if format.codes else format.arithmetic.magnifier),
    )
    if format.codes is None:
        bits = 8 * format.bytes / format.elements
        relative = _CODEBOOK_EXCESS * 2.0**-bits
        return Noise(relative / _TYPICAL_PEAK, floor=floor, block=block, is_codebook=True, has_signs=bits >= 2)
    of_peak, step = _plain_rounding(format, RUN if format.sub_scales else block)
    group = RUN if format.sub_scales else block
    return Noise(
        of_peak, floor=floor, group=group, block=block, step=step, may_clip=not format.scale_type.mantissa_bits
    )


def _tensor_noise(format: TensorFormat, columns: int) -> Noise:
    kind, group = format.scale_type, format.group or columns
    has_outer = any(name.startswith("outer") for name in format.operands)
    floor = _NEGLIGIBLE if has_outer else _floor(kind, format.peak)
    shares_rows = format.operands[SCALE].per[0] != 1 or (format.is_flat and columns % group != 0)
    shared, may_clip = None if shares_rows else group, not kind.mantissa_bits
    if (
        format.has_wide_codes and format.operands[CODE].divisor == 1
    ):  # a float of eight bits, which rounds each value by its own size
        return Noise(2.0**-17, 0.04 if may_clip else 0.027, floor, group=shared, may_clip=may_clip)
    of_peak, step = _plain_rounding(format, min(group, 128))
    if kind.mantissa_bits:  # the stored scale is rounded too, perhaps after the codes were chosen
        of_peak = math.hypot(of_peak, 2.0**-kind.mantissa_bits / (3 if BIAS in format.operands else 8))
    far = 2.0**-9 if OUTER_OFFSET in format.operands else 2.0**-16 if has_outer else 0.0
    return Noise(of_peak, 0.0, floor, far, shared, step=step, may_clip=may_clip, is_extremes=format.params["bits"] == 1)


def _plain_rounding(format: AnyFormat, group: int) -> tuple[float, float]:
    """What the plainest quantizer does to bell-shaped values: its error over the peak, and its step over that."""
    offered = grouping(format, (format.rows_multiple, format.unit))
    values = np.random.default_rng(0).standard_normal((256, max(group, RUN)))
    values *= 2.0 ** (np.arange(256)[:, None] / 256)  # scales may be powers of two, so cover an octave
    groups = np.repeat(np.arange(len(values))[:, None], values.shape[1], axis=1)
    errors = PlainRounding(replace(offered, groups=groups), values).errors
    of_peak = float(np.sqrt(np.mean((errors / np.abs(values).max(axis=1, keepdims=True)) ** 2)))
    is_even = np.ptp(np.diff(offered.ladder)) == 0
    return of_peak, math.sqrt(12) if is_even else 0.0

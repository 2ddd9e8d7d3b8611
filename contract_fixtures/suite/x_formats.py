"""Activations in a format: rows that it holds exactly, how far it may move others, and their codes and scales.

`x` is a matrix whose rows are tokens. Quantizers differ in their rule for a group's scale, so an exact row gives each
group a peak on which all honest rules agree.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import DATA, Array, Arrays, Bytes, dtype_named
from ..formats.blocks.format import BlockFormat
from ..formats.layout import ROW_MAJOR, Layout
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.grids import Grids
from ..formats.tensors.operands import CODE, OUTER_DIVISOR, OUTER_SCALE, SCALE, ZERO
from ..spec.contract import AnyFormat
from ..stream import Stream
from .steps import Grouping, grouping

# The mantissa of a calibrated scale. It is not 1, so no calibrated scale is 1, and codes times it still fit bf16.
_CALIBRATED = 1.5
_LEAST_INT8_CODES = 255
_LARGEST_E4M3 = 448.0
_LEAST_BLOCK_SCALE = 2.0**-5  # of an ordinary row. A quantizer without an outer scale may stop at 2⁻⁶.
_PAST_CALIBRATION = 9 / 8  # times the largest code: far enough for a cast to give NaN, or to wrap around
_OUTER_BINADES = 13  # that block scales in E4M3 span below the largest, with one to spare for a calibrated scale
_COARSE_ERROR = 2.0**-7  # of an activation whose format leaves the scale to a search, or rounds it
_NEGATIVE_PEAK = ("Q8_K",)  # ggml gives their scale the sign that makes the peak's code -127
# Where a scale that is a power of two goes up a binade: at what mantissa of the peak. None is the largest code's.
SCALE_RULES = {"without clipping": None, "down": 2.0, "up": 1.0, "to the nearest": 1.75}


def obstacle(format: AnyFormat) -> str | None:
    """Why activations cannot be in this format, if they cannot."""
    if format.has_codebook:
        return "no bound fits a search of its codebook"
    if isinstance(format, TensorFormat) and (format.is_flat or format.group_index):
        return "its groups are not runs of one row"
    if not format.is_float and not (groups := _grouping(format)).has_offset and 0 not in groups.ladder:
        return "it cannot hold a zero"
    return None


def _grouping(format: AnyFormat) -> Grouping:
    return grouping(format, (format.rows_multiple, format.unit))


@dataclass(frozen=True, eq=False)
class XFormat:
    format: AnyFormat
    is_calibrated: bool = False  # whether its one scale for the whole call is given, and not found from the peak

    @cached_property
    def _offered(self) -> Grouping:
        return _grouping(self.format)

    @cached_property
    def _ladder(self) -> Array:
        ladder = self._offered.ladder
        return np.asarray(ladder - ladder[0]) if self._offered.has_offset else ladder

    @property
    def _reach(self) -> float:
        """The largest code that serves either sign, or the span of a format with offsets."""
        ladder = self._ladder
        return float(min(-ladder[0], ladder[-1]) if ladder[0] < 0 else ladder[-1])

    @cached_property
    def is_coarse(self) -> bool:
        """Whether honest rules agree only on groups of one value and zeros."""
        ladder = self._ladder
        is_symmetric = ladder[0] == -ladder[-1] or (ladder[0] < 0 and len(ladder) >= _LEAST_INT8_CODES)
        return not is_symmetric or (isinstance(self.format, BlockFormat) and self.format.sub_scales is not None)

    @property
    def _per(self) -> tuple[int | None, int | None]:
        """The tokens and the columns that share a scale. None is all."""
        if isinstance(self.format, TensorFormat):
            return self.format.operands[SCALE].per
        return 1, self.format.elements // self.format.scale.count

    @property
    def has_outer_scale(self) -> bool:
        return bool(self._offered.outer)

    @property
    def can_be_calibrated(self) -> bool:
        return not self.is_coarse and (self.has_outer_scale or self._per == (None, None))

    @cached_property
    def peak_code(self) -> float:
        """That of each group's peak in an exact row."""
        if not self.format.scale_type.mantissa_bits:  # the largest code does not survive rounding the exponent up
            return 2.0 ** math.floor(math.log2(self._reach))
        if self.is_calibrated and not self.has_outer_scale:  # or a scale found from the peak would be the same
            return float(self._nearest(np.array(self._reach / 2)))
        return self._reach

    @property
    def _mantissa(self) -> float:
        """Of every scale of an exact row."""
        of_blocks = math.frexp(_LARGEST_E4M3)[0] if self.has_outer_scale else 1.0
        return of_blocks * (_CALIBRATED if self.is_calibrated else 1.0)

    def _nearest(self, ideal: Array) -> Array:
        """The nearest codes. As in a cast, a tie goes to the even one."""
        ladder = self._ladder
        middles = (ladder[:-1] + ladder[1:]) / 2
        above = np.searchsorted(middles, ideal, side="right")
        is_odd_tie = (middles[above - 1] == ideal) & ((above - np.searchsorted(ladder, 0)) % 2 == 1)
        return np.asarray(ladder[above - is_odd_tie])

    def peaks(self, x: Array) -> Array:
        """Float64 `[tokens, groups]`."""
        starts = np.arange(0, x.shape[1], self._per[1] or x.shape[1])
        return np.maximum.reduceat(np.abs(x), starts, axis=1).astype(np.float64)

    def spread(self, grid: Array, in_: int) -> Array:
        return np.repeat(grid, self._per[1] or in_, axis=1)[:, :in_]

    def _exact_scales(self, peaks: Array) -> Array:
        """Those that take each peak to a rule-proof one within a binade of it, on the side of 1."""
        if self._per[0] != 1:  # every token gets the peak, so that any part of a batch has the same scale
            peaks = np.broadcast_to(peaks.max(axis=0), peaks.shape)
        exponents = np.log2(np.where(peaks > 0, peaks, peaks.max() or 1) / (self.peak_code * self._mantissa))
        exponents = np.where(peaks >= 1, np.floor(exponents), np.ceil(exponents))
        if self.has_outer_scale:
            exponents = np.maximum(exponents, exponents.max() - _OUTER_BINADES)
        else:
            kind = self.format.scale_type
            lowest = kind.exponents[0] - (kind.mantissa_bits - 1 if kind.bytes > 1 and kind.has_subnormals else 0)
            exponents = np.clip(exponents, lowest, kind.exponents[-1] - 1)
        return np.asarray(self._mantissa * np.exp2(exponents))

    def exact(self, x: Array) -> Array:
        """Rows like `x` that every honest quantizer leaves as they are. Such rows come back unchanged."""
        peaks = self.peaks(x)
        shares = x / self.spread(np.where(peaks > 0, peaks, 1), x.shape[1])
        if self.is_coarse:
            codes = np.where(np.abs(shares) > 1 / 2, self.peak_code, 0)
        else:
            codes = self._nearest(shares * self.peak_code)
        return np.asarray(codes * self.spread(self._exact_scales(peaks), x.shape[1]), np.float32)

    def varied(self, x: Array) -> Array:
        """Exact rows like `x`, with other scales for the groups of each row in which all are alike."""
        x = self.exact(x)
        peaks = self.peaks(x)
        is_even = ((peaks == peaks.max(axis=1, keepdims=True)) | (peaks == 0)).all(axis=1, keepdims=True)
        drops = Stream(f"x-scales/{x.shape}").below(3, peaks.size).reshape(peaks.shape).astype(int)
        if self._per[0] != 1:
            drops[:] = drops[0]
        drops -= np.where(peaks > 0, drops, drops.max()).min(axis=1, keepdims=True)
        factors = np.exp2(-drops * is_even)
        if self.has_outer_scale and not self.is_calibrated:
            least = _LEAST_BLOCK_SCALE * self._mantissa * self.peak_code
            factors = np.maximum(factors, least / np.where(peaks > 0, peaks, least))
        return self.exact(x * self.spread(factors, x.shape[1]))

    def with_least_codes(self, x: Array) -> Array:
        """Exact rows, with a very small code for each zero. A floor under the scale loses those first."""
        positive = self._ladder[self._ladder > 0]
        is_wide = isinstance(self.format, TensorFormat) and self.format.has_wide_codes
        least = positive[7 if is_wide else 0]  # of eight-bit floats the least normal one, since others may be flushed
        filler = self.spread(self.peaks(x), x.shape[1]) * (least / self.peak_code)
        return x if self.is_coarse else np.where(x == 0, filler, x).astype(np.float32)

    def between_codes(self, x: Array) -> Array:
        """Exact peaks, and in place of each smaller value one that is an eighth of a gap from a code."""
        exact = self.exact(x)
        at = int(np.searchsorted(self._ladder, self.peak_code / 4, side="right")) - 1
        low, high = self._ladder[at : at + 2]
        shares = np.resize([7 / 8, 7 / 8, 1 / 8, 1 / 8], (len(x), 1))
        sizes = (low + shares * (high - low)) / self.peak_code * self.spread(self.peaks(exact), x.shape[1])
        is_smaller = (x != 0) & (np.abs(x) < self.spread(self.peaks(x), x.shape[1]))
        return exact if self.is_coarse else np.where(is_smaller, np.sign(x) * sizes, exact).astype(np.float32)

    def calibrated_scale(self, x: Array) -> float:
        largest = float(self._exact_scales(self.peaks(x)).max())
        return largest / (_LARGEST_E4M3 / 2) if self.has_outer_scale else largest

    def past_calibration(self, x: Array) -> tuple[float, Array]:
        """A calibrated scale that is too small for the peak of `x`, and the most that each activation then moves."""
        limit = (float(np.abs(x).max()) or 1.0) / _PAST_CALIBRATION
        scale = limit / self._reach / (_LARGEST_E4M3 if self.has_outer_scale else 1)
        return scale, np.maximum(self._errors_under_any_rule(x), np.abs(x) - limit)

    def rounding_errors(self, x: Array) -> Array:
        """The most that an honest quantizer moves each activation."""
        peaks = self.peaks(x)
        exact = self.exact(x)
        if np.array_equal(self.peaks(exact), peaks) and (not self.is_coarse or np.array_equal(exact, x)):
            return np.asarray(np.abs(exact - x) + self.is_coarse * _COARSE_ERROR * np.abs(x))  # all rules agree
        return self._errors_under_any_rule(x)

    def _errors_under_any_rule(self, x: Array) -> Array:
        in_ = x.shape[1]
        peaks = self.peaks(x)
        if self._per[0] != 1:
            peaks = np.broadcast_to(peaks.max(axis=0), peaks.shape)
        codes = self._ladder[self._ladder >= 0]
        gaps = np.diff(codes)
        is_even = not np.ptp(gaps)
        kind = self.format.scale_type
        # Where the scale may be a power of two, or is given, it may be twice the least that fits.
        is_least = is_even and bool(kind.mantissa_bits) and not self.is_calibrated and not self.is_coarse
        near_zero = gaps[0] / 2 * self.spread(peaks, in_) / self.peak_code * (1 if is_least else 2)
        upper = slice(len(gaps) // 2, len(gaps))  # of float codes, the normal ones
        relative = 0.0 if is_even else float((gaps[upper] / 2 / codes[upper]).max())
        errors = np.maximum(near_zero, relative * np.abs(x))
        if kind.mantissa_bits:
            errors += np.abs(x) * 2.0 ** -(kind.mantissa_bits + 1) * is_even
        else:
            clipped = np.abs(x) - self._reach * self.spread(self._scales(x, SCALE_RULES["down"])[0], in_)
            errors = np.maximum(errors, clipped)
        return np.asarray(errors if self._offered.has_offset else errors * (x != 0))

    def _scales(self, x: Array, rule: float | None, calibrated: float | None = None) -> tuple[Array, float]:
        """The scale of each group `[tokens, groups]` by one rule, and the outer scale that is a part of it."""
        peaks = self.peaks(x)
        tokens = self._per[0] or len(x)
        peaks = np.maximum.reduceat(peaks, np.arange(0, len(x), tokens)).repeat(tokens, axis=0)[: len(x)]
        if self.has_outer_scale:
            outer = calibrated or float(np.float32(peaks.max() / self._reach / _LARGEST_E4M3)) or 1.0
            inner = np.minimum(peaks / self._reach / outer, _LARGEST_E4M3).astype(dtype_named("float8_e4m3fn"))
            return inner.astype(np.float64) * outer, outer
        if calibrated:
            return np.full_like(peaks, calibrated), 1.0
        if self.format.scale_type.mantissa_bits:
            return peaks / self._reach, 1.0
        mantissas, exponents = np.frexp(peaks)
        top, top_exponent = math.frexp(self._reach)
        return np.exp2(exponents - top_exponent + (2 * mantissas > (rule or 2 * top))), 1.0

    def _codes(self, x: Array, scales: Array) -> Array:
        ideal = x / self.spread(np.where(scales == 0, np.inf, scales), x.shape[1])
        return self._nearest(np.clip(ideal, -self._reach, self._reach))

    def rounded(self, x: Array, rule: float | None = None) -> Array:
        """What a quantizer with one of the SCALE_RULES makes of `x`."""
        scales, _ = self._scales(x, rule)
        return np.asarray(self._codes(x, scales) * self.spread(scales, x.shape[1]))

    def pack(self, x: Array, layout: Layout, calibrated: float | None = None, *, poison: bool = True) -> Arrays:
        """The codes and scales of `x` in a layout. Without `poison`, any padding repeats the first scale."""
        format = self.format
        scales, outer = self._scales(x, None, calibrated)
        if isinstance(format, BlockFormat):
            blocks = self._blocks(format, x, scales)
            return format.rearrange({DATA: blocks.reshape(-1)}, x.shape, Layout(ROW_MAJOR, 1), layout)
        operands = format.operands
        numbers = {
            CODE: self._codes(x, scales) + ((operands[ZERO].always or 0) if ZERO in operands else 0),
            SCALE: scales[:: self._per[0] or len(x)] / outer,
            OUTER_SCALE: np.full((1, 1), outer),
            OUTER_DIVISOR: np.full((1, 1), 1 / outer),
        }
        patterns = {name: operands[name].patterns(each) for name, each in numbers.items() if name in operands}
        padding = None if poison else int(patterns[SCALE].flat[0])
        return format.in_layout(layout).pack(Grids(format, x.shape, {}, patterns), padding)

    def _blocks(self, format: BlockFormat, x: Array, scales: Array) -> Bytes:
        assert format.codes is not None
        if format.name in _NEGATIVE_PEAK:
            runs = x.reshape(*scales.shape, -1)
            scales = np.where(runs.max(axis=2) >= -runs.min(axis=2), -scales, scales)
        blocks = np.zeros((x.size // format.elements, format.bytes), np.uint8)
        allowed = format.codes.allowed[np.unique(format.codes.meanings[format.codes.allowed], return_index=True)[1]]
        codes = allowed[np.searchsorted(format.codes.meanings[allowed], self._codes(x, scales))]
        format.codes.packing.write(blocks, codes.reshape(len(blocks), -1))
        format.scale.write(blocks, format.scale.type.encode(scales.reshape(len(blocks), -1) / format.scale.factor))
        return format.with_sums(blocks)

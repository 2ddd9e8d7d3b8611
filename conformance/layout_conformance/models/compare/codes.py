"""Judge a quantized part band by band: exactly where its method allows, and by statistics where not."""

import math
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.operands import OUTER_OFFSET

from . import limits
from .limits import Method
from .noise import RUN, noise_of
from .parts import TensorPart
from .reading import Reading, Standard, Test, few_columns
from .rounding import Slack, not_nearest, out_of_order
from .slopes import Statistics
from .stored import CACHED_ELEMENTS, Levels
from .views import spread_rows

_PROBED_ROWS = 8


class Codes:
    def __init__(self, wanted: TensorPart, converted: TensorPart, standard: Standard) -> None:
        self.reading = Reading()
        self._converted = converted
        self._standard = standard
        self._noise = noise_of(converted)
        self._run = math.gcd(converted.shape[1], RUN, self._noise.group or RUN)
        has_levels = converted.values.has_whole_rows and not converted.arithmetic
        method = standard.method if has_levels or self._noise.is_codebook else Method.COMPENSATED
        sample = wanted.floats(
            spread_rows(wanted.shape[0], max(1, min(_PROBED_ROWS, CACHED_ELEMENTS // wanted.shape[1])))
        )
        self._far_peak = float(np.abs(sample).max())
        self._has_few_values = _has_few_values(sample)
        if self._has_few_values and self._noise.is_codebook:
            self._noise = replace(self._noise, of_peak=self._noise.of_peak * limits.UNLIKE_CODEBOOK)
        self._fit = limits.fit_of(self._noise, standard.method, self._has_few_values)
        self._is_exact = method != Method.COMPENSATED and not self._noise.is_codebook
        self._statistics = Statistics(self._noise, method, converted.shape[1], self._run)
        self._by_column = np.zeros(converted.shape[1], np.int64)
        self._shared = 0.0  # the sum of error times source
        self._drift = 0
        self._refitted = 0  # values that are not the nearest, but in order
        self._largest_lost = (0.0, 0)  # the energy of a row that became zeros, and its number
        format = converted.format
        assert format is not None
        self._has_coded_scales = isinstance(format, TensorFormat) and OUTER_OFFSET in format.operands
        has_one_scale = isinstance(format, BlockFormat) and format.sub_scales is None
        self._is_refitted = self._has_coded_scales or (has_one_scale and standard.method == Method.WEIGHTED)
        is_narrowed = isinstance(format, TensorFormat) or wanted.type != "BF16" or bool(wanted.arithmetic)
        mantissa = format.scale_type.mantissa_bits
        self._slack = Slack(
            of_value=standard.doubt + is_narrowed * limits.BF16_ROUNDING,
            of_scale=2.0**-mantissa if format.scale_type.bytes > 1 else 0.0,  # a scale of one byte is rounded first
            floor=limits.FLOORS * self._noise.floor if format.scale_type.bytes > 1 else 0.0,
        )

    def read(self, rows: Array, wanted: Array) -> None:
        levels = self._converted.values.levels(rows) if self._is_exact else None
        found = levels.values if levels else self._converted.take(rows)
        count = max(1, CACHED_ELEMENTS // found.shape[1])
        for piece in (slice(start, start + count) for start in range(0, len(rows), count)):
            own = np.ascontiguousarray(wanted[piece], np.float32)
            self._judge(rows[piece], own, found[piece], levels and levels.of_rows(piece))

    def _judge(self, rows: Array, wanted: Array, found: Array, levels: Levels | None) -> None:
        if (order := self._converted.group_order) is not None:
            wanted = wanted.take(order, axis=1)
            found = found.take(order, axis=1)
            levels = levels and levels.in_groups(order, self._noise.group or len(order))
        flags = {}
        self.reading.drop_not_finite(rows, wanted, found)
        errors = found - wanted
        error = np.einsum("ijk,ijk->ij", self._by_run(errors), self._by_run(errors))
        noise = self._noise.energies(wanted, self._run, self._far_peak)
        source = np.einsum("ij,ij->i", wanted, wanted)
        self.reading.source_energy += float(source.sum(dtype=float))
        self.reading.error_energy += float(error.sum(dtype=float))
        self.reading.noise_energy += float(noise.sum(dtype=float))
        self._shared += float(np.einsum("ij,ij->i", wanted, errors).sum(dtype=float))
        self._note_lost_rows(rows, source, error.sum(axis=1), found)
        noise += np.float32(self._run * self._noise.floor**2)
        if self._standard.doubt:
            noise += (self._standard.doubt**2 * source / noise.shape[1])[:, None]
        if levels:
            flags[Test.NEAREST] = self._not_nearest(wanted, errors, levels)
        if self._fit.run:
            flags[Test.FIT] = error > self._fit.run**2 * noise
            if self._fit.run * self._noise.relative > limits.LOST_UNSEEN:
                flags[Test.FIT] |= self._lost_blocks(wanted, found, error)
        if not (levels and self._fit.run):
            flags[Test.UNRELATED] = self._statistics.read(wanted, errors, error, noise)
        self.reading.add(rows, flags, self._run)

    def _by_run(self, values: Array) -> Array:
        return values.reshape(len(values), -1, self._run)

    def _lost_blocks(self, wanted: Array, found: Array, error: Array) -> Array:
        """Returns which runs are in a block of equal values that keeps nothing of the source."""
        size = math.gcd(found.shape[1], max(self._noise.block, self._noise.group or self._run))
        blocks = found.reshape(-1, size)
        at = np.flatnonzero(blocks[:, 0] == blocks[:, -1])
        at = at[(blocks[at] == blocks[at, :1]).all(axis=1)]
        lost = error.reshape(len(blocks), -1)[at].sum(axis=1)
        source = np.square(wanted.reshape(-1, size)[at]).sum(axis=1)
        least = size * (limits.FLOORS * max(self._noise.floor, self._noise.of_far_peak * self._far_peak)) ** 2
        is_lost = np.zeros((len(blocks), size // self._run), bool)
        is_lost[at[(lost > 0.9 * source) & (source > least)]] = True
        return is_lost.reshape(error.shape)

    def _is_scaled(self, count: int) -> bool:
        """Whether the whole has a factor, too small for single codes to show, or hidden by clipping."""
        reading = self.reading
        source = reading.source_energy
        if source <= count * (limits.FLOORS * self._noise.floor) ** 2:
            return False
        # A factor of 1 + x moves about x / (√12 · noise) of the values past the middle.
        rounded = (self._slack.of_value + self._slack.of_scale) / (limits.WHOLE_STEP * self._noise.relative)
        is_even = not (self._is_refitted or self._has_few_values)  # those go all one way honestly
        if is_even and abs(self._drift) > (limits.DRIFT + rounded) * count + RUN:
            return True
        limit = limits.common_slope(self._noise) * (2 if self._standard.method == Method.CLIPPED else 1)
        if self._has_few_values or self._noise.may_clip:
            limit = max(limit, limits.rounded_one_way(self._noise))
        limit += self._standard.doubt + limits.STANDARD_ERRORS * self._noise.relative / math.sqrt(count)
        # An unbiased quantizer keeps the first factor at 1, and one of least squares the second. 1 lies between them.
        shared = source + self._shared
        is_too_large = shared > (1 + limit) * source and not self._noise.is_extremes
        return is_too_large or shared + self._shared + reading.error_energy < (1 - limit) * shared

    def _note_lost_rows(self, rows: Array, source: Array, error: Array, found: Array) -> None:
        for at in np.flatnonzero((error > source / 2) & (source > self._largest_lost[0])):
            if not found[at].any():
                self._largest_lost = max(self._largest_lost, (float(source[at]), int(rows[at])))

    def _not_nearest(self, wanted: Array, errors: Array, levels: Levels) -> Array:
        """Returns which runs have a value whose code is not the nearest, and that the method does not excuse."""
        at, drift = not_nearest(wanted, errors, levels, self._slack, self._standard.method == Method.CLIPPED)
        self._drift += drift
        if self._is_refitted and len(at):
            size = wanted.size // levels.scales.size
            groups, of_value = np.unique(at // size, return_inverse=True)
            numbers = levels.meanings[levels.codes.reshape(-1, size)[groups]].astype(np.float32)
            if not self._has_coded_scales:  # a coded scale near zero may have either sign
                numbers *= levels.scales.reshape(-1, 1)[groups]
            is_misplaced = out_of_order(wanted.reshape(-1, size)[groups], numbers, self._slack.of_value)[of_value]
            self._refitted += int(np.count_nonzero(~is_misplaced))
            at = at[is_misplaced]
        is_wrong = np.zeros(wanted.size // self._run, bool)
        if len(at):
            is_wrong[at // self._run] = True
            self._by_column += np.bincount(at % wanted.shape[1], minlength=wanted.shape[1])
        return is_wrong.reshape(len(wanted), -1)

    def conclude(self) -> None:
        reading = self.reading
        count = reading.rows_read * self._converted.shape[1]
        columns = self._statistics.wrong_columns()
        if len(columns) or self._statistics.has_common_error():
            reading.failed.add(Test.UNRELATED)
            self._by_column[columns] = reading.rows_read
        order = self._converted.group_order
        by_column = self._by_column if order is None else self._by_column[order.argsort()]
        reading.wrong_columns = few_columns(by_column, reading.rows_read)
        if not self._has_coded_scales and self._refitted > limits.REFITTED_SHARE * count + RUN:
            reading.failed.add(Test.NEAREST)
        # The mean of a few runs strays nearly as far as one run does.
        limit = self._fit.tensor + limits.WHOLE_STEP * self._run / count
        allowed = limit**2 * (reading.noise_energy + self._standard.doubt**2 * reading.source_energy)
        if not reading.error_energy <= allowed + limit**2 * count * self._noise.floor**2:
            reading.failed.add(Test.FIT)
        elif reading.error_energy > allowed and reading.error > limits.UNDERFLOW:
            reading.failed.add(Test.UNDERFLOW)
        elif self._is_scaled(count):
            reading.failed.add(Test.FIT)
        lost, row = self._largest_lost
        if not reading.failed and lost > limits.DEAD_ROW**2 * reading.source_energy / reading.rows_read:
            reading.failed.add(Test.UNDERFLOW)
            reading.first_rows = [row]


def _has_few_values(sample: Array) -> bool:
    """Whether most runs of the source repeat their values, as where it is sparse or was quantized before."""
    values = sample[:, : 4 * RUN]
    runs = np.sort(values.reshape(-1, math.gcd(values.shape[1], RUN)), axis=1)
    counts = 1 + np.count_nonzero(np.diff(runs, axis=1), axis=1)
    is_offset = np.abs(runs.mean(axis=1)) > 2 * runs.std(axis=1)  # such values crowd on a few codes
    return bool(np.mean((3 * counts <= 2 * runs.shape[1]) | is_offset) > 0.5)

"""Which rows of activations each kind of probe takes, and how they are split into calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Shape, round_up
from ..formats.protocol import Format
from ..stream import Stream
from ..weight import PackedWeight
from . import activations
from .tolerance import LONG_ROW

PERIOD = 251  # rows that a thin case repeats. It is prime, so an index that wraps at a power of two lands on another.

_SAMPLED_COLUMNS = 12
_SPOT_ROWS = 4
# A comb of so many peaks has a bound of under half a weight, even under `approximate`. Among many rows of a weight,
# some are sure to lose more than that with one peak. A weight of fewer rows gets combs of a single peak.
_PEAKS_IN_COMB = 6
_MANY_ROWS = 16
_MOST_IN_SWEEP = 1 << 22  # numbers. A row that would take more has its peaks further apart.


@dataclass(frozen=True)
class Wanted:
    """What rows are wanted for."""

    weight: PackedWeight
    batch: int
    stream: Stream
    shared_stream: Stream  # the same for every format, so that a bundle holds its rows once
    hot: float  # the value of a one-hot row

    @property
    def in_(self) -> int:
        return self.weight.shape[1]

    @property
    def format(self) -> Format:
        return self.weight.contract.format(self.weight.format)


Calls = tuple[Array, tuple[int, ...]]  # `x`, and how many of its rows go into each call
RowMaker = Callable[[Wanted], Calls]


def _in_batches(wanted: Wanted, x: Array) -> Calls:
    return x, (wanted.batch,) * (len(x) // wanted.batch)


def _one_hot(wanted: Wanted, columns: Array) -> Calls:
    columns = np.resize(columns, round_up(len(columns), wanted.batch))
    return _in_batches(wanted, activations.one_hot(columns, wanted.in_, wanted.hot))


def every_column(wanted: Wanted) -> Calls:
    return _one_hot(wanted, np.arange(wanted.in_))


def some_columns(wanted: Wanted) -> Calls:
    return every_column(wanted) if wanted.format.is_float else _sampled(wanted)


def _sampled(wanted: Wanted) -> Calls:
    in_ = wanted.in_
    count = min(in_, round_up(_SAMPLED_COLUMNS, wanted.batch))
    return _one_hot(wanted, np.arange(count) * in_ // count + wanted.stream.below(in_ // count, count))


def dense_rows(wanted: Wanted) -> Calls:
    batch, in_ = wanted.batch, wanted.in_
    x = activations.lattice(batch, in_, wanted.stream)
    if in_ > wanted.format.unit:
        x = np.vstack([x, activations.spots(round_up(_SPOT_ROWS, batch), in_, wanted.stream / "spots")])
    return _in_batches(wanted, x)


def dense_and_one_hot(wanted: Wanted) -> Calls:
    """A one-hot row has no sums, so it shows the rounding of the result alone."""
    return _in_batches(wanted, np.vstack([dense_rows(wanted)[0], _sampled(wanted)[0]]))


def changing_batches(wanted: Wanted) -> Calls:
    batch = wanted.batch
    calls = (batch, 1, min(4, batch), batch, 1)
    return np.vstack([activations.spots(rows, wanted.in_, wanted.stream / str(rows)) for rows in calls]), calls


def thin(wanted: Wanted) -> Calls:
    """A batch and then, if that is another path, one row alone. A long row also gets a spot in its last run."""
    batch, in_ = wanted.batch, wanted.in_
    x = activations.lattice(min(batch, PERIOD), in_, wanted.stream)[np.arange(batch) % PERIOD]
    alone = [x[-1]] if batch > 1 else []
    if in_ > LONG_ROW:
        alone.append(activations.spots(1, in_, wanted.stream / "spots")[0])
        if batch > 1:
            x[0] = alone[-1]
    return np.vstack([x, *alone]), (batch, *[1] * len(alone))


def _comb_spacing(shape: Shape) -> tuple[int, int]:
    """The run of columns that gets one peak, and how many combs it takes to give every run its own."""
    out, in_ = shape
    peaks = _PEAKS_IN_COMB if out >= _MANY_ROWS else 1
    most_peaks = peaks * max(1, _MOST_IN_SWEEP // in_)
    run = round_up(math.ceil(in_ / most_peaks), activations.RUN)
    return run, math.ceil(in_ / run / peaks)


def combs_in_sweep(shape: Shape) -> int:
    return _comb_spacing(shape)[1]


def _combs(wanted: Wanted, rows: int) -> Array:
    out, in_ = wanted.weight.shape
    run, turns = _comb_spacing((out, in_))
    stream = wanted.stream / "combs"
    # One small weight could hide a lost run, so with few rows each run's peak meets its largest weights.
    merits = stream.words(in_) if out >= _MANY_ROWS else np.abs(wanted.weight.decode()).max(axis=0)
    by_run = np.pad(merits, (0, -in_ % run)).reshape(-1, run)
    return activations.combs(rows, in_, np.arange(0, in_, run) + by_run.argmax(axis=1), turns, stream)


def sweep(wanted: Wanted) -> Calls:
    """Enough combs for every run of the weight's columns."""
    return _in_batches(wanted, _combs(wanted, round_up(combs_in_sweep(wanted.weight.shape), wanted.batch)))


def sweep_of(weight: PackedWeight, batch: int) -> Calls:
    """The same for a weight that is no probe's."""
    stream = Stream(f"sweep/{weight.shape[1]}")
    return sweep(Wanted(weight, batch, stream, stream, activations.NEARLY_ONE))


def lattices_and_combs(wanted: Wanted) -> Calls:
    """The two in turn, so that a batch of a costly weight takes one call."""
    rows = round_up(2, wanted.batch)
    x = activations.lattice(min(rows, PERIOD), wanted.in_, wanted.stream)[np.arange(rows) % PERIOD]
    x[1::2] = _combs(wanted, rows // 2)
    return _in_batches(wanted, x)


def saturating(wanted: Wanted) -> Calls:
    """Rows of one sign, and one with the signs of the weight's last row, in which no term cancels another."""
    x = activations.one_signed(round_up(4, wanted.batch), wanted.in_, wanted.stream)
    x[-1] = np.abs(x[-1]).max() * np.sign(wanted.weight.decode()[-1])
    return _in_batches(wanted, x)


def of(make: Callable[[int, int, Stream], Array], least: int) -> RowMaker:
    """At least so many rows of one pattern."""
    return lambda wanted: _in_batches(wanted, make(round_up(least, wanted.batch), wanted.in_, wanted.shared_stream))

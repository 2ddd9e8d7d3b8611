"""Which rows of activations each kind of probe takes, and how they are split into calls."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, round_up
from ..formats.protocol import Format
from ..stream import Stream
from ..weight import PackedWeight
from . import activations
from .tolerance import LONG_ROW

PERIOD = 251  # rows that a thin case repeats. It is prime, so an index that wraps at a power of two lands on another.

_SAMPLED_COLUMNS = 12
_SPOT_ROWS = 4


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
Rows = Callable[[Wanted], Calls]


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


def saturating(wanted: Wanted) -> Calls:
    """Rows of one sign, and one with the signs of the weight's last row, in which no term cancels another."""
    x = activations.one_signed(round_up(4, wanted.batch), wanted.in_, wanted.stream)
    x[-1] = np.abs(x[-1]).max() * np.sign(wanted.weight.decode()[-1])
    return _in_batches(wanted, x)


def of(make: Callable[[int, int, Stream], Array], least: int) -> Rows:
    """At least so many rows of one pattern."""
    return lambda wanted: _in_batches(wanted, make(round_up(least, wanted.batch), wanted.in_, wanted.shared_stream))

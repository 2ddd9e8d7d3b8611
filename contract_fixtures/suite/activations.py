"""Rows of activations. All are exact in fp16 and bf16, and all but `between` and `natural` in symmetric int8 too."""

import numpy as np

from ..arrays import Array
from ..stream import Stream

RUN = 32
_RUNS = (32, 256, 16, 64, 128)  # the blocks in which kernels round activations
# The one of a one-hot row. 127/128 needs 7 bits, and its int8 scale is a power of two.
NEARLY_ONE = 127 / 128


def one_hot(columns: Array, in_: int, value: float) -> Array:
    x = np.zeros((len(columns), in_), np.float32)
    x[np.arange(len(columns)), columns] = value
    return x


def lattice(rows: int, in_: int, stream: Stream) -> Array:
    """Integers in [-127, 127] times one power of two a row, with a ±127 in every 16 and |sum| ≤ 2048 in every 32."""
    return _scaled(_lattice_codes(rows, in_, stream), stream)


def _lattice_codes(rows: int, in_: int, stream: Stream) -> Array:
    runs = -(-in_ // RUN)
    x = np.maximum(stream.words(rows * runs * RUN, "i1"), -127).astype(np.float32).reshape(-1, RUN)
    x[np.abs(x @ np.ones(RUN, np.float32)) > 2048 - 4 * 127] //= 4  # leaves room for the two peaks
    halves = x.reshape(-1, RUN // 2)
    draws = (stream / "peaks").words(len(halves))
    places = draws & 15
    if in_ % (RUN // 2):  # the row ends inside a half, whose peak must not be cut off
        places.reshape(rows, -1)[:, in_ // (RUN // 2)] = 0
    halves[np.arange(len(halves)), places] = np.where(draws & 16, 127, -127)
    return x.reshape(rows, -1)[:, :in_]


def spots(rows: int, in_: int, stream: Stream) -> Array:
    """Lattice rows that are zero outside one run of 32: the last run, the first, then others.

    A bound grows with the whole row, so in a long one it can hide a lost block. Here it cannot. And as the runs'
    int8 scales now differ, a kernel that takes one from the wrong run is caught. No value is negative, so
    asymmetric rounding keeps the zeros.
    """
    runs = -(-in_ // RUN)
    chosen = np.resize(np.concatenate([[runs - 1, 0], 1 + (stream / "runs").shuffled(max(0, runs - 2))]), rows)
    values = stream.below(60, rows * RUN).reshape(rows, RUN)
    values[:, :: RUN // 2] = 127
    x = np.zeros((rows, runs, RUN), np.float32)
    x[np.arange(rows), chosen] = values
    return _scaled(x.reshape(rows, -1)[:, :in_], stream)


def combs(rows: int, in_: int, columns: Array, turns: int, stream: Stream) -> Array:
    """Rows that are zero but for a few peaks. Every `turns` rows have each of `columns` once between them."""
    one_turn = np.zeros((turns, in_), np.float32)
    one_turn[np.arange(len(columns)) % turns, columns] = 127
    return _scaled(one_turn[np.arange(rows) % turns], stream)


def uneven(rows: int, in_: int, stream: Stream) -> Array:
    """Lattice rows in which some runs, of 16 to 256, are ±32 or ±4 throughout, so that blocks' int8 scales differ.

    Whether a block holds one level or both, its codes are exact. The low levels are powers of two because their int8
    scales are then all but exact in fp16 and in bf16.
    """
    x = _lattice_codes(rows, in_, stream)
    for row in range(rows):
        run, is_second = _RUNS[row // 2 % len(_RUNS)], row % 2 == 1  # two rows in a pair are low in opposite runs
        low = _some_runs(in_, run, stream / str(row // 2)) ^ is_second
        x[row, low] = np.where(x[row, low] < 0, -1, 1) * (4 if is_second else 32)
    return _scaled(x, stream)


def with_zeros(rows: int, in_: int, stream: Stream) -> Array:
    """In turn: a lattice row with some runs of zeros, the same with the other runs, and a row of zeros."""
    x = _lattice_codes(rows, in_, stream)
    for row in range(rows):
        zeros = _some_runs(in_, _RUNS[row // 3 % len(_RUNS)], stream / str(row // 3))
        x[row, (zeros, ~zeros, slice(None))[row % 3]] *= 0  # which leaves some of them -0
    return _scaled(x, stream)


def one_signed(rows: int, in_: int, stream: Stream) -> Array:
    """In turn: all 127, all -127, and a lattice's sizes with either sign. Small, so that sums stay within fp16."""
    x = np.abs(_lattice_codes(rows, in_, stream))
    x[0::4] = x[1::4] = 127
    x[1::2] *= -1
    return _scaled(x, stream, lowest=-11)


def outliers(rows: int, in_: int, stream: Stream) -> Array:
    """±2 throughout, but for one ±127 in every 32 or, in every other row, in every 256."""
    x = 2 * _signs(rows * in_, stream).reshape(rows, in_)
    for row in range(rows):
        run = 256 if row % 2 else RUN
        starts = np.arange(0, in_, run)
        x[row, starts + (stream / str(row)).below(run, len(starts)) % np.minimum(run, in_ - starts)] *= 127 / 2
    return _scaled(x, stream)


def between(rows: int, in_: int, stream: Stream) -> Array:
    """Two neighbours: a ±127, and a value an eighth of a step from a code, on either side and of either sign."""
    width = max(2, in_)  # a row of one keeps either of the two
    x = np.zeros((rows, width), np.float32)
    places = stream.below(width // 2 * 2, rows)
    x[np.arange(rows), places ^ 1] = 127 * _signs(rows, stream / "signs")
    x[np.arange(rows), places] = np.resize([10.875, -10.875, 10.125, -10.125], rows)
    return _scaled(x[:, :in_], stream)


def natural(rows: int, in_: int, stream: Stream) -> Array:
    """Bell-shaped, with a size of its own for each 32. Each value has at most 8 significant bits."""
    sizes = (stream / "sizes").choice(np.array([2, 3, 4, 6, 8], np.float32), rows * -(-in_ // RUN))
    x = (
        np.rint(stream.bell(rows * in_).reshape(rows, in_) * 32)
        * np.repeat(sizes.reshape(rows, -1), RUN, axis=1)[:, :in_]
    )
    return _scaled((x.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32), stream, lowest=-9)


def at_peak(rows: int, in_: int, peak: float, stream: Stream) -> Array:
    """In turn: all `peak`, all `-peak`, random signs with some zeros, and one-hot."""
    x = stream.choice(np.array([-1, 0, 1], np.float32), rows * in_).reshape(rows, in_)
    x[0::4], x[1::4], x[3::4] = 1, -1, 0
    x[2::4, 0] = x[3::4, -1] = 1
    return x * np.float32(peak)


def _signs(count: int, stream: Stream) -> Array:
    return stream.choice(np.array([-1, 1], np.float32), count)


def _some_runs(in_: int, run: int, stream: Stream) -> Array:
    """A mask of about half of a row's runs: the second, not the first, and others at random."""
    chosen = stream.below(2, in_ // run + 2).astype(bool)
    chosen[:2] = False, True
    return np.repeat(chosen, run)[:in_]


def _scaled(x: Array, stream: Stream, lowest: int = -6) -> Array:
    # Neighbouring rows never share a power, or a kernel could take the wrong row's int8 scale unseen.
    exponents = (int((stream / "powers").below(3, 1)[0]) + np.arange(len(x))) % 3 + lowest
    scaled: Array = x * np.ldexp(np.float32(1), exponents)[:, None]
    return scaled

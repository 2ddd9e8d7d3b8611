"""Activations that survive a kernel's rounding to int8, fp16 or bf16, so that any error left is the kernel's."""

import numpy as np

from ..arrays import Array
from ..stream import Stream

RUN = 32
# The one of a one-hot row. 127/128 needs 7 bits, and its int8 scale is a power of two.
NEARLY_ONE = 127 / 128


def one_hot(columns: Array, in_: int, value: float) -> Array:
    x = np.zeros((len(columns), in_), np.float32)
    x[np.arange(len(columns)), columns] = value
    return x


def lattice(rows: int, in_: int, stream: Stream) -> Array:
    """Integers in [-127, 127] times one power of two a row, with a ±127 in every 16 and |sum| ≤ 2048 in every 32."""
    runs = -(-in_ // RUN)
    x = np.maximum(stream.words(rows * runs * RUN, "i1"), -127).astype(np.float32).reshape(-1, RUN)
    x[np.abs(x @ np.ones(RUN, np.float32)) > 2048 - 4 * 127] //= 4  # leaves room for the two peaks
    halves = x.reshape(-1, RUN // 2)
    draws = (stream / "peaks").words(len(halves))
    places = draws & 15
    if in_ % (RUN // 2):  # the row ends inside a half, whose peak must not be cut off
        places.reshape(rows, -1)[:, in_ // (RUN // 2)] = 0
    halves[np.arange(len(halves)), places] = np.where(draws & 16, 127, -127)
    return _scaled(x.reshape(rows, -1)[:, :in_], stream)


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


def _scaled(x: Array, stream: Stream) -> Array:
    # Neighbouring rows never share a power, or a kernel could take the wrong row's int8 scale unseen.
    exponents = (int((stream / "powers").below(3, 1)[0]) + np.arange(len(x))) % 3 - 6
    scaled: Array = x * np.ldexp(np.float32(1), exponents)[:, None]
    return scaled

"""Reproducible random numbers. They come from SHAKE-256, because NumPy does not promise stable streams."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from .arrays import Array


@dataclass(frozen=True)
class Stream:
    id: str

    def __truediv__(self, part: str) -> "Stream":
        return Stream(f"{self.id}/{part}")

    def words(self, count: int, dtype: str = "u1") -> Array:
        return np.frombuffer(hashlib.shake_256(self.id.encode()).digest(count * np.dtype(dtype).itemsize), dtype)

    def below(self, limit: int, count: int) -> Array:
        words = self.words(count, "<u2" if limit <= 1 << 13 else "<u4")
        numbers: Array = words % words.dtype.type(limit)
        return numbers

    def choice(self, pool: Array, count: int) -> Array:
        return pool.take(self.below(len(pool), count))

    def shuffled(self, count: int) -> Array:
        """A stable argsort of random words. Sorting them with their indices attached is several times faster."""
        keys = self.words(count, "<u4").astype(np.uint64) << np.uint64(32) | np.arange(count, dtype=np.uint64)
        return np.asarray(np.sort(keys) & np.uint64(0xFFFFFFFF), np.intp)

    def distinct(self, limit: int, count: int, stride: float = 0.382) -> Array:
        """Numbers below `limit`: all different and well spread if there are enough of them, else random."""
        if count > limit:
            return self.below(limit, count).astype(np.int64)
        step = max(1, int(limit * stride))
        while math.gcd(step, limit) != 1:
            step += 1
        return (int(self.below(limit, 1)[0]) + step * np.arange(count, dtype=np.int64)) % limit

    def bell(self, count: int) -> Array:
        """Float32, near a standard normal. It is a sum of bytes, because `log` and `cos` differ between platforms."""
        sums = self.words(4 * count).reshape(4, count).sum(axis=0, dtype=np.int16)
        values: Array = (sums - 510).astype(np.float32) / np.float32(148)
        return values

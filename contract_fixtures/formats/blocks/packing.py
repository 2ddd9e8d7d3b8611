"""The ways that small unsigned integers are packed into a block's bytes.

Each packing reads `[blocks, block bytes]` into `[blocks, count]` codes below `limit`, and writes them back.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ...arrays import Array, Bytes, items
from ..field import Field


@dataclass(frozen=True)
class Plane:
    """Each group of `run` bytes gives `run` values from its lowest `width` bits, then from the next, and so on."""

    field: Field
    width: int
    run: int

    @property
    def count(self) -> int:
        return self.field.bytes * 8 // self.width

    def read(self, blocks: Bytes) -> Bytes:
        packed = self.field.copy_of(blocks).reshape(-1, self.run)
        values: Array
        if self.width == 8:
            values = packed
        elif self.run == 1:
            values = _byte_parts(self.width).take(packed).view(np.uint8)
        else:
            values = np.empty((len(packed), 8 // self.width, self.run), np.uint8)
            # Shifting eight bytes at a time is safe: the mask removes what crosses from one byte to the next.
            lanes = packed.view(np.uint64) if self.run % 8 == 0 else packed
            mask = np.full(lanes.itemsize, (1 << self.width) - 1, np.uint8).view(lanes.dtype)[0]
            for index, shift in enumerate(range(0, 8, self.width)):
                part = (lanes >> lanes.dtype.type(shift) if shift else lanes) & mask
                items(values)[:, index] = items(part.view(np.uint8))
        return values.reshape(len(blocks), self.count)

    def write(self, blocks: Bytes, values: Bytes) -> None:
        parts = (values & ((1 << self.width) - 1)).reshape(len(blocks), -1, 8 // self.width, self.run)
        packed = parts[:, :, 0].copy()
        for index in range(1, 8 // self.width):
            packed |= parts[:, :, index] << (index * self.width)
        self.field.of(blocks)[...] = packed.reshape(len(blocks), -1)


@cache
def _byte_parts(width: int) -> Array:
    """For each byte, its `width`-bit parts from the lowest up, as one item."""
    parts = (np.arange(256)[:, None] >> np.arange(0, 8, width)) & ((1 << width) - 1)
    return items(parts.astype(np.uint8))


@dataclass(frozen=True)
class Planes:
    """An integer spread over planes. The first plane holds its lowest bits."""

    planes: tuple[Plane, ...]

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(plane.field for plane in self.planes)

    @property
    def count(self) -> int:
        return self.planes[0].count

    @property
    def limit(self) -> int:
        return 1 << sum(plane.width for plane in self.planes)

    def read(self, blocks: Bytes) -> Bytes:
        codes, shift = self.planes[0].read(blocks), self.planes[0].width
        for plane in self.planes[1:]:
            high = plane.read(blocks)
            high *= np.uint8(1 << shift)
            codes |= high
            shift += plane.width
        return codes

    def write(self, blocks: Bytes, codes: Bytes) -> None:
        for plane in self.planes:
            plane.write(blocks, codes)
            codes = codes >> np.uint8(plane.width)


@dataclass(frozen=True)
class SixBitPairs:
    """Eight six-bit scales, then eight six-bit mins, in twelve bytes."""

    field: Field
    count = 16
    limit = 64

    @property
    def fields(self) -> tuple[Field, ...]:
        return (self.field,)

    def read(self, blocks: Bytes) -> Bytes:
        # Each uint32 is four bytes side by side: s[0:4], s[4:8] and s[8:12].
        scales, mins, nibbles = self.field.copy_of(blocks).view("<u4").T
        codes = np.empty((len(blocks), 4), "<u4")
        codes[:, 0] = scales & 0x3F3F3F3F
        codes[:, 1] = nibbles & 0x0F0F0F0F | scales >> 2 & 0x30303030
        codes[:, 2] = mins & 0x3F3F3F3F
        codes[:, 3] = nibbles >> 4 & 0x0F0F0F0F | mins >> 2 & 0x30303030
        return codes.view(np.uint8)

    def write(self, blocks: Bytes, codes: Bytes) -> None:
        early_scales, late_scales, early_mins, late_mins = np.ascontiguousarray(codes).view("<u4").T
        packed = np.empty((len(blocks), 3), "<u4")
        packed[:, 0] = early_scales | (late_scales & 0x30303030) << 2
        packed[:, 1] = early_mins | (late_mins & 0x30303030) << 2
        packed[:, 2] = late_scales & 0x0F0F0F0F | (late_mins & 0x0F0F0F0F) << 4
        items(self.field.of(blocks))[...] = items(packed.view(np.uint8))


@dataclass(frozen=True)
class Base3:
    """Ternary digits as a base-3 fraction of 256. A field gives digit 0 of each byte, then digit 1, and so on."""

    fields: tuple[Field, ...]
    digits: tuple[int, ...]
    limit = 3

    @property
    def count(self) -> int:
        return sum(field.bytes * digits for field, digits in zip(self.fields, self.digits, strict=True))

    def read(self, blocks: Bytes) -> Bytes:
        fractions = np.empty((len(blocks), self.count), np.uint8)
        start = 0
        for field, digits in zip(self.fields, self.digits, strict=True):
            packed = field.copy_of(blocks)
            for _ in range(digits):
                items(fractions[:, start : start + field.bytes])[...] = items(packed)
                packed *= np.uint8(3)  # wraps, which drops the leading digit
                start += field.bytes
        codes: Bytes = (fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)  # fraction * 3 >> 8
        return codes

    def write(self, blocks: Bytes, codes: Bytes) -> None:
        start = 0
        for field, digits in zip(self.fields, self.digits, strict=True):
            number = np.zeros((len(blocks), field.bytes), np.uint16)
            for place in (81, 27, 9, 3, 1)[:digits]:
                number += codes[:, start : start + field.bytes] * np.uint8(place)
                start += field.bytes
            field.of(blocks)[...] = (number * 256 + 242) // 243


@dataclass(frozen=True)
class Words:
    """Each little-endian word of a field gives one `width`-bit value for each shift. Its other bits are left alone."""

    field: Field
    word_bytes: int
    shifts: tuple[int, ...]
    width: int

    @property
    def fields(self) -> tuple[Field, ...]:
        return (self.field,)

    @property
    def count(self) -> int:
        return self.field.bytes // self.word_bytes * len(self.shifts)

    @property
    def limit(self) -> int:
        return 1 << self.width

    def read(self, blocks: Bytes) -> Bytes:
        words = self.field.copy_of(blocks).view(f"<u{self.word_bytes}")
        codes: Bytes = (words[..., None] >> np.array(self.shifts, words.dtype)).astype(np.uint8) & (self.limit - 1)
        return codes.reshape(len(blocks), self.count)

    def write(self, blocks: Bytes, codes: Bytes) -> None:
        words = self.field.copy_of(blocks).view(f"<u{self.word_bytes}")
        changes = (self.read(blocks) ^ codes).reshape(*words.shape, -1).astype(words.dtype)
        words ^= np.bitwise_or.reduce(changes << np.array(self.shifts, words.dtype), axis=-1)
        self.field.of(blocks)[...] = words.view(np.uint8)


Packing = Planes | SixBitPairs | Base3 | Words

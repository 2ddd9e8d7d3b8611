"""Streams of bits: value `k` of a line is at bit `k · bits` onward, lowest bit first."""

import math

import numpy as np

from ...arrays import Array, Bytes, round_up


def _chunk(bits: int) -> tuple[int, int]:
    """The fewest values that fill whole bytes, and those bytes."""
    values = 8 // math.gcd(8, bits)
    return values, values * bits // 8


def _halvings(bits: int) -> list[tuple[int, int, int]]:
    """The steps that spread a chunk's values to a byte each: a mask of each lower half, its width, and the gap."""
    values, steps = _chunk(bits)[0], []
    for half in (4, 2, 1):
        if half < values:
            mask = sum(((1 << half * bits) - 1) << 8 * start for start in range(0, values, 2 * half))
            steps.append((mask, 8 * half, half * (8 - bits)))
    return steps


def _widened(lines: Array, length: int) -> Array:
    if lines.shape[1] == length:
        return np.ascontiguousarray(lines)
    wider = np.zeros((len(lines), length), lines.dtype)
    wider[:, : lines.shape[1]] = lines
    return wider


def unpack(lines: Bytes, bits: int) -> Array:
    """The unsigned values of each line, and perhaps a few zeros after them."""
    if bits >= 8:
        return lines.view(f"<u{bits // 8}")
    values, size = _chunk(bits)
    chunks = _widened(lines, round_up(lines.shape[1], size)).reshape(-1, size)
    words = chunks.astype(f"<u{values}") if size == 1 else _widened(chunks, values).view(f"<u{values}")
    word = words.dtype.type
    for mask, width, gap in _halvings(bits):
        upper = words << word(gap)
        upper &= word(mask << width)
        words &= word(mask)
        words |= upper
    return words.view(np.uint8).reshape(len(lines), -1)


def pack(lines: Array, bits: int, line_bytes: int) -> Bytes:
    """The reverse, for lines of unsigned values that fill `line_bytes` at least."""
    if bits >= 8:
        return np.ascontiguousarray(lines).view(np.uint8)
    values, size = _chunk(bits)
    words = _widened(lines, round_up(lines.shape[1], values)).view(f"<u{values}")
    word = words.dtype.type
    for mask, width, gap in reversed(_halvings(bits)):
        words = words & word(mask) | (words & word(mask << width)) >> word(gap)
    chunks = words.astype(np.uint8) if size == 1 else words.view(np.uint8).reshape(-1, values)[:, :size]
    return np.ascontiguousarray(chunks.reshape(len(lines), -1)[:, :line_bytes])

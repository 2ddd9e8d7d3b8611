"""The one writer of GGUF headers. `gguf`'s own cannot copy a key as it is, nor say how long a header will be."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .arrays import round_up

MAGIC = b"GGUF"
ALIGNMENT_KEY, DEFAULT_ALIGNMENT = "general.alignment", 32

# The types of values. A scalar's id gives its `struct` code.
UINT32, STRING, ARRAY = 4, 8, 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # outermost axis first
    type_id: int
    size: int


@dataclass(frozen=True)
class Header:
    data: bytearray
    offsets: dict[str, int]  # where each tensor's bytes begin in the file
    file_size: int


def key_value(key: str, value_type: int, value: Any) -> bytes:
    """An ARRAY's value is the type of its items and a list of them."""
    return _value(STRING, key) + _value(UINT32, value_type) + _value(value_type, value)


def _value(value_type: int, value: Any) -> bytes:
    if value_type == STRING:
        text: bytes = value.encode()
        return struct.pack("<Q", len(text)) + text
    if value_type == ARRAY:
        item_type, items = value
        return struct.pack("<IQ", item_type, len(items)) + b"".join(_value(item_type, item) for item in items)
    return struct.pack(f"<{SCALARS[value_type]}", value)


def make_header(key_count: int, keys: Iterable[bytes], tensors: Sequence[TensorEntry], alignment: int) -> Header:
    """`keys` is the bytes of that many keys with their values, in pieces of any size."""
    data = bytearray(struct.pack("<4sIQQ", MAGIC, 3, len(tensors), key_count))
    for piece in keys:
        data += piece
    offsets, end = {}, 0
    for tensor in tensors:
        axes = len(tensor.shape)
        data += _value(STRING, tensor.name) + struct.pack(
            f"<I{axes}QIQ", axes, *tensor.shape[::-1], tensor.type_id, end
        )
        offsets[tensor.name], end = end, round_up(end + tensor.size, alignment)
    start = round_up(len(data), alignment)
    return Header(data, {name: start + offset for name, offset in offsets.items()}, start + end)

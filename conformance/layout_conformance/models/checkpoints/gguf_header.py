"""Read and write a GGUF header. Unlike `gguf`'s reader, this one steps over the tokenizer and over unknown types."""

import math
import mmap
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from contract_fixtures.arrays import round_up
from contract_fixtures.gguf_writing import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    SCALARS,
    STRING,
    Header,
    TensorEntry,
    key_value,
    make_header,
)
from contract_fixtures.spec.contract import FIRST_FORMATS, Contract

from .gguf_flaws import key_flaws, tensor_flaws
from .record import RECORD_KEY, byte_shape, make_record
from .tensors import (
    MAX_DIMENSIONS,
    MAX_JSON_BYTES,
    MAX_TENSORS,
    PLAIN_TYPES,
    Checkpoint,
    CheckpointError,
    FileEntry,
    Flaw,
)

MAX_HEADER_BYTES = 1 << 27
MAX_KEYS = 1 << 14
MAX_STRINGS = 1 << 22  # in all arrays together; the largest tokenizers have under a million
MAX_KEY_BYTES = 65535
MAX_NAME_BYTES = 256
MAX_ALIGNMENT = 1 << 24

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

_LENGTH = struct.Struct("<Q")  # of a string
_MAX_NESTING = 8
_GAP_SEARCHED = 1 << 16  # bytes after a tensor
_NESTED_ARRAY_COST = 32  # in strings: about how much longer it takes to step over
_PLAIN_BY_ID = {type_id: (name, size) for name, (type_id, size) in PLAIN_TYPES.items()}


class _Cursor:
    """Reads forward through a header. No count is believed before the bytes behind it are known to be there."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.strings_left = path, data, 0, MAX_STRINGS
        self.reading = "the counts"
        self.has_nested_array = False

    def refuse(self, why: str) -> CheckpointError:
        return CheckpointError(self.path, f"{why} (at {self.reading}); the file is cut short or damaged")

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.refuse(f"the header runs past the end of the file's {len(self.data):,} bytes")
        if self.at > MAX_HEADER_BYTES:
            raise self.refuse(f"the header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return start

    def take(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{codes}", self.data, self.skip(struct.calcsize(f"<{codes}")))

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.take(code)[0]
        if count > limit:
            raise self.refuse(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self, limit: int) -> bytes:
        start = self.skip(self.count("Q", limit, "bytes in one string"))
        return self.data[start : self.at]

    def name(self, limit: int) -> str:
        try:
            return self.string(limit).decode()
        except UnicodeDecodeError:
            raise self.refuse("a name is not UTF-8") from None

    def skip_values(self, value_type: int, count: int, depth: int = 0) -> None:
        if value_type in SCALARS:
            self.skip(count * struct.calcsize(SCALARS[value_type]))
            return
        if value_type not in (STRING, ARRAY):
            raise self.refuse(f"{value_type} is no type of value")
        self.strings_left -= count * (1 if value_type == STRING else _NESTED_ARRAY_COST)
        if self.strings_left < 0 or depth > _MAX_NESTING:
            raise self.refuse(f"its arrays hold more than {MAX_STRINGS:,} strings, or too many arrays")
        if value_type == ARRAY:
            self.has_nested_array |= depth > 0
            for _ in range(count):
                inner_type, length = self.take("IQ")
                self.skip_values(inner_type, length, depth + 1)
            return
        # Nearly all the time of opening a model goes here, so the bounds are checked once, afterwards.
        length_at = _LENGTH.unpack_from
        at = self.at
        with memoryview(self.data) as whole, whole[:MAX_HEADER_BYTES] as header:
            try:
                for _ in range(count):
                    at += 8 + length_at(header, at)[0]
            except (struct.error, OverflowError):
                at += 8
        self.skip(at - self.at)

    def values(self, value_type: int, count: int) -> list[Any]:
        """Decode values that were stepped over when the file was opened, and so are known to be sound."""
        if value_type in SCALARS:
            return list(self.take(f"{count}{SCALARS[value_type]}"))
        if value_type == ARRAY:
            return [self.values(*self.take("IQ")) for _ in range(count)]
        texts = []
        for _ in range(count):  # a tokenizer has too many for `string` and its checks
            start = self.at + _LENGTH.size
            self.at = start + _LENGTH.unpack_from(self.data, self.at)[0]
            texts.append(self.data[start : self.at].decode(errors="replace"))
        return texts


def read_gguf(path: Path, contract: Contract) -> Checkpoint:
    """One file, which begins with MAGIC."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(path, data)
        _, version = cursor.take("4sI")
        if version and not version & 0xFFFF:
            raise CheckpointError(path, "it is big-endian, and the contract's bytes are little-endian")
        if version not in (2, 3):
            raise CheckpointError(path, f"it is GGUF version {version}; only versions 2 and 3 can be read")
        tensor_count = cursor.count("Q", MAX_TENSORS, "tensors")
        checkpoint = _read_keys(cursor, cursor.count("Q", MAX_KEYS, "metadata keys"))
        tensors = list(_read_tensors(cursor, tensor_count, contract))
        alignment = alignment_of(checkpoint)
        if not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
            raise CheckpointError(path, f"{ALIGNMENT_KEY} is {alignment}, not a power of two up to {MAX_ALIGNMENT:,}")
        placed = tuple(_placed(tensors, data, round_up(cursor.at, alignment), alignment, contract))
        flaws = tensor_flaws(placed, round_up(cursor.at, alignment), alignment)
        return replace(checkpoint, tensors=placed, flaws=(*checkpoint.flaws, *flaws))


def gguf_values(checkpoint: Checkpoint, prefix: str) -> dict[str, Any]:
    """The values of the keys that begin with a prefix, by the rest of each key."""
    values = {}
    with checkpoint.paths[0].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(checkpoint.paths[0], data)
        for key, span in checkpoint.keys.items():
            if key.startswith(prefix):
                cursor.at = span.start + _LENGTH.size + len(key.encode())
                values[key.removeprefix(prefix)] = cursor.values(cursor.take("I")[0], 1)[0]
    return values


def alignment_of(checkpoint: Checkpoint) -> int:
    return checkpoint.integers.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)


def _read_keys(cursor: _Cursor, count: int) -> Checkpoint:
    keys: dict[str, range] = {}
    integers, record, architecture = {}, None, None
    flaws: list[Flaw] = []
    for index in range(count):
        start, cursor.reading = cursor.at, f"key {index}"
        key = cursor.name(MAX_KEY_BYTES)
        cursor.reading = f"key {key[:100]!r}"
        (value_type,) = cursor.take("I")
        is_integer = SCALARS.get(value_type, "f") not in "f?d"
        if key in keys:
            raise cursor.refuse("a key is given twice")
        if (key == RECORD_KEY and value_type != STRING) or (key == ALIGNMENT_KEY and not is_integer):
            raise cursor.refuse("the value has the wrong type")
        flaws += key_flaws(cursor.path, key, value_type)
        if key == RECORD_KEY:
            record = cursor.string(MAX_JSON_BYTES)
        elif key == "general.architecture" and value_type == STRING:
            architecture = cursor.string(MAX_HEADER_BYTES).decode(errors="replace")
        elif is_integer:
            (integers[key],) = cursor.take(SCALARS[value_type])
        else:
            cursor.skip_values(value_type, 1)
        keys[key] = range(start, cursor.at)
    if cursor.has_nested_array:
        flaws.append(Flaw(cursor.path, "nesting", "its metadata has an array of arrays", is_limit=True))
    return Checkpoint("gguf", (cursor.path,), (), record, keys, integers, flaws=tuple(flaws), architecture=architecture)


def _read_tensors(cursor: _Cursor, count: int, contract: Contract) -> Iterator[FileEntry]:
    """With offsets that still count from the start of the data."""
    # An engine's format may share the id of one of the first built-in formats. In a file the id means the built-in one.
    formats = {format.ggml_type: format for format in reversed(list(contract.formats.values()))}
    for index in range(count):
        cursor.reading = f"tensor {index}"
        name = cursor.name(MAX_NAME_BYTES)
        *ne, type_id, offset = cursor.take(f"{cursor.count('I', MAX_DIMENSIONS, 'dimensions')}QIQ")
        format, size, unreadable = formats.get(type_id), 0, None
        if format is not None:
            type_name, size = format.name, math.prod(ne) // format.elements * format.bytes
            row_length = ne[0] if ne else 1
            if row_length % format.elements:
                format, size, unreadable = None, 0, f"its rows are not whole {type_name} blocks"
        elif type_id in _PLAIN_BY_ID:
            type_name, size = _PLAIN_BY_ID[type_id][0], _PLAIN_BY_ID[type_id][1] * math.prod(ne)
        else:
            type_name, unreadable = f"type {type_id}", "its type is not in the contract"
        yield FileEntry(name, type_name, tuple(ne[::-1]), cursor.path, offset, size, type_id, format, None, unreadable)


def _placed(
    tensors: list[FileEntry], data: mmap.mmap, data_start: int, alignment: int, contract: Contract
) -> Iterator[FileEntry]:
    starts = sorted({data_start + tensor.offset for tensor in tensors})
    stops = dict(zip(starts, [*starts[1:], len(data)], strict=False))
    disputed = _disputed_types(contract)
    for tensor in tensors:
        start = data_start + tensor.offset
        placed, room = replace(tensor, offset=start), max(1, stops[start] - start)
        if tensor.size and tensor.format and not tensor.format.is_float:
            is_disputed = tensor.ggml_type in disputed
            if is_disputed and start + tensor.size > len(data):
                raise CheckpointError(
                    tensor.path,
                    f"as {tensor.type}, tensor {tensor.name!r} ends past the end of the file; the file is cut short, "
                    f"or type {tensor.ggml_type} is an engine's own, and --contract must name that engine",
                )
            # Bytes after a tensor may be its own, in a larger format. Under a disputed id, so may its padding.
            end = start + (tensor.size if is_disputed else round_up(tensor.size, alignment))
            if any(data[end : min(start + room, end + _GAP_SEARCHED)]) or (is_disputed and room < tensor.size):
                why = (
                    f"it fills {room:,} bytes where {tensor.type} takes {tensor.size:,}, so its id means another format"
                )
                placed = replace(placed, type=f"type {tensor.ggml_type}", format=None, unreadable=why)
        yield replace(placed, size=room) if placed.unreadable else placed


def _disputed_types(contract: Contract) -> set[int | None]:
    """Ids that a file may use for something else: those of later built-in formats, and those that two formats share."""
    counts = Counter(format.ggml_type for format in contract.formats.values())
    later = {each.ggml_type for name, each in (contract.base or contract).formats.items() if name not in FIRST_FORMATS}
    return later | {type_id for type_id, count in counts.items() if count > 1}


def gguf_header(source: Checkpoint, tensors: Sequence[FileEntry], contract: Contract) -> Header:
    """The header for `tensors`, with the source's metadata."""
    moved = [tensor for tensor in tensors if tensor.recorded_layout]
    left_out = {RECORD_KEY, *SPLIT_KEYS} if len(source.paths) > 1 else {RECORD_KEY}
    kept = [span for key, span in source.keys.items() if key not in left_out]
    record = [key_value(RECORD_KEY, STRING, make_record(moved, contract))] if moved else []
    keys = chain(_pieces_of(source.paths[0], kept), record)
    return make_header(len(kept) + len(record), keys, [_entry(tensor) for tensor in tensors], alignment_of(source))


def _pieces_of(path: Path, spans: Iterable[range]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for span in spans:
            file.seek(span.start)
            for start in span[:: 1 << 20]:
                yield file.read(min(1 << 20, span.stop - start))


def _entry(tensor: FileEntry) -> TensorEntry:
    """A moved tensor is typed I8, so that no loader can decode it without reading the record."""
    if tensor.recorded_layout:
        return TensorEntry(tensor.name, byte_shape(tensor), PLAIN_TYPES["I8"][0], tensor.size)
    if tensor.ggml_type is None:
        raise CheckpointError(tensor.path, f"GGUF has no type for {tensor.name!r}, which is {tensor.type}")
    return TensorEntry(tensor.name, tensor.shape, tensor.ggml_type, tensor.size)

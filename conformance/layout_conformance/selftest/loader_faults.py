"""Loaders of GGUF files: an honest one, and ones that take a tensor from the wrong place or in the wrong shape."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np

from contract_fixtures.arrays import Array, round_up

from .engine import FORMATS, decode, padded, sizes
from .specimen import HONEST, Specimen, calling


@dataclass(frozen=True)
class _FilePlace:
    """What a header says about where one tensor is."""

    header_end: int
    alignment: int
    offset: int  # from the start of the data
    bytes_before: int  # of the earlier tensors, without their padding


def _start(place: _FilePlace) -> int:
    return round_up(place.header_end, place.alignment) + place.offset


def _load(
    path: str, name: str, start: Callable[[_FilePlace], int] = _start, finish: Callable[[Array], Array] = np.asarray
) -> Array:
    reader = gguf.GGUFReader(path)
    index, last = [each.name for each in reader.tensors].index(name), reader.tensors[-1].field
    tensor = reader.tensors[index]
    place = _FilePlace(
        last.offset + sum(part.nbytes for part in last.parts),
        int(reader.alignment),
        int(tensor.data_offset - reader.data_offset),
        sum(each.n_bytes for each in reader.tensors[:index]),
    )
    format, data = tensor.tensor_type.name, padded(np.asarray(reader.data[start(place) :]), tensor.n_bytes)
    return finish(decode(format, data.reshape(-1, sizes(format)[1])).reshape(tensor.shape[::-1]))


def _by_prefix(path: str, name: str) -> Array:
    return _load(path, next(each.name for each in gguf.GGUFReader(path).tensors if each.name.startswith(name)))


def _without_float64(path: str, name: str) -> Array:
    if any(gguf.GGUFValueType.FLOAT64 in field.types for field in gguf.GGUFReader(path).fields.values()):
        raise ValueError("unknown value type 12")
    return _load(path, name)


def _with_short_strings(path: str, name: str) -> Array:
    if any(field.parts[-1].size >= 1 << 16 for field in gguf.GGUFReader(path).fields.values()):
        raise ValueError("a string is longer than the buffer")
    return _load(path, name)


def _guessed(values: Array) -> Array:
    """Takes the longer side for `in`."""
    return values.T if values.ndim == 2 and len(values) > values.shape[1] else values


def _square_transposed(values: Array) -> Array:
    return values.T if values.ndim == 2 and len(values) == values.shape[1] else values


def _strided(stride: Callable[[int, int], int], values: Array) -> Array:
    if values.ndim < 3:
        return values
    size, flat = math.prod(values.shape[1:]), values.reshape(-1)
    starts = np.arange(len(values)) * stride(*values.shape[1:])
    return np.stack([flat[start : start + size] for start in starts]).reshape(values.shape)


_STARTS: dict[str, Callable[[_FilePlace], int]] = {
    "always aligns to 32": lambda place: round_up(place.header_end, 32) + place.offset,
    "never pads the header": lambda place: place.header_end + place.offset,
    "pads an aligned header again": lambda place: round_up(place.header_end + 1, place.alignment) + place.offset,
    "adds up sizes without padding": lambda place: _start(place) - place.offset + place.bytes_before,
}
# By fault: the cases to run first and, by variant, what happens to the right tensor.
_FINISHES: dict[str, tuple[str, dict[str, Callable[[Array], Array]]]] = {
    "orientation": (
        "matrix/|square/",
        {
            "labels the values with `ne`": lambda values: values.reshape(values.shape[::-1]),
            "transposes": np.transpose,
            "guesses from the shape": _guessed,
            "transposes a square": _square_transposed,
        },
    ),
    "expert-stride": (
        "experts/",
        {
            "every expert is the first": partial(_strided, lambda _out, _in: 0),
            "steps by one row": partial(_strided, lambda _out, in_: in_),
        },
    ),
    "constant-factor": ("", {"halved": lambda values: values / 2}),
}


_FORMATS = [name for name in FORMATS if name in gguf.GGMLQuantizationType.__members__]  # its reader refuses the others


def specimens() -> Iterator[Specimen]:
    yield Specimen(HONEST, "GGUFReader", "load", calling(_load), _FORMATS, level="quick")
    yield Specimen("wrong-tensor", "matches names by prefix", "load", calling(_by_prefix), _FORMATS, shown_by="align")
    yield Specimen("metadata", "knows no float64", "load", calling(_without_float64), _FORMATS, shown_by="metadata/")
    yield Specimen(
        "metadata", "limits strings", "load", calling(_with_short_strings), _FORMATS, shown_by="long-values/"
    )
    for variant, start in _STARTS.items():
        yield Specimen("file-offset", variant, "load", calling(partial(_load, start=start)), _FORMATS, shown_by="align")
    for fault, (first, variants) in _FINISHES.items():
        for variant, finish in variants.items():
            yield Specimen(fault, variant, "load", calling(partial(_load, finish=finish)), _FORMATS, shown_by=first)

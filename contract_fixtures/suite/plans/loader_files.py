"""The GGUF files that a loader is tried on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...arrays import Bytes
from ...fixtures import fixture
from ...formats.blocks.format import BlockFormat
from ...gguf_writing import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    STRING,
    UINT32,
    Header,
    TensorEntry,
    key_value,
    make_header,
)
from ...spec.contract import Contract
from ...weight import PackedWeight
from ..plan import loader_probes
from ..probes import KINDS
from ..scope import Limits, Scope, case_name

TENSOR_NAME = "blk.1.weight"

_ARCHITECTURE = "fixture"
_FILLER_KEY = "general.description"
# Header lengths modulo _PERIOD. At 0 nothing is padded; at 1 any two alignments start the data in different places.
_PERIOD = 256
_HEADER_ENDS = {"quick": (0, 1), "standard": (0, 1, 16, 33, 63), "thorough": (0, 1, 8, 15, 16, 17, 32, 33, 63, 64, 129)}
_ALIGNMENTS = {"quick": (16, 64), "standard": (16, 32, 64), "thorough": (8, 16, 32, 64, 128, 4096)}
# A value of each of GGUF's types, by id.
_VALUES = {0: 1, 1: -1, 2: 2, 3: -2, 4: 3, 5: -3, 6: 0.5, 7: True, 8: "größe", 10: 1 << 40, 11: -(1 << 40), 12: 0.25}
_ARRAY_LENGTH = 3
_PAST_UINT8 = 259
_LONG_TEXT = 1 << 20  # bytes. A model may carry its whole tokenizer as one string.
_QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]  # outermost axis first
    weight: PackedWeight  # all its rows, canonical


@dataclass(frozen=True)
class LoaderFile:
    """One file, and the case that asks for its tensor TENSOR_NAME."""

    kind: str
    format: str
    shape: tuple[int, ...]
    purpose: str
    content: str = "wide"
    grade: str = "wide"  # a row of tolerance.EXPONENTS
    alignment: int | None = None  # None leaves `general.alignment` out
    header_end: int = 1
    neighbour: tuple[int, int] | None = None  # the shape of the tensors before and after it
    every_value_type: bool = False
    nested_array: bool = False
    long_values: bool = False
    neighbour_format: str | None = None  # if not its own
    # The first revision's files lack a key that GGUF asks for, and have two names that MLX takes for one.
    is_first_revision: bool = False
    since: int = 1
    left_out: frozenset[str] = frozenset()  # keys and neighbours, to find which of them a loader fails on

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape)

    def tensors(self, contract: Contract) -> list[FileTensor]:
        """In file order. The neighbours' names nearly match, and the last keeps a misplaced read inside the file."""

        def tensor(name: str, shape: tuple[int, ...], content: str = "wide", seed: int = 0) -> FileTensor:
            format = self.format if name == TENSOR_NAME else self.neighbour_format or self.format
            rows = (math.prod(shape[:-1]), shape[-1])
            made = fixture(format, rows, content=content, seed=seed, contract=contract)
            return FileTensor(name, shape, made.canonical)

        wanted = tensor(TENSOR_NAME, self.shape, self.content)
        if self.neighbour is None:
            return [wanted]
        suffix = "" if self.is_first_revision else ".weight"
        before = [
            tensor(f"{TENSOR_NAME}_a{suffix}", self.neighbour, seed=1),
            tensor("blk.11.weight", self.neighbour, seed=2),
        ]
        after = tensor(f"{TENSOR_NAME}_b{suffix}", (4 * self.neighbour[0], self.shape[-1]), seed=3)
        return [each for each in (*before, wanted, after) if each.name not in self.left_out]

    def metadata(self) -> dict[str, tuple[int, Any]]:
        """The type and the value of each, in file order."""
        keys: dict[str, tuple[int, Any]] = {"general.architecture": (STRING, _ARCHITECTURE)}
        if not self.is_first_revision:
            keys["general.quantization_version"] = (UINT32, _QUANTIZATION_VERSION)
        if self.nested_array:
            keys["fixture.nested"] = (ARRAY, (ARRAY, [(UINT32, [1, 2]), (UINT32, [3])]))
            keys["fixture.nested_strings"] = (ARRAY, (ARRAY, [(STRING, ["a", "bc"])]))
        if self.long_values:
            keys["fixture.words"] = (ARRAY, (STRING, ["", *(f"word{index}" for index in range(_PAST_UINT8))]))
            keys["fixture.text"] = (STRING, "long " * (_LONG_TEXT // 5 + 1))
        if self.alignment:
            keys[ALIGNMENT_KEY] = (UINT32, self.alignment)
        for type_id, value in _VALUES.items() if self.every_value_type else ():
            keys[f"fixture.value{type_id}"] = (type_id, value)
            keys[f"fixture.array{type_id}"] = (ARRAY, (type_id, [value] * _ARRAY_LENGTH))
        return {name: typed for name, typed in keys.items() if name not in self.left_out}


def loader_files(format: BlockFormat, scope: Scope) -> list[LoaderFile]:
    """Each level includes the one before."""
    level, limits = scope.level, scope.limits
    files = [*_shapes(format, level, limits), *_placements(format, level, limits)]
    for probe in loader_probes(format, scope):
        kind = KINDS[probe.kind]
        shape = (max(probe.shape[0], 2), probe.shape[1])  # to ggml a matrix of one row is a vector
        files.append(
            LoaderFile(probe.kind, format.name, shape, kind.purpose, kind.content, kind.grade, since=probe.since)
        )
    return [replace(file, is_first_revision=scope.revision == 1) for file in scope.select(files)]


def plain_file(weight: PackedWeight, revision: int) -> tuple[LoaderFile, list[FileTensor]]:
    """A file of one matrix, whose header needs no padding, so that no idea of the alignment can misplace it."""
    file = LoaderFile("matrix", weight.format, weight.shape, "", header_end=0, is_first_revision=revision == 1)
    return file, [FileTensor(TENSOR_NAME, weight.shape, weight)]


def _shapes(format: BlockFormat, level: str, limits: Limits) -> Iterator[LoaderFile]:
    name, unit = format.name, math.lcm(format.unit, limits.in_multiple, limits.rows_multiple)
    out, in_ = limits.telling_shape(format)
    yield LoaderFile("vector", name, (in_,), "a 1-D tensor stays 1-D")
    yield LoaderFile("matrix", name, (out, in_), "a matrix comes back as [out, in]")
    # Both dimensions are whole blocks here, so an unreversed `ne` gives an answer and not an exception.
    yield LoaderFile("matrix", name, (unit, 2 * unit), "`ne` is reversed when in > out")
    yield LoaderFile("matrix", name, (2 * unit, unit), "`ne` is reversed when out > in")
    yield LoaderFile("square", name, (2 * unit, 2 * unit), "a square matrix is not transposed")
    for experts in (3,) if level == "quick" else (3, out, 9):
        yield LoaderFile("experts", name, (experts, out, in_), "each expert of a 3-D tensor has its own bytes")


def _placements(format: BlockFormat, level: str, limits: Limits) -> Iterator[LoaderFile]:
    # An odd number of blocks, so that padding follows.
    neighbour = limits.shape(format, (3, (7 if format.is_float else 1) * format.elements))
    purpose = "a tensor between padded neighbours is found, at this alignment and header length"
    base = LoaderFile("metadata", format.name, limits.telling_shape(format), purpose, neighbour=neighbour)
    yield replace(base, purpose="metadata of every value type is stepped over", every_value_type=True)
    yield replace(base, kind="nested", purpose="an array of arrays is stepped over", nested_array=True, since=2)
    if level != "quick":
        yield replace(
            base,
            kind="long-values",
            purpose="a long array and a long string are stepped over",
            long_values=True,
            since=2,
        )
    # Every real model keeps its norms as floats.
    other, purpose = "F16" if format.name == "F32" else "F32", "each tensor of a file is decoded by its own type"
    yield replace(base, kind="mixed", purpose=purpose, neighbour_format=other, since=2)
    for alignment in (None, *_ALIGNMENTS[level]):
        for end in _HEADER_ENDS[level]:
            yield replace(base, kind=f"align{alignment or ''}-header{end}", alignment=alignment, header_end=end)


def file_contents(file: LoaderFile, tensors: list[FileTensor]) -> tuple[Bytes, dict[str, int]]:
    """The bytes of a file that holds `tensors`, and where each tensor's begin."""
    keys = [key_value(name, *typed) for name, typed in file.metadata().items()]
    entries = [_entry(tensor) for tensor in tensors]

    def with_filler(length: int) -> Header:
        filler = key_value(_FILLER_KEY, STRING, "." * length)
        return make_header(len(keys) + 1, [*keys, filler], entries, file.alignment or DEFAULT_ALIGNMENT)

    header = with_filler((file.header_end - len(with_filler(0).data)) % _PERIOD or _PERIOD)
    contents = np.zeros(header.file_size, np.uint8)
    contents[: len(header.data)] = np.frombuffer(header.data, np.uint8)
    for tensor in tensors:
        start = header.offsets[tensor.name]
        contents[start : start + tensor.weight.data.size] = tensor.weight.data
    return contents, header.offsets


def _entry(tensor: FileTensor) -> TensorEntry:
    type_id = tensor.weight.contract.block_format(tensor.weight.format).ggml_type
    assert type_id is not None
    return TensorEntry(tensor.name, tensor.shape, type_id, tensor.weight.data.size)

"""The GGUF files that a loader is tried on.

A description fixes every byte that matters, so a digest can rest on it and not on the release of `gguf` that writes it.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .arrays import round_up
from .contract import Contract
from .errors import ContractError
from .fixtures import fixture
from .formats import Format
from .plan import Limits, plan
from .probes import KINDS
from .weight import PackedWeight

TENSOR_NAME = "blk.1.weight"
DEFAULT_ALIGNMENT = 32

_ARCHITECTURE = "fixture"
_FILLER_KEY = "general.description"
# Header lengths modulo _PERIOD. At 0 nothing is padded; at 1 any two alignments start the data in different places.
_PERIOD = 256
_HEADER_ENDS = {"quick": (0, 1), "standard": (0, 1, 16, 33, 63), "thorough": (0, 1, 8, 15, 16, 17, 32, 33, 63, 64, 129)}
_ALIGNMENTS = {"quick": (16, 64), "standard": (16, 32, 64), "thorough": (8, 16, 32, 64, 128, 4096)}
# GGUF's value types by id: the struct code, and a value.
_VALUES = {
    0: ("B", 1),
    1: ("b", -1),
    2: ("H", 2),
    3: ("h", -2),
    4: ("I", 3),
    5: ("i", -3),
    6: ("f", 0.5),
    7: ("?", True),
    8: (f"Q{len('größe'.encode())}s", "größe"),
    10: ("Q", 1 << 40),
    11: ("q", -(1 << 40)),
    12: ("d", 0.25),
}
_ARRAY_LENGTH = 3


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

    @property
    def id(self) -> str:
        return f"{self.format}/{self.kind}/{'x'.join(map(str, self.shape))}"

    def tensors(self, contract: Contract) -> list[FileTensor]:
        """In file order. The neighbours' names nearly match, and the last keeps a misplaced read inside the file."""

        def tensor(name: str, shape: tuple[int, ...], content: str = "wide", seed: int = 0) -> FileTensor:
            rows = (math.prod(shape[:-1]), shape[-1])
            made = fixture(self.format, rows, content=content, seed=seed, contract=contract)
            return FileTensor(name, shape, made.canonical)

        wanted = tensor(TENSOR_NAME, self.shape, self.content)
        if self.neighbour is None:
            return [wanted]
        before = [tensor(f"{TENSOR_NAME}_a", self.neighbour, seed=1), tensor("blk.11.weight", self.neighbour, seed=2)]
        return [*before, wanted, tensor(f"{TENSOR_NAME}_b", (4 * self.neighbour[0], self.shape[-1]), seed=3)]


def loader_files(format: Format, level: str, limits: Limits | None = None, precision: str = "f32") -> list[LoaderFile]:
    """Each holds this format only. Each level includes the one before."""
    if format.ggml_type is None:
        raise ContractError(f"{format.name} has no `ggml_type` in its contract, so no GGUF file can hold it")
    limits = limits or Limits()
    files = [*_shapes(format, level, limits), *_placements(format, level, limits)]
    for probe in plan(format, "decode", "standard" if level == "thorough" else "quick", limits, precision).probes:
        if level != "quick" or probe.kind != "shape":
            kind = KINDS[probe.kind]
            shape = (max(probe.shape[0], 2), probe.shape[1])  # to ggml a matrix of one row is a vector
            files.append(LoaderFile(probe.kind, format.name, shape, kind.purpose, kind.content, kind.grade))
    return list({file.id: file for file in files}.values())


def _shapes(format: Format, level: str, limits: Limits) -> Iterator[LoaderFile]:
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


def _placements(format: Format, level: str, limits: Limits) -> Iterator[LoaderFile]:
    # An odd number of blocks, so that padding follows.
    neighbour = limits.shape(format, (3, (7 if format.is_float else 1) * format.elements))
    purpose = "a tensor between padded neighbours is found, at this alignment and header length"
    base = LoaderFile("metadata", format.name, limits.telling_shape(format), purpose, neighbour=neighbour)
    yield replace(base, purpose="metadata of every value type is stepped over", every_value_type=True)
    for alignment in (None, *_ALIGNMENTS[level]):
        for end in _HEADER_ENDS[level]:
            yield replace(base, kind=f"align{alignment or ''}-header{end}", alignment=alignment, header_end=end)


def write_loader_file(path: Path, file: LoaderFile, tensors: list[FileTensor]) -> dict[str, int]:
    """Write `tensors` with the file's header. Returns where each tensor's bytes begin."""
    import gguf  # slow to import

    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    # The header's length is counted here, because the filler must be chosen before anything is written.
    length = 24 + _key_bytes("general.architecture") + 8 + len(_ARCHITECTURE) + _key_bytes(_FILLER_KEY) + 8
    if file.alignment:
        writer.add_custom_alignment(file.alignment)
        length += _key_bytes("general.alignment") + 4
    for type_id, (code, value) in _VALUES.items() if file.every_value_type else ():
        one, many, value_type = f"fixture.value{type_id}", f"fixture.array{type_id}", gguf.GGUFValueType(type_id)
        writer.add_key_value(one, value, value_type)
        writer.add_key_value(many, [value] * _ARRAY_LENGTH, gguf.GGUFValueType.ARRAY, value_type)
        length += _key_bytes(one) + _key_bytes(many) + 12 + (1 + _ARRAY_LENGTH) * struct.calcsize(f"<{code}")
    for tensor in tensors:
        # Given int8, `gguf` takes the shape and the type id as they are, even an id that it does not know.
        type_id = tensor.weight.contract.format(tensor.weight.format).ggml_type  # type: ignore[assignment]
        writer.add_tensor(tensor.name, tensor.weight.data.view(np.int8), tensor.shape, type_id)  # type: ignore[arg-type]
        length += 24 + len(tensor.name.encode()) + 8 * len(tensor.shape)
    filler = (file.header_end - length) % _PERIOD or _PERIOD
    writer.add_string(_FILLER_KEY, "." * filler)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    offsets, end = {}, length + filler
    for tensor in tensors:
        offsets[tensor.name] = round_up(end, file.alignment or DEFAULT_ALIGNMENT)
        end = offsets[tensor.name] + tensor.weight.data.size
    return offsets


def _key_bytes(key: str) -> int:
    """A key's length, its text and the type of its value."""
    return 8 + len(key) + 4

"""The values of a weight that stays in its file: one tensor of blocks or numbers, or a format's several tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays, Shape, dtype_named, round_up
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import Layout
from contract_fixtures.formats.tensors.format import TensorFormat

from ..checkpoints.matrices import Matrix
from ..checkpoints.tensors import CheckpointError, Tensor
from .views import BAND_ELEMENTS

# safetensors' and GGUF's names for the types of NumPy and ml_dtypes.
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}
_GAP_ELEMENTS = 1 << 14  # reading over so many is quicker than starting again after them


def read_array(tensor: Tensor, dtype: str, start: int, count: int, lines: int = 1, pitch: int = 0) -> Array:
    """`[lines, count]` items. The first line begins at item `start`, and each other `pitch` items after the last."""
    array = np.empty((lines, count), dtype_named(dtype))
    with tensor.path.open("rb", buffering=0) as file:
        for at, line in enumerate(array.view(np.uint8)):
            file.seek(tensor.offset + (start + at * pitch) * array.itemsize)
            if file.readinto(line.data) != line.size:
                raise CheckpointError(tensor.path, f"it became shorter while {tensor.name!r} was read")
    return array


def _gathered(read: Callable[[int, int], Array], rows: Array, shape: Shape, tile: int = 1) -> Array:
    """Any rows, from a function that reads a range of whole tiles of them."""
    first, stop = int(rows[0]), int(rows[-1]) + 1
    if stop - first == len(rows) and (rows[1:] > rows[:-1]).all():
        start = first - first % tile
        return read(start, min(round_up(stop, tile), shape[0]))[first - start : stop - start]
    values, order = np.empty((len(rows), shape[1]), np.float32), np.argsort(rows)
    wanted = rows[order]
    is_far = np.diff(wanted // tile) > 1 + _GAP_ELEMENTS // (shape[1] * tile)
    is_next_band = np.diff(wanted // round_up(math.ceil(BAND_ELEMENTS / shape[1]), tile)) > 0
    for begin, end in pairwise([0, *(np.flatnonzero(is_far | is_next_band) + 1).tolist(), len(rows)]):
        start, stop = int(wanted[begin]) // tile * tile, min(round_up(int(wanted[end - 1]) + 1, tile), shape[0])
        values[order[begin:end]] = read(start, stop)[wanted[begin:end] - start]
    return values


def _widened_f16(patterns: Array) -> Array:
    """Several times as fast as NumPy's cast: the bits move into place, and a product corrects the exponent's bias."""
    if patterns.view(np.int16).max() >= 0x7C00 or patterns.max() >= 0xFC00:  # an infinity or a NaN
        return patterns.view(np.float16).astype(np.float32)
    bits = patterns.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    values = bits.view(np.float32)
    values *= np.float32(2.0**112)
    return values


@dataclass(frozen=True, eq=False)
class Numbers:
    """The matrix with this index in a tensor of plain numbers."""

    tensor: Tensor
    shape: Shape
    index: int = 0

    def take(self, rows: Array) -> Array:
        return _gathered(self._read, rows, self.shape)

    def _read(self, start: int, stop: int) -> Array:
        (out, in_), kind = self.shape, self.tensor.type
        dtype = "uint16" if kind in ("F16", "BF16") else DTYPES[kind]
        stored = read_array(self.tensor, dtype, (self.index * out + start) * in_, (stop - start) * in_).reshape(-1, in_)
        if kind == "F16":
            return _widened_f16(stored)
        if kind == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class Blocks:
    tensor: Tensor
    format: BlockFormat
    layout: Layout
    canonical: Layout
    shape: Shape
    index: int = 0

    def take(self, rows: Array) -> Array:
        if self.layout.is_canonical:  # decoding has a cost for each call, so scattered rows are decoded together
            return self._decoded(self._rows_of_bytes(rows))
        return _gathered(self._read_moved, rows, self.shape, self.layout.group)

    def _rows_of_bytes(self, rows: Array) -> Array:
        pitch, first = self.format.size((1, self.shape[1])), self.index * self.shape[0]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        pieces = [read_array(self.tensor, "uint8", (first + int(run[0])) * pitch, len(run) * pitch) for run in runs]
        return (pieces[0] if len(pieces) == 1 else np.hstack(pieces)).reshape(len(rows), pitch)

    def _read_moved(self, start: int, stop: int) -> Array:
        offset = self.tensor.offset + self.index * self.format.size(self.shape)
        with self.tensor.path.open("rb", buffering=0) as file:
            matrix = Matrix(file, offset, self.format, self.layout, self.shape)
            data = matrix.read((range(start, stop), range(self.shape[1] // self.format.elements)))
        return self._decoded(data.reshape(stop - start, -1))

    def _decoded(self, rows: Array) -> Array:
        return self.format.decode({DATA: rows.reshape(-1)}, (len(rows), self.shape[1]), self.canonical)


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight of several tensors, or the one with this index in a stack of them."""

    format: TensorFormat
    tensors: Mapping[str, Tensor]
    given: Arrays  # what no tensor of the file holds
    shape: Shape
    index: int = 0

    def take(self, rows: Array) -> Array:
        return _gathered(self._read, rows, self.shape, self.tile)

    @property
    def tile(self) -> int:
        return self.format.separable_rows(self.shape[1])

    def _read(self, start: int, stop: int) -> Array:
        return self.format.unpack(self.arrays(start, stop), (stop - start, self.shape[1])).decode()

    def arrays(self, start: int, stop: int) -> Arrays:
        """Some rows, as a weight of their own. Each tensor is cut along the axis that grows with the rows."""
        whole, before, wanted = (
            self.format.storage((rows, self.shape[1])) for rows in (self.shape[0], start or stop, stop - start)
        )
        arrays = {}
        for full, skipped, part in zip(whole.tensors, before.tensors, wanted.tensors, strict=True):
            name, size = full.name, math.prod(full.shape)
            if name not in self.tensors or name in self.format.fixed_tensors:
                arrays[name] = self.given[name] if name in self.given else wanted.known[name]
                continue
            tensor = self.tensors[name]
            first = self.index * size if tensor.size > full.bytes else 0  # a stack may share one tensor
            axis = next((at for at, length in enumerate(full.shape) if length != part.shape[at]), None)
            if axis is None:
                stored = read_array(tensor, full.dtype, first, size)
            else:
                lines, inner = math.prod(full.shape[:axis]), math.prod(full.shape[axis + 1 :])
                first += skipped.shape[axis] * inner if start else 0
                stored = read_array(tensor, full.dtype, first, part.shape[axis] * inner, lines, size // lines)
            arrays[name] = stored.reshape(part.shape)
        return arrays

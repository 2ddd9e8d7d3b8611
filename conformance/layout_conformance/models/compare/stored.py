"""The values of a weight that stays in its file: one tensor of blocks or numbers, or a format's several tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from contract_fixtures.arrays import Array, Arrays, Shape, dtype_named, round_up
from contract_fixtures.formats.blocks import codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import Layout
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import BIAS, CODE, SCALE
from contract_fixtures.suite.steps import code_ladder

from ..checkpoints.matrices import expert_of
from ..checkpoints.tensors import CheckpointError, FileEntry

BAND_ELEMENTS = 1 << 20  # read at once
CACHED_ELEMENTS = 1 << 17  # the arrays of so many stay in the CPU's cache

# safetensors' and GGUF's names for the types of NumPy and ml_dtypes.
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_GAP_ELEMENTS = 1 << 14  # reading over so many is quicker than starting again after them
_SKIPPED_ELEMENTS = 1 << 11  # in each row: from so many on, it is quicker to read only the columns that are wanted


def read_array(tensor: FileEntry, dtype: str, start: int, count: int, lines: int = 1, pitch: int = 0) -> Array:
    """`[lines, count]` items. The first line begins at item `start`, and each other `pitch` items after the last."""
    array = np.empty((lines, count), dtype_named(dtype))
    with tensor.path.open("rb", buffering=0) as file:
        for at, line in enumerate(array.view(np.uint8)):
            file.seek(tensor.offset + (start + at * pitch) * array.itemsize)
            if file.readinto(line.data) != line.size:
                raise CheckpointError(tensor.path, f"it became shorter while {tensor.name!r} was read")
    return array


def _gathered(read: Callable[[int, int], list[Array]], rows: Array, shape: Shape, tile: int = 1) -> list[Array]:
    """Returns any rows of some arrays, from a function that reads a range of whole tiles of rows."""
    first = int(rows[0])
    stop = first + len(rows)
    if first % tile == 0 and (stop % tile == 0 or stop == shape[0]) and (np.diff(rows) == 1).all():
        return read(first, stop)
    order = np.argsort(rows, kind="stable")
    wanted = rows[order]
    is_far = np.diff(wanted // tile) > 1 + _GAP_ELEMENTS // (shape[1] * tile)
    is_next_band = np.diff((wanted - wanted[0]) // round_up(math.ceil(BAND_ELEMENTS / shape[1]), tile)) > 0
    pieces = []
    for begin, end in pairwise([0, *(np.flatnonzero(is_far | is_next_band) + 1).tolist(), len(rows)]):
        start = int(wanted[begin]) // tile * tile
        stop = min(round_up(int(wanted[end - 1]) + 1, tile), shape[0])
        pieces.append([array[wanted[begin:end] - start] for array in read(start, stop)])
    return [np.concatenate(arrays)[order.argsort()] for arrays in zip(*pieces, strict=True)]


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
class Levels:
    """Rows of a quantized matrix, with what each value could have been instead. Each run of a row has one scale."""

    values: Array  # float32 [rows, columns]
    codes: Array  # uint8 [rows, columns]
    scales: Array  # [rows, runs]
    offsets: Array | None  # [rows, runs]: a min or a bias, which is rounded as a scale is
    meanings: Array  # the number that each code stands for
    ladder: Array  # those that any quantizer may use, from the least

    def of_rows(self, rows: slice) -> "Levels":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Levels(self.values[rows], self.codes[rows], self.scales[rows], offsets, self.meanings, self.ladder)

    def in_groups(self, order: Array, group: int) -> "Levels":
        """Returns them with the columns in this order, which puts those of each group together."""
        firsts = order[:: math.gcd(group, len(order))]
        offsets = None if self.offsets is None else self.offsets[:, firsts]
        values = self.values.take(order, axis=1)
        return Levels(
            values, self.codes.take(order, axis=1), self.scales[:, firsts], offsets, self.meanings, self.ladder
        )


class Stored(ABC):
    """A tensor as one matrix. The experts of a stack follow one another."""

    shape: Shape

    @abstractmethod
    def take(self, rows: Array) -> Array:
        """Returns a new array `[len(rows), columns]`: float32, unless that cannot hold the stored type."""

    def window(self, rows: Array, columns: range) -> Array:
        return self.take(rows)[:, columns.start : columns.stop]

    def levels(self, rows: Array) -> Levels:
        raise TypeError("it has no scalar codes")


@dataclass(frozen=True, eq=False)
class Numbers(Stored):
    tensor: FileEntry
    shape: Shape

    def take(self, rows: Array) -> Array:
        return self.window(rows, range(self.shape[1]))

    def window(self, rows: Array, columns: range) -> Array:
        width = self.shape[1]
        dtype = "uint16" if self.tensor.type in ("F16", "BF16") else DTYPES[self.tensor.type]

        def read(start: int, stop: int) -> list[Array]:
            if width - len(columns) > _SKIPPED_ELEMENTS:
                return [
                    read_array(self.tensor, dtype, start * width + columns.start, len(columns), stop - start, width)
                ]
            whole = read_array(self.tensor, dtype, start * width, (stop - start) * width).reshape(-1, width)
            return [whole[:, columns.start : columns.stop]]

        (stored,) = _gathered(read, rows, self.shape)
        if self.tensor.type == "F16":
            return _widened_f16(stored)
        if self.tensor.type == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32) if self.tensor.type.startswith("F8") else stored


@dataclass(frozen=True, eq=False)
class Blocks(Stored):
    tensor: FileEntry
    format: BlockFormat
    layout: Layout
    shape: Shape

    def take(self, rows: Array) -> Array:
        return codec.decode(self.format, self._blocks(rows)).reshape(len(rows), -1)

    def levels(self, rows: Array) -> Levels:
        integers = self.format.codes
        assert integers is not None
        blocks = self._blocks(rows)
        scales, numbers, offsets = codec.terms(self.format, blocks)
        values = numbers.astype(np.float32).reshape(scales.size, -1)
        values *= scales.reshape(-1, 1)
        if offsets is not None:
            values += offsets.reshape(-1, 1)
            offsets = offsets.reshape(len(rows), -1)
        if numbers.dtype == np.int8:  # these can serve as the codes, which then need not be unpacked again
            codes = numbers.view(np.uint8)
            meanings = np.arange(256, dtype=np.uint8).view(np.int8)
        else:
            codes = integers.packing.read(blocks)
            meanings = integers.meanings
        by_row = (len(rows), -1)
        ladder = code_ladder(integers)
        return Levels(values.reshape(by_row), codes.reshape(by_row), scales.reshape(by_row), offsets, meanings, ladder)

    def _blocks(self, rows: Array) -> Array:
        """Returns the bytes of some rows, `[blocks, bytes]`. Decoding has a cost for each call, so it comes after."""
        if self.layout.is_canonical:
            (data,) = _gathered(self._read, rows, self.shape)
        else:
            data = _by_expert(self._read_moved, rows, self.tensor.matrix_shape, self.layout.group)[0]
        return data.reshape(-1, self.format.bytes)

    def _read(self, start: int, stop: int) -> list[Array]:
        pitch = self.format.size((1, self.shape[1]))
        return [read_array(self.tensor, "uint8", start * pitch, (stop - start) * pitch).reshape(-1, pitch)]

    def _read_moved(self, expert: int, start: int, stop: int) -> list[Array]:
        with self.tensor.path.open("rb", buffering=0) as file:
            matrix = expert_of(self.tensor, file, self.layout, expert)
            data = matrix.read((range(start, stop), range(self.shape[1] // self.format.elements)))
        return [data.reshape(stop - start, -1)]


def _by_expert(read: Callable[[int, int, int], list[Array]], rows: Array, shape: Shape, tile: int) -> list[Array]:
    """Returns any rows of a stack whose experts, each of this shape, must be read apart."""
    experts, within = np.divmod(rows, shape[0])
    bounds = [0, *(np.flatnonzero(np.diff(experts)) + 1).tolist(), len(rows)]
    pieces = [
        _gathered(partial(read, int(experts[begin])), within[begin:end], shape, tile) for begin, end in pairwise(bounds)
    ]
    return pieces[0] if len(pieces) == 1 else [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


@dataclass(frozen=True, eq=False)
class PackedModule(Stored):
    """A weight of several tensors, or a stack of them."""

    format: TensorFormat
    tensors: Mapping[str, FileEntry]
    given: Arrays  # what no tensor of the file holds
    each_shape: Shape
    stack: int | None = None  # how many weights its tensors hold, if they have an axis for that

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return (self.stack or 1) * self.each_shape[0], self.each_shape[1]

    @property
    def tile(self) -> int:
        return self.format.separable_rows(self.shape[1])

    def take(self, rows: Array) -> Array:
        return _by_expert(lambda *span: [self.grids(*span).decode()], rows, self.each_shape, self.tile)[0]

    def levels(self, rows: Array) -> Levels:
        """Where groups are not runs of columns, each run is one column."""
        values, codes, scales, *biases = _by_expert(self._read_levels, rows, self.each_shape, self.tile)
        code = self.format.operands[CODE]
        return Levels(values, codes, scales, next(iter(biases), None), code.meanings, code.ladder)

    def _read_levels(self, expert: int, start: int, stop: int) -> list[Array]:
        grids = self.grids(expert, start, stop)
        by_run = [grids.spread(SCALE, grids.scales, run=grids.run)]
        if BIAS in self.format.operands:
            by_run.append(grids.spread(BIAS, grids.numbers(BIAS), run=grids.run))
        runs = (stop - start, self.shape[1] // grids.run)
        return [grids.decode(), grids[CODE].reshape(grids.shape), *(np.broadcast_to(each, runs) for each in by_run)]

    def grids(self, expert: int, start: int, stop: int) -> Grids:
        """Returns some rows as a weight of their own. Each tensor is cut along the axis that grows with the rows."""
        whole, before, wanted = (
            self.format.storage((rows, self.shape[1])) for rows in (self.each_shape[0], start or stop, stop - start)
        )
        arrays = {}
        for full, skipped, part in zip(whole.tensors, before.tensors, wanted.tensors, strict=True):
            name, size = full.name, math.prod(full.shape)
            if name not in self.tensors or name in self.format.fixed_tensors:
                arrays[name] = self.given[name] if name in self.given else wanted.known[name]
                continue
            tensor = self.tensors[name]
            first = expert * size if tensor.size > full.bytes else 0  # a stack may share one tensor
            axis = next((at for at, length in enumerate(full.shape) if length != part.shape[at]), None)
            if axis is None:
                stored = read_array(tensor, full.dtype, first, size)
            else:
                lines, inner = math.prod(full.shape[:axis]), math.prod(full.shape[axis + 1 :])
                first += skipped.shape[axis] * inner if start else 0
                stored = read_array(tensor, full.dtype, first, part.shape[axis] * inner, lines, size // lines)
            arrays[name] = stored.reshape(part.shape)
        return self.format.unpack(arrays, (stop - start, self.shape[1]))

"""A block format: the fields of a block, what they mean, and how it meets the protocol of formats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import DATA, Array, Arrays, Bytes, Shape, flat_bytes, round_up, two_sizes
from ...errors import ContractError
from ...stream import Stream
from ..anatomy import Bit, Terms
from ..field import Field
from ..floats import Arithmetic, FloatType
from ..layout import ROW_MAJOR, Layout
from . import anatomy, arranging, codec, sums
from .content import make_blocks
from .parts import Codebook, Integers, Scale, Sums

_LARGEST_CODEBOOK_ENTRY = 62


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `scale · sub_scale · value + min_sign · min · sub_min`. A missing factor is 1; a missing min is 0."""

    name: str
    elements: int
    bytes: int
    fields: tuple[Field, ...]
    scale: Scale
    ggml_type: int | None = None
    min: Scale | None = None
    min_sign: int = 1
    sub_scales: Integers | None = None
    codes: Integers | None = None
    codebook: Codebook | None = None
    sums: tuple[Sums, ...] = ()
    only_activations: bool = False  # no model keeps weights in it

    canonical_layout = ROW_MAJOR
    rows_multiple, standard_rows, first_revision = 1, 4, 1
    has_narrow_weights = True

    @property
    def params(self) -> Mapping[str, int]:
        return {}

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_float(self) -> bool:
        return self.codes is None and self.codebook is None

    @property
    def unit(self) -> int:
        """The elements that count as one block when shapes are chosen."""
        return 32 if self.is_float else self.elements

    @property
    def scales(self) -> tuple[Scale, ...]:
        return (self.scale, self.min) if self.min else (self.scale,)

    @property
    def scale_type(self) -> FloatType:
        return self.scale.type

    @property
    def has_codebook(self) -> bool:
        return self.codebook is not None

    @property
    def arithmetic(self) -> Arithmetic:
        if self.codebook:  # a sub-scale, the entry, and in some an offset
            return Arithmetic(3, _LARGEST_CODEBOOK_ENTRY)
        if self.codes is None:
            return Arithmetic(0)
        roundings = 2 if self.sub_scales else 1
        if self.min:
            roundings += 1
        if self.codes.unsigned_bias:  # the stored code may be scaled first, and is up to twice the envelope
            roundings += 2
        fractional_subs = self.sub_scales is not None and self.sub_scales.meanings.dtype != np.int8
        is_finer = self.scale.type.name != "f16" or self.scale.factor < 1 or fractional_subs
        return Arithmetic(roundings, self.codes.peak if is_finer else 0)

    def scales_in_row(self, in_: int) -> int:
        return in_ // self.elements * self.scale.count

    def field_at(self, array: str, byte: int) -> Field:
        return next(field for field in self.fields if field.offset <= byte % self.bytes < field.offset + field.bytes)

    @cached_property
    def block_bits(self) -> tuple[Bit, ...]:
        return anatomy.block_bits(self)

    def bits(self, arrays: Arrays, shape: Shape) -> Array:
        return np.unpackbits(arrays[DATA], bitorder="little").view(bool).reshape(shape[0], -1, 8 * self.bytes)

    def from_bits(self, bits: Array) -> Arrays:
        return {DATA: self.with_sums(np.packbits(bits, bitorder="little"))}

    def with_sums(self, blocks: Bytes) -> Bytes:
        """Returns whole blocks, in an array of any shape, with their derived fields filled in from scale and codes."""
        return sums.filled(self, blocks.reshape(-1, self.bytes)).reshape(blocks.shape)

    def wrong_sums(self, blocks: Bytes) -> dict[Sums, Array]:
        """Returns the derived fields that rounding does not explain, each with where: bool `[blocks, runs]`."""
        found = {each: sums.wrong(self, each, blocks.reshape(-1, self.bytes)) for each in self.sums}
        return {each: where for each, where in found.items() if where.any()}

    def terms(self, arrays: Arrays, shape: Shape) -> Terms:
        return anatomy.terms(self, arrays[DATA].reshape(-1, self.bytes), shape)

    def disputed(self, arrays: Arrays, shape: Shape) -> Array:
        return anatomy.disputed(self, arrays[DATA].reshape(-1, self.bytes)).reshape(shape[0], -1)

    def size(self, shape: tuple[int, int]) -> int:
        """The bytes of a weight whose rows are whole blocks."""
        return shape[0] * (shape[1] // self.elements) * self.bytes

    def checked_shape(self, shape: Any, size: int | None = None) -> Shape:
        """`shape` as two ints, if it is whole blocks and, where `size` is given, that many bytes."""
        out, in_ = two_sizes(shape)
        if in_ % self.elements:
            message = f"in = {in_} is not a multiple of the {self.elements} elements in a {self.name} block (rule 1)"
            if out % self.elements == 0 and size in (None, self.size((in_, out))):
                message += f"; shape ({in_}, {out}) would fit, so the label may be swapped: GGUF's ne is [in, out]"
            raise ContractError(message)
        needed = self.size((out, in_))
        if size is not None and size != needed:
            raise ContractError(
                f"the buffer is too {'short' if size < needed else 'long'}: {self.name} [{out}, {in_}] takes "
                f"{out} × {in_ // self.elements} blocks of {self.bytes} bytes = {needed} bytes, and it has {size}"
            )
        return out, in_

    def accept(self, data: Any, shape: Any, layout: Layout) -> tuple[Arrays, Shape]:
        flat = flat_bytes(data[DATA] if isinstance(data, Mapping) and DATA in data else data)
        return {DATA: flat}, self.checked_shape(shape, flat.size)

    def generate(self, content: str, shape: Shape, stream: Stream) -> Arrays:
        return {DATA: make_blocks(self, content, shape[0] * shape[1] // self.elements, stream)}

    def blank(self, arrays: Arrays, shape: Shape) -> Arrays:
        return {DATA: np.zeros_like(arrays[DATA])}

    def separable_rows(self, in_: int) -> int:
        return 1

    def repeat_rows(self, arrays: Arrays, shape: Shape, out: int) -> Arrays:
        return {DATA: arrays[DATA].reshape(shape[0], -1).take(np.arange(out) % shape[0], axis=0)}

    @property
    def uncut(self) -> Shape:
        return 1, self.elements

    def take(self, arrays: Arrays, shape: Shape, rows: Array, columns: range) -> Arrays:
        start, stop = (self.size((1, column)) for column in (columns.start, columns.stop))
        return {DATA: np.ascontiguousarray(arrays[DATA].reshape(shape[0], -1)[rows, start:stop])}

    def join(self, parts: Sequence[tuple[Arrays, Shape]]) -> Arrays:
        return {DATA: np.concatenate([arrays[DATA] for arrays, _ in parts])}

    def rearrange(self, arrays: Arrays, shape: Shape, layout: Layout, target: Layout) -> Arrays:
        canonical = arranging.restore(self, layout, shape, arrays[DATA])
        return {DATA: arranging.arrange(self, target, shape, canonical)}

    def decode(self, arrays: Arrays, shape: Shape, layout: Layout) -> Array:
        values = np.empty(shape, np.float32)
        for rows, blocks in self._bands(arrays, shape, layout):
            codec.decode(self, blocks, values[rows].reshape(-1, self.elements))
        return values

    def decode_pieces(self, arrays: Arrays, shape: Shape, layout: Layout) -> Iterator[tuple[slice, slice, Array]]:
        span = round_up(codec.PIECE_ELEMENTS, self.elements)
        for rows, blocks in self._bands(arrays, shape, layout):
            grid = blocks.reshape(rows.stop - rows.start, -1, self.bytes)
            for start in range(0, shape[1], span):
                part = grid[:, start // self.elements : (start + span) // self.elements]
                values = codec.decode(self, part.reshape(-1, self.bytes))
                yield rows, slice(start, start + span), values.reshape(len(grid), -1)

    def envelope(self, arrays: Arrays, shape: Shape, layout: Layout, *, with_bias: bool) -> Array:
        bands = self._bands(arrays, shape, layout)
        return np.concatenate(
            [codec.envelope(self, blocks, with_bias).reshape(rows.stop - rows.start, -1) for rows, blocks in bands]
        )

    def _bands(self, arrays: Arrays, shape: Shape, layout: Layout) -> Iterator[tuple[slice, Bytes]]:
        """A few rows at a time: their range, and their blocks `[blocks, bytes]` in canonical order."""
        rows = max(1, codec.PIECE_ELEMENTS // shape[1])
        for start, stop in arranging.bands(self, layout, shape):
            band = arranging.read_rows(self, layout, shape, arrays[DATA], start, stop)
            for first in range(0, len(band), rows):
                piece = band[first : first + rows]
                yield slice(start + first, start + first + len(piece)), piece.reshape(-1, self.bytes)

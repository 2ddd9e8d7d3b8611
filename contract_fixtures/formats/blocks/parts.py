"""The parts of a block: its floating-point scales, its packed integers, and the sums of those."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...arrays import Array, Bytes, items
from ..field import Field
from ..floats import FloatType
from .packing import Packing, Words

SUM_DTYPES = {"i16": "<i2", "i32": "<i4", "f16": "<f2", "f32": "<f4"}


@dataclass(frozen=True)
class Scale:
    """Floating-point numbers in a block. Several of them divide its elements evenly."""

    field: Field
    type: FloatType
    factor: float = 1.0
    # Set when the bits of one number are scattered over the field, lowest part first.
    scattered: Words | None = None

    @property
    def count(self) -> int:
        return 1 if self.scattered else self.field.bytes // self.type.bytes

    def patterns(self, blocks: Bytes) -> Array:
        if self.scattered is None:
            return self.field.copy_of(blocks).view(self.type.dtype)
        shifts = np.arange(self.scattered.count) * self.scattered.width
        joined: Array = (self.scattered.read(blocks) << shifts).sum(axis=1, keepdims=True)
        return joined.astype(self.type.dtype)

    def read(self, blocks: Bytes) -> Array:
        return self.type.decode(self.patterns(blocks), self.factor)

    def write(self, blocks: Bytes, patterns: Array | int) -> None:
        shaped = np.broadcast_to(patterns, (len(blocks), self.count)).astype(self.type.dtype, order="C")
        if self.scattered is None:
            items(self.field.of(blocks))[...] = items(shaped.view(np.uint8))
        else:
            parts = shaped >> np.arange(self.scattered.count) * self.scattered.width
            self.scattered.write(blocks, (parts & (self.scattered.limit - 1)).astype(np.uint8))


@dataclass(frozen=True)
class Integers:
    """Packed codes, and the number that each stands for."""

    packing: Packing
    bias: int = 0
    signed: bool = False
    table: tuple[float, ...] | None = None
    # Codes that honest engines disagree on. Fixtures leave them out.
    reserved: tuple[int, ...] = ()
    # The second half of the codes multiplies the min, not the scale.
    with_mins: bool = False
    # Codes that every reader knows, and that a quantizer need not write. Its inputs can do without them.
    optional: tuple[int, ...] = ()

    @cached_property
    def meanings(self) -> Array:
        """The value of each code: int8 where that holds them all, else float32."""
        limit = self.packing.limit
        codes = np.arange(limit)
        plain = np.where(self.signed & (codes >= limit // 2), codes - limit, codes) + self.bias
        values = np.array(self.table or plain, np.float32)
        small: Array = values.clip(-128, 127).astype(np.int8)
        return small if (small == values).all() else values

    @cached_property
    def allowed(self) -> Bytes:
        return np.array([code for code in range(self.packing.limit) if code not in self.reserved], np.uint8)

    @property
    def peak(self) -> float:
        return float(np.abs(self.meanings[self.allowed].astype(np.float32)).max())

    @property
    def unsigned_bias(self) -> int:
        """The bias for a kernel that holds the codes as unsigned numbers, as MLX does even with Q8_0's."""
        return self.bias - (self.packing.limit // 2 if self.signed else 0)

    @cached_property
    def _step(self) -> int | None:
        """The number that, added modulo 256, turns every code into its value, if there is one."""
        steps = self.meanings.view(np.uint8)[: self.packing.limit] - np.arange(self.packing.limit, dtype=np.uint8)
        return int(steps[0]) if (steps == steps[0]).all() else None

    def read(self, blocks: Bytes) -> Array:
        """`meanings[codes]`, by the fastest route."""
        codes = self.packing.read(blocks)
        if self.meanings.dtype != np.int8:
            return self.meanings.take(codes)
        if self._step is None:
            translated = codes.tobytes().translate(self.meanings.tobytes().ljust(256))
            return np.frombuffer(translated, np.int8).reshape(codes.shape)
        if self._step:
            codes += np.uint8(self._step)
        return codes.view(np.int8)


@dataclass(frozen=True)
class Sums:
    """A derived field: the sum of each run of a block's values, which a kernel reads so as not to add them up."""

    field: Field
    type: str
    run: int
    times_scale: bool = False

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(SUM_DTYPES[self.type])

    @property
    def words(self) -> str:
        return f"{'the scale times ' if self.times_scale else ''}the sum of each run of {self.run} values"

    def read(self, blocks: Bytes) -> Array:
        return self.field.copy_of(blocks).view(self.dtype).astype(np.float64)

    def exact(self, scales: Array, values: Array) -> Array:
        """Returns float64 `[blocks, runs]`, from each block's one scale and the values of its codes."""
        totals: Array = values.reshape(len(values), values.shape[1] // self.run, self.run).sum(axis=2, dtype=np.float64)
        return totals * scales if self.times_scale else totals


@dataclass(frozen=True)
class Codebook:
    """Marks a format whose codes index a large table. The `gguf` package holds the table and decodes it."""

    entry_elements: int
    high_bits: Field | None

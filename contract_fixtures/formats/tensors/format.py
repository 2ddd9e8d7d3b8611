"""A format of several tensors, and how it meets the protocol of formats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ...arrays import Array, Arrays, Shape, flat_bytes, two_sizes
from ...errors import ContractError
from ...stream import Stream
from ..anatomy import Terms
from ..floats import Arithmetic, FloatType
from ..layout import CHECKPOINT, Layout
from . import cutting
from .content import make_grids
from .expressions import Expression, Variables, evaluate
from .grids import Grids
from .operands import BIAS, CODE, OUTER, OUTER_DIVISOR, OUTER_SCALE, SCALE, SCALE_TYPES, ZERO, Operand
from .orders import Order, Placement, parse_order
from .tensor import Tensor, accept_all, split

# What a tensor may hold, besides an operand or a list of numbers: the group of each column, in order or in any order.
GROUPS, SHUFFLED_GROUPS = "groups", "shuffled-groups"
_LEAST_ROWS = 16  # of the standard fixture: enough that every code and zero point occurs
_SHORTEST_UNIT = 32
_WORD_BITS = 64  # of the widest tensor


@dataclass(frozen=True)
class TensorRule:
    """A tensor of a weight of any shape."""

    name: str
    dtype: str
    shape: tuple[Expression, ...]
    holds: str | tuple[float | str, ...] | None = None
    may_differ: bool = False  # from what it `holds` in fixtures
    may_be_flat: bool = False


@dataclass(frozen=True)
class Storage:
    """The tensors of a weight of one shape."""

    tensors: tuple[Tensor, ...]
    placements: Mapping[str, Placement]  # by operand
    known: Arrays  # what the tensors of no operand hold


@runtime_checkable
class Rearranging(Protocol):
    """A layout that holds a format of several tensors."""

    def apply(self, format: "TensorFormat") -> "TensorFormat": ...


@dataclass(frozen=True, eq=False)
class TensorFormat:
    name: str
    family: str
    title: str  # the family's, in words
    variables: Variables
    rules: tuple[TensorRule, ...]
    operands: Mapping[str, Operand]
    rows_multiple: int = 1
    elements: int = 1  # what `in` must be a multiple of
    is_flat: bool = False  # the grids take the weight for one long row
    checkpoint: Mapping[str, Any] = field(default_factory=dict)  # how a safetensors folder declares and names it

    canonical_layout = CHECKPOINT
    is_float = has_codebook = False
    first_revision = 2

    @property
    def group(self) -> int | None:
        """The columns that share a scale, unless that is all of them."""
        return self.operands[SCALE].per[1]

    @cached_property
    def params(self) -> Mapping[str, int]:
        return {"bits": self.operands[CODE].bits} | ({"group": self.group} if self.group else {})

    @cached_property
    def group_index(self) -> str | None:
        """The tensor that gives each column its group, if groups are not runs of columns."""
        return next((rule.name for rule in self.rules if rule.holds == SHUFFLED_GROUPS and self.group), None)

    @cached_property
    def fixed_tensors(self) -> list[str]:
        """Those that a weight's shape alone decides."""
        return [rule.name for rule in self.rules if rule.holds not in (None, SHUFFLED_GROUPS) and not rule.may_differ]

    @cached_property
    def unit(self) -> int:
        return math.lcm(_SHORTEST_UNIT, self.elements, self.group or 1)

    @cached_property
    def row_tile(self) -> int:
        """The rows that share a scale, a word or a tile."""
        tiles = [self.rows_multiple]
        for name, placement in self.storage((self.rows_multiple, self.unit)).placements.items():
            order, word_bits = placement.order, 8 * placement.tensor.numpy_dtype.itemsize
            in_word = word_bits // math.gcd(word_bits, placement.bits) if order.digits[-1].axis == "r" else 1
            tiles.append((self.operands[name].per[0] or 1) * math.lcm(order.tile("r"), in_word))
        return math.lcm(*tiles)

    @property
    def standard_rows(self) -> int:
        return self.row_tile * max(2, math.ceil(_LEAST_ROWS / self.row_tile))

    @cached_property
    def has_narrow_weights(self) -> bool:
        return not any(operand.table or operand.samples for operand in self.operands.values())

    @cached_property
    def has_wide_codes(self) -> bool:
        code = self.operands[CODE]
        return code.bits == 8 and not code.is_integer

    @cached_property
    def peak(self) -> float:
        """The most that a scale is multiplied by."""
        codes = self.operands[CODE].ladder
        zeros = self.operands[ZERO].ladder if ZERO in self.operands else np.zeros(1)
        return float(max(np.abs(codes).max(), codes[-1] - zeros[0], zeros[-1] - codes[0]))

    @property
    def scale_type(self) -> FloatType:
        return self.operands[SCALE if self.operands[SCALE].kind in SCALE_TYPES else OUTER_SCALE].float_type

    @cached_property
    def arithmetic(self) -> Arithmetic:
        # The stored code may be scaled before its zero is taken away, and an outer operand is itself rounded.
        costs = {SCALE: 1, ZERO: 2, BIAS: 1, **dict.fromkeys(OUTER, 2)}
        roundings = sum(costs.get(name, 0) + bool(operand.table) for name, operand in self.operands.items())
        is_finer = self.scale_type.name != "f16" or any(name in self.operands for name in OUTER)
        return Arithmetic(roundings, self.peak if is_finer else 0)

    def scales_in_row(self, in_: int) -> int:
        return math.ceil(in_ / (self.group or in_))

    def grid_shape(self, name: str, shape: Shape) -> Shape:
        rows, columns = (1, math.prod(shape)) if self.is_flat else shape
        per_rows, per_columns = self.operands[name].per
        return -(-rows // (per_rows or rows)), -(-columns // (per_columns or columns))

    def storage(self, shape: Shape) -> Storage:
        return _storage(self, shape)

    def edges(self, shape: Shape) -> list[str]:
        """In words, whatever is partial or padded at this shape."""
        per_rows, group = self.operands[SCALE].per
        edges = []
        if group and shape[1] % group:
            edges.append("groups run on into the next row" if self.is_flat else "a row's last group is partial")
        if per_rows and shape[0] % per_rows:
            edges.append(f"the last tile has fewer than {per_rows} rows")
        padded = [each.tensor.name for each in self.storage(shape).placements.values() if each.has_padding]
        return edges + [f"`{name}` has padding" for name in padded]

    def tensors(self, shape: Shape, layout: Layout) -> tuple[Tensor, ...]:
        return self.in_layout(layout).storage(shape).tensors

    def size(self, shape: Shape) -> int:
        return sum(tensor.bytes for tensor in self.storage(shape).tensors)

    def in_layout(self, layout: Layout) -> "TensorFormat":
        """The description of the same numbers, in a layout's tensors."""
        return self if layout.name == CHECKPOINT else _in_layout(self, layout)

    def checked_shape(self, shape: Any) -> Shape:
        out, in_ = two_sizes(shape)
        for axis, size, multiple in (("out", out, self.rows_multiple), ("in", in_, self.elements)):
            if size % multiple:
                raise ContractError(f"{axis} = {size} is not a multiple of {multiple}, as {self.name} needs")
        return out, in_

    def accept(self, data: Any, shape: Any, layout: Layout) -> tuple[Arrays, Shape]:
        stored = self.in_layout(layout)
        shape = stored.checked_shape(shape)
        storage = stored.storage(shape)
        try:
            given = data if isinstance(data, Mapping) else split(flat_bytes(data), storage.tensors)
            arrays = accept_all(given, storage.tensors)
            for rule in stored.rules:
                if rule.holds and not rule.may_differ:
                    _check_contents(rule, arrays[rule.name], storage.known[rule.name])
        except ContractError as error:
            raise ContractError(f"{self.name} {list(shape)} in {layout.name}: {error}") from None
        return arrays, shape

    def unpack(self, arrays: Arrays, shape: Shape) -> Grids:
        return Grids(self, shape, arrays, {})

    def pack(self, grids: Grids, padding: int | None = None) -> Arrays:
        """Padding is poisoned, unless another pattern is given."""
        storage = self.storage(grids.shape)
        arrays = {name: grids.arrays.get(name, known) for name, known in storage.known.items()}
        for name, placement in storage.placements.items():
            arrays[placement.tensor.name] = placement.write(grids[name], padding)
        return {tensor.name: arrays[tensor.name] for tensor in storage.tensors}

    def generate(self, content: str, shape: Shape, stream: Stream) -> Arrays:
        grids, storage = make_grids(self, content, shape, stream), self.storage(shape)
        arrays = dict(grids.arrays)
        for name, patterns in grids.patterns.items():
            if placement := storage.placements.get(name):
                arrays[placement.tensor.name] = placement.write(patterns)
        return arrays

    def blank(self, arrays: Arrays, shape: Shape) -> Arrays:
        placements = self.storage(shape).placements
        zeroed = {placement.tensor.name for name, placement in placements.items() if name != OUTER_DIVISOR}
        return {name: np.zeros_like(array) if name in zeroed else array for name, array in arrays.items()}

    def separable_rows(self, in_: int) -> int:
        if not self.is_flat:
            return self.row_tile
        span = math.lcm(_WORD_BITS, *(operand.per[1] or 1 for operand in self.operands.values()))
        return math.lcm(self.rows_multiple, span // math.gcd(span, in_))

    def repeat_rows(self, arrays: Arrays, shape: Shape, out: int) -> Arrays:
        before, after = self.storage(shape), self.storage((out, shape[1]))
        repeated = {**arrays, **{name: after.known[name] for name in self.fixed_tensors}}
        for name, placement in before.placements.items():
            tensor, axis = placement.tensor.name, "c" if self.is_flat else "r"
            repeated[tensor] = placement.repeated(arrays[tensor], axis, after.placements[name])
        return repeated

    @property
    def uncut(self) -> Shape:
        tiles = [self.operands[SCALE].per] if self.is_flat else [operand.per for operand in self.operands.values()]
        rows, columns = ([size or 1 for size in sizes] for sizes in zip(*tiles, strict=True))
        return math.lcm(*rows), math.lcm(self.elements, *columns)

    def take(self, arrays: Arrays, shape: Shape, rows: Array, columns: range) -> Arrays:
        return cutting.take(self.unpack(arrays, shape), rows, columns)

    def join(self, parts: Sequence[tuple[Arrays, Shape]]) -> Arrays:
        return cutting.join([self.unpack(*part) for part in parts])

    def rearrange(self, arrays: Arrays, shape: Shape, layout: Layout, target: Layout) -> Arrays:
        before, after = self.in_layout(layout), self.in_layout(target)
        grids, patterns = before.unpack(arrays, after.checked_shape(shape)), {}
        for name, placement in after.storage(shape).placements.items():
            patterns[name] = np.broadcast_to(grids[name], placement.grid)
            if before.operands[name].add != after.operands[name].add:
                numbers = np.broadcast_to(grids.numbers(name), placement.grid)
                patterns[name] = after.operands[name].patterns(numbers)
                if (lost := numbers[after.operands[name].numbers(patterns[name]) != numbers]).size:
                    raise ContractError(f"{self.name} in {target.name} cannot hold a {name} of {lost[0]:g}")
        return after.pack(Grids(after, shape, arrays, patterns))

    def decode(self, arrays: Arrays, shape: Shape, layout: Layout) -> Array:
        return self.in_layout(layout).unpack(arrays, shape).decode()

    def decode_pieces(self, arrays: Arrays, shape: Shape, layout: Layout) -> Iterator[tuple[slice, slice, Array]]:
        return ((rows, slice(None), values) for rows, values in self.in_layout(layout).unpack(arrays, shape).pieces())

    def envelope(self, arrays: Arrays, shape: Shape, layout: Layout, *, with_bias: bool) -> Array:
        return self.in_layout(layout).unpack(arrays, shape).envelope()

    def terms(self, arrays: Arrays, shape: Shape) -> Terms:
        return self.unpack(arrays, shape).terms()

    def order_of(self, operand: Operand, shape: Shape) -> Order:
        assert operand.place is not None
        variables = {**self.variables, "O": shape[0], "I": shape[1]}
        for condition, text in operand.place.orders:
            if evaluate(condition, variables):
                return parse_order(text, operand.place.transposed, variables)
        raise ContractError(f"{operand.name}: no order's condition holds for the shape {list(shape)}")


@lru_cache(maxsize=256)
def _in_layout(format: TensorFormat, layout: Layout) -> TensorFormat:
    layout.check(format)
    assert isinstance(layout, Rearranging)
    return layout.apply(format)


@lru_cache(maxsize=512)
def _storage(format: TensorFormat, shape: Shape) -> Storage:
    variables = {**format.variables, "O": shape[0], "I": shape[1]}
    tensors, known, placements = {}, {}, {}
    for rule in format.rules:
        sizes = tuple(evaluate(size, variables) for size in rule.shape)
        tensors[rule.name] = tensor = Tensor(rule.name, rule.dtype, sizes, rule.may_be_flat)
        if min(sizes, default=1) < 1:
            raise ContractError(f"the tensor {tensor} is empty, for a weight of {list(shape)}")
        if isinstance(rule.holds, str):
            known[rule.name] = _holding(tensor, np.arange(shape[1]) // (format.group or shape[1]))
        elif rule.holds:
            numbers = [evaluate(each, variables) if isinstance(each, str) else each for each in rule.holds]
            known[rule.name] = _holding(tensor, np.array(numbers))
    for name, operand in format.operands.items():
        if operand.place:
            order, tensor = format.order_of(operand, shape), tensors[operand.place.tensor]
            placements[name] = Placement(order, format.grid_shape(name, shape), operand.bits, tensor)
            placements[name].check()
    return Storage(tuple(tensors.values()), placements, known)


def _holding(tensor: Tensor, numbers: Array) -> Array:
    stored = numbers.astype(tensor.numpy_dtype)
    if not np.allclose(stored.astype(np.float64), numbers, rtol=2.0**-8, atol=0):
        raise ContractError(f"the tensor {tensor} cannot hold the numbers that it is to")
    return tensor.accept(stored)


def _check_contents(rule: TensorRule, found: Array, known: Array) -> None:
    if found.tobytes() == known.tobytes():
        return
    if rule.holds == SHUFFLED_GROUPS:
        if not np.array_equal(np.sort(found), known):
            raise ContractError(f"the tensor `{rule.name}` does not give each group as many columns as it has in order")
    elif (differs := np.flatnonzero(~np.isclose(found, known, rtol=2.0**-22, atol=0))).size:
        at = differs[0]
        raise ContractError(f"`{rule.name}[{at}]` is {found.flat[at]:.9g}, and must be {known.flat[at]:.9g}")

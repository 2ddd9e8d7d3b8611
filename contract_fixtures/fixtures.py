"""Fixtures: known weights, in canonical and kernel-native order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .arrays import Shape
from .errors import ContractError
from .formats.layout import INPUT_BLOCK_MAJOR, ROW_MAJOR
from .formats.protocol import Format
from .spec.contract import Contract, builtin_contract
from .stream import Stream
from .weight import PackedWeight

STANDARD_GRID = (4, 3)
MAX_ELEMENTS = 1 << 31


@dataclass(frozen=True)
class Fixture:
    """One weight. Its bytes follow from its `id` alone."""

    id: str
    canonical: PackedWeight

    @cached_property
    def kernel_native(self) -> PackedWeight:
        """For a format of several tensors, its first kernel layout that holds this shape, or else the canonical."""
        weight = self.canonical
        format = weight.contract.format(weight.format)
        if format.canonical_layout == ROW_MAJOR:
            return weight.to_layout(INPUT_BLOCK_MAJOR)
        for layout in weight.contract.tensor_layouts.values():
            if layout.moves and layout.may_be_native and layout.fits(format, weight.shape):
                return weight.to_layout(layout.name)
        return weight


def standard_shape(format: Format) -> Shape:
    return format.standard_rows, STANDARD_GRID[1] * format.unit


def fixture(
    format: str, shape: Shape | None = None, *, content: str = "wide", seed: int = 0, contract: Contract | None = None
) -> Fixture:
    """A weight of `shape` `(out, in)`: by default 3 blocks or groups wide, and tall enough for orders to differ."""
    contract = contract or builtin_contract()
    described = contract.format(format)
    out, in_ = described.checked_shape(standard_shape(described) if shape is None else shape)
    if out * in_ > MAX_ELEMENTS:
        raise ContractError(f"a fixture holds at most {MAX_ELEMENTS:,} elements, and [{out}, {in_}] is more")
    name = f"{described.name}/{content}/{out}x{in_}" + (f"/seed{seed}" if seed else "")
    arrays = described.generate(content, (out, in_), Stream(name))
    return Fixture(name, PackedWeight(format, described.canonical_layout, (out, in_), arrays, contract=contract))


def block_tag_fixture(format: str, grid: Shape = STANDARD_GRID, *, contract: Contract | None = None) -> Fixture:
    """`grid` rows × blocks, with every byte of block `(o, b)` equal to `16·o + b`: for reading an order by eye."""
    contract = contract or builtin_contract()
    described, (rows, blocks) = contract.block_format(format), grid
    if not (0 < rows <= 16 and 0 < blocks <= 16):
        raise ContractError(f"one-byte tags can tell apart 1 to 16 rows of 1 to 16 blocks, not {rows} × {blocks}")
    tags = (16 * np.arange(rows)[:, None] + np.arange(blocks)).astype(np.uint8)
    shape = (rows, blocks * described.elements)
    weight = PackedWeight(format, ROW_MAJOR, shape, np.repeat(tags, described.bytes), contract=contract)
    return Fixture(f"{described.name}/tags/{shape[0]}x{shape[1]}", weight)

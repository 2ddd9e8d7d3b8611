"""A layout of formats of several tensors: it gives some operands other tensors, and another order in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import lcm
from typing import TYPE_CHECKING

from ...errors import ContractError
from ..layout import CHECKPOINT, Layout
from .expressions import Expression
from .format import TensorFormat, TensorRule
from .operands import SCALE, Place

if TYPE_CHECKING:
    from ..protocol import Format


@dataclass(frozen=True)
class Move:
    """Where an operand goes. Its tensor keeps its name and dtype unless others are given."""

    shape: tuple[Expression, ...]
    orders: tuple[tuple[Expression, str], ...]
    transposed: bool = False
    tensor: str | None = None
    dtype: str | None = None


@dataclass(frozen=True, eq=False)
class TensorLayout(Layout):
    description: str = ""
    families: tuple[str, ...] | None = None  # None is all
    bits: tuple[int, ...] | None = None
    groups: tuple[int | None, ...] | None = None
    moves: Mapping[str, Move] = field(default_factory=dict)  # by operand
    tile_rows: int = 1
    scale_types: tuple[str, ...] | None = None
    may_be_native: bool = True  # a fixture's `kernel_native`, which a later layout must not change

    @property
    def group(self) -> int:
        return lcm(self.rows_multiple, self.tile_rows)

    @property
    def is_canonical(self) -> bool:
        return self.name == CHECKPOINT

    def takes_family(self, name: str) -> bool:
        return self.families is None or name in self.families

    def holds(self, format: "Format", out: int = 0) -> bool:
        return self._obstacle(format) is None and out % self.rows_multiple == 0

    def check(self, format: "Format", out: int = 0) -> None:
        if obstacle := self._obstacle(format):
            raise ContractError(f"{self.name} is not defined for {format.name}: {obstacle}")
        super().check(format, out)

    def _obstacle(self, format: "Format") -> str | None:
        if not isinstance(format, TensorFormat):
            return f"it is for formats of several tensors, and this one's canonical layout is {format.canonical_layout}"
        limits = {
            "families": (format.family, self.families),
            "bit widths": (format.params["bits"], self.bits),
            "group sizes": (format.group, self.groups),
            "scale types": (format.operands[SCALE].kind, self.scale_types),
        }
        for what, (value, allowed) in limits.items():
            if allowed is not None and value not in allowed:
                return f"it takes only the {what} {', '.join(str(each or 'CHANNEL') for each in allowed)}"
        return f"it has no place for a shuffled `{format.group_index}`" if self.moves and format.group_index else None

    def apply(self, format: TensorFormat) -> TensorFormat:
        """A moved integer is stored as the number that it stands for. Tensors that nothing needs are left out."""
        old_rules, rules, operands = {rule.name: rule for rule in format.rules}, {}, dict(format.operands)
        for name, operand in format.operands.items():
            if operand.place is None:
                continue
            rule, move = old_rules[operand.place.tensor], self.moves.get(name)
            if move and operand.always is not None:
                operands[name] = replace(operand, place=None, per=(None, None), add=0, reserved=())
                continue
            if move:
                rule = TensorRule(move.tensor or rule.name, move.dtype or rule.dtype, move.shape)
                reserved = () if operand.add else operand.reserved
                place = Place(rule.name, move.orders, move.transposed)
                operands[name] = replace(operand, place=place, add=0, reserved=reserved)
            rules[rule.name] = rule
            if operand.table_tensor:
                rules[operand.table_tensor] = old_rules[operand.table_tensor]
        return replace(
            format,
            variables={**format.variables, "B": format.params["bits"], "G": format.group or "I"},
            rules=tuple(rules.values()),
            operands=operands,
            rows_multiple=lcm(format.rows_multiple, self.rows_multiple),
            elements=lcm(format.elements, self.in_multiple),
        )

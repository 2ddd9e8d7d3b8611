"""What a conversion may do to a tensor on purpose, and how `--expect` spells it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures import ContractError

from .parts import Part
from .views import Adjusted, Columns, Rows, Transposed

SAME, TRANSPOSED, PERMUTED, UNPERMUTED = "same", "transposed", "permuted", "unpermuted"
SHIFTED, SCALED = "shifted", "scaled"
IGNORED = "ignored"  # whether it is there or not, and whatever it holds
_TAKES = {TRANSPOSED: "", PERMUTED: ":HEADS", UNPERMUTED: ":HEADS", SHIFTED: ":NUMBER", SCALED: ":NUMBER", IGNORED: ""}


@dataclass(frozen=True)
class Change:
    kind: str
    amount: float = 0  # for a permutation it is the head count, and 0 if that is not known

    def __str__(self) -> str:
        return f"{self.kind}:{self.amount:g}" if self.amount else self.kind

    @property
    def inverse(self) -> "Change":
        if self.kind == SHIFTED:
            return Change(SHIFTED, -self.amount)
        return replace(self, kind={PERMUTED: UNPERMUTED, UNPERMUTED: PERMUTED}.get(self.kind, self.kind))

    @property
    def words(self) -> str:
        heads = f" for {self.amount:g} head{'s' if self.amount > 1 else ''}" if self.amount else ""
        return {
            PERMUTED: f"with the q/k permutation{heads}",
            UNPERMUTED: f"with the inverse of the q/k permutation{heads}",
            SHIFTED: f"shifted by {self.amount:g}",
            SCALED: f"scaled by {self.amount:g}",
        }.get(self.kind, self.kind)


Changes = tuple[Change, ...]


def spelling(changes: Changes) -> str:
    return ",".join(map(str, changes)) or SAME


def in_words(changes: Changes) -> str:
    if len(changes) == 2 and changes[0] == changes[1]:
        return f"{changes[0].words}, applied twice"
    return " and ".join(change.words for change in changes) or "unchanged"


def parse_changes(text: str) -> Changes:
    changes = []
    for word in text.lower().split(","):
        kind, _, number = word.strip().partition(":")
        if kind == SAME and not number:
            continue
        try:
            amount = float(number or 0)
        except ValueError:
            amount = math.nan
        is_valid = {
            "": not number,
            ":HEADS": not number or (amount >= 1 and amount.is_integer()),
            ":NUMBER": math.isfinite(amount) and amount != 0,
        }
        if kind not in _TAKES or not is_valid[_TAKES[kind]]:
            known = ", ".join([SAME, *(name + takes for name, takes in _TAKES.items())])
            raise ContractError(f"--expect: {word!r} is no relation; they are {known}")
        changes.append(Change(kind, amount))
    return tuple(changes)


def changed(part: Part, changes: Sequence[Change]) -> Part | None:
    """None if a permutation does not fit its rows."""
    for change in changes:
        values = part.matrix
        if change.kind == TRANSPOSED and not part.is_vector:
            values = Transposed(values)
        elif change.kind == SHIFTED:
            values = Adjusted(values, offset=change.amount)
        elif change.kind == SCALED:
            values = Adjusted(values, factor=change.amount)
        elif change.kind in (PERMUTED, UNPERMUTED):
            heads = int(change.amount)
            if not heads or part.outputs % (2 * heads):
                return None
            # transformers keeps the two halves of a head's rotary pairs apart, and GGUF keeps each pair together.
            within_head = (2, -1) if change.kind == PERMUTED else (-1, 2)
            order = np.arange(part.outputs).reshape(heads, *within_head).swapaxes(1, 2).reshape(-1)
            values = Columns(values, order) if part.is_vector else Rows(values, order)
        part = replace(part, values=values)
    return part

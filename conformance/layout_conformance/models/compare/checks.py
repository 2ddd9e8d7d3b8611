"""What was found of a model's keys: those of its config, its tokenizer and its quantization."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..metadata.settings import is_same
from .findings import Finding, Relation, Status, note

_LONGEST_SHOWN = 80


@dataclass(frozen=True)
class KeyCheck:
    key: str  # as `--expect` names it
    finding: Finding
    found: Any = None
    meant: Any = None


def shown(value: Any) -> str:
    """Returns a value as a config would have it, cut short."""
    if value is None:
        return "absent"
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


@dataclass
class KeyChecks:
    made: list[KeyCheck] = field(default_factory=list)
    not_made: list[str] = field(default_factory=list)  # what was not looked at, and why

    def holds(self, key: str, value: Any = None) -> None:
        self.made.append(KeyCheck(key, note(Relation.SAME), value, value))

    def add(self, key: str, finding: Finding, found: Any = None, meant: Any = None) -> None:
        self.made.append(KeyCheck(key, finding, found, meant))

    def equal(
        self, key: str, found: Any, meant: Any, *, is_absent: bool = False, status: Status = Status.FAULT
    ) -> None:
        """Holds a value to the source's. If the key is absent, `found` is its default."""
        if is_same(found, meant):
            self.holds(key, found)
            return
        words = f"absent, which counts as {shown(found)}" if is_absent and found is not None else shown(found)
        detail = f"it is {words}, and should be {shown(meant)}"
        self.add(key, Finding(status, Relation.SETTING, "it is not what the source has", detail), found, meant)

    def excuse(self, applies: Callable[[KeyCheck], bool], relation: Relation, why: str) -> None:
        """Turns some of the checks that do not hold into notes."""
        for at, check in enumerate(self.made):
            if check.finding.status != Status.HOLDS and applies(check):
                self.made[at] = replace(check, finding=note(relation, why, check.finding.detail))

"""A converted part with the source's that it is meant to hold, and what was found of the two."""

from dataclasses import dataclass, field
from functools import cached_property

from .findings import Finding
from .intent import Intent
from .names import gguf_name, own_key
from .parts import TensorPart
from .reading import Reading
from .steps import Steps, derived

BY_NAME = "name"
BY_VALUE = "value"
TIED = "tie"


@dataclass(frozen=True, eq=False)
class Pair:
    source: TensorPart
    converted: TensorPart
    name: str  # in GGUF, as far as that is known
    steps: Steps = ()
    cuts: Steps = ()  # the steps before those, by which `source` was taken from its tensor
    paired_by: str = BY_NAME
    problem: Finding | None = None  # why the two cannot be compared
    fold_doubt: float = 0.0  # of the factors of its layer's folds, if the source has been given any

    @property
    def is_folded(self) -> bool:
        return self.fold_doubt > 0

    @cached_property
    def wanted(self) -> TensorPart | None:
        """The source after its steps, if it then has the converted part's shape."""
        return None if self.problem else derived(self.source, self.steps, self.converted)


@dataclass(frozen=True, eq=False)
class Unpaired:
    """A part that was planned, and is not there."""

    part: TensorPart
    steps: Steps = ()
    name: str | None = None  # that it should have


@dataclass
class Pairing:
    intent: Intent
    pairs: list[Pair] = field(default_factory=list)
    sources: list[Unpaired] = field(default_factory=list)
    converted: list[TensorPart] = field(default_factory=list)

    def usual_name(self, part: TensorPart) -> str:
        """Returns its name in GGUF, if that is known."""
        name = own_key(part.name)[0]
        return gguf_name(name, self.intent.architecture) or gguf_name(name, None) or name


@dataclass(frozen=True, eq=False)
class Outcome:
    """Of one pair, or of a part that only one side has."""

    name: str  # in GGUF, as far as that is known
    source: TensorPart | None
    converted: TensorPart | None
    finding: Finding
    pair: Pair | None = None
    reading: Reading | None = None

    @property
    def part(self) -> TensorPart:
        """The one that it goes by."""
        part = self.converted or self.source
        assert part is not None
        return part

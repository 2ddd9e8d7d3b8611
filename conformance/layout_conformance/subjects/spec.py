"""What a config declares about one subject, and how to reach it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from contract_fixtures.arrays import Shape
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import OPERAND_KEYS
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.revisions import POISON_SINCE
from contract_fixtures.suite.scope import Limits

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class KnownFailure:
    """An entry of `xfail`."""

    cases: str  # a pattern
    reason: str
    fault: str | None = None  # or "error". Without one, it is any wrong result.


@dataclass(frozen=True)
class SubjectSpec:
    """One `[subjects.NAME]` table. Format and layout names are the contract's own spelling."""

    name: str
    role: str
    formats: tuple[str, ...]
    layout: str = ROW_MAJOR
    source_layout: str = ROW_MAJOR  # what a converter reads
    to: str | None = None  # the format that a converter writes, if it is another
    is_opaque: bool = False  # whether `layout` is private to a converter and what it feeds
    left_out_of_all: Mapping[str, list[str]] = field(default_factory=dict)  # by family: words such as G32 or SYM
    feeds: str | None = None
    implements: str | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)
    limits: Limits = field(default_factory=Limits)
    activation_range: tuple[float, float] | None = None
    x_packing: tuple[str, str] | None = None  # the format and the layout in which `x` is handed over, if not float32
    input_scale: bool = False
    bias: bool = False
    guards: bool = False
    xfail: tuple[KnownFailure, ...] = ()
    skips_unsupported: bool = False
    shapes: tuple[Shape, ...] = ()
    batches: tuple[int, ...] = ()
    max_work: int | None = None
    without: tuple[str, ...] = ()  # kinds of case
    diagnosis_calls: int | None = None
    architectures: tuple[str, ...] = ()  # of tiny models; none stands for all
    container: str | None = None  # of a float model, if the subject converts one
    kv_cache: str | None = None  # a format

    # How to reach it. Relative paths start at `folder`, the config file's.
    folder: Path = Path()
    where: str = "subject"  # "FILE: subjects.NAME", for messages
    python: str | None = None
    prepare: str | None = None
    keywords: Mapping[str, object] = field(default_factory=dict)
    prepare_keywords: Mapping[str, object] = field(default_factory=dict)
    isolate: bool = False
    command: tuple[str, ...] | None = None
    library: str | None = None
    symbol: str | None = None
    setup: str | None = None  # a function of the library, called once before any other
    arguments: tuple[str, ...] | None = None
    build: tuple[str, ...] | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None

    def affords(self, work: int) -> bool:
        """Whether one call may have this `batch · out · in`."""
        return self.max_work is None or work <= self.max_work

    @property
    def layout_read(self) -> str:
        return self.source_layout if SIGNATURES[self.role].has_source else self.layout

    @property
    def takes_any_probe(self) -> bool:
        """Or only its own cases judge it rightly, so it cannot be fuzzed or identified."""
        is_private = self.is_opaque and SIGNATURES[self.role].has_source
        return SIGNATURES[self.role].takes_any_weight and not self.to and not is_private

    @property
    def is_x_packed(self) -> bool:
        """Whether `x` arrives in the format of `activations`, so that the subject rounds nothing."""
        return self.x_packing is not None and self.x_packing[0] == self.accuracy.x_format

    @property
    def operand_keys(self) -> dict[str, str | bool]:
        """As an interface has them."""
        layout = self.x_packing and self.is_x_packed and self.x_packing[1]
        values = (self.accuracy.x_format, layout, self.input_scale, self.bias)
        return {key: value for key, value in zip(OPERAND_KEYS, values, strict=True) if value}

    @property
    def formats_written(self) -> tuple[str, ...]:
        return (self.to,) if self.to else self.formats

    @property
    def gets_poison(self) -> bool:
        return self.accuracy.revision >= POISON_SINCE

    @property
    def in_child(self) -> bool:
        return self.isolate or self.python is None

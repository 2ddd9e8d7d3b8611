"""A probe is one weight, the activations to multiply it by, and the fault that it is there to catch."""

import math
from dataclasses import dataclass, field

from ..arrays import Shape
from . import activations, rows
from .scope import case_name


@dataclass(frozen=True)
class Kind:
    content: str
    grade: str  # a row of tolerance.EXPONENTS
    activations: rows.RowMaker
    purpose: str
    repeats_rows: bool = False  # of a tall weight, which makes it and its reference cheap
    is_fenced: bool = False  # in a child process, an unmapped page follows each input


KINDS = {
    "narrow": Kind("narrow", "narrow", rows.every_column, "reads back weights that every precision holds exactly"),
    "wide": Kind("wide", "wide", rows.every_column, "reads back full-mantissa scales and full-range sub-scales"),
    "sampled": Kind(
        "narrow", "narrow", rows.some_columns, "reads back exact weights from the path for large, aligned shapes"
    ),
    "subnormal": Kind(
        "subnormal", "wide", rows.some_columns, "subnormal and zero scales are neither flushed nor misread"
    ),
    "extreme": Kind("extreme", "wide", rows.some_columns, "scales of every exponent are read right"),
    "half-range": Kind(
        "half-range", "wide", rows.some_columns, "scales of every exponent that fp16 results allow are read right"
    ),
    "patterns": Kind("extreme", "wide", rows.every_column, "every finite F16 pattern is read right"),
    "codebook": Kind("narrow", "narrow", rows.every_column, "every entry of the codebook is right"),
    "shape": Kind("wide", "wide", rows.every_column, "every block gets to its place at this row count and row length"),
    "dense": Kind("wide", "dense", rows.dense_rows, "every block, row and batch row counts at this shape and batch"),
    "tail": Kind(
        "wide", "dense", rows.dense_rows, "a float row that is no multiple of 32 is handled right, or refused"
    ),
    "edge": Kind("wide", "wide", rows.every_column, "a partial group, tile or word is read right, and no padding"),
    "edge-sums": Kind("wide", "dense", rows.dense_rows, "a partial group, tile or word adds up right"),
    "reuse": Kind(
        "wide", "dense", rows.changing_batches, "one prepared weight stays right through batches of changing size"
    ),
    "sums": Kind(
        "narrow", "sums", rows.dense_and_one_hot, "sums of exact weights are as precise as the `output` stage declares"
    ),
    "thin": Kind(
        "wide", "dense", rows.thin, "no index, counter or launch overflows on a very long axis", repeats_rows=True
    ),
    "large": Kind(
        "wide",
        "dense",
        rows.lattices_and_combs,
        "the path that a real model's weights and batches take is right",
        repeats_rows=True,
        is_fenced=True,
    ),
    "fenced": Kind(
        "wide", "dense", rows.lattices_and_combs, "nothing past the end of an input is read", is_fenced=True
    ),
    "sweep": Kind("wide", "dense", rows.sweep, "no part of a row is lost within a wide bound", repeats_rows=True),
    "uneven": Kind(
        "wide", "levels", rows.of(activations.uneven, 10), "each block of activations has its own int8 scale"
    ),
    "zeros": Kind(
        "wide", "dense", rows.of(activations.with_zeros, 6), "rows and blocks of zero activations add nothing"
    ),
    "one-signed": Kind(
        "wide", "levels", rows.of(activations.one_signed, 4), "activations of one sign add up without overflow"
    ),
    "outliers": Kind(
        "wide",
        "levels",
        rows.of(activations.outliers, 4),
        "one large activation sets its block's scale, wherever it is",
    ),
    "between": Kind(
        "wide", "rounded", rows.of(activations.between, 8), "an activation between two int8 codes goes to the nearer"
    ),
    "natural": Kind(
        "wide", "rounded", rows.of(activations.natural, 4), "natural activations are off by no more than int8 rounding"
    ),
    "saturated": Kind(
        "heavy", "levels", rows.saturating, "the largest codes times the largest activations overflow no integer"
    ),
}
# The kinds that vary the activations on ordinary weights.
VARIED = ("uneven", "zeros", "one-signed", "outliers", "between", "natural")


@dataclass(frozen=True)
class Probe:
    kind: str
    format: str
    shape: Shape
    batch: int | None = None  # None for a converter or a decoder
    seed: int = 0
    since: int = field(default=1, compare=False)

    @property
    def name(self) -> str:
        return case_name(self.kind, self.shape, self.batch) + (f"/seed{self.seed}" if self.seed else "")

    @property
    def id(self) -> str:
        return f"{self.format}/{self.name}"

    @property
    def purpose(self) -> str:
        return KINDS[self.kind].purpose

    @property
    def weight_key(self) -> object:
        """Probes with one key have one weight."""
        return self.format, KINDS[self.kind].content, self.shape, self.seed, self.may_repeat_rows

    @property
    def may_repeat_rows(self) -> bool:
        return KINDS[self.kind].repeats_rows and self.shape[0] > rows.PERIOD

    @property
    def can_be_judged(self) -> bool:
        return True

    @property
    def work(self) -> int:
        """`batch · out · in` of its largest call."""
        return math.prod(self.shape) * (self.batch or 1)

    @property
    def is_identity(self) -> bool:
        """Whether the activations are a whole identity matrix, with as many rows as the weight has columns."""
        return self.batch is not None and KINDS[self.kind].activations is rows.every_column

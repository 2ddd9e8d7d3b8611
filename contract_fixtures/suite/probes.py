"""A probe is one weight, the activations to multiply it by, and the fault that it is there to catch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from ..arrays import Array, Shape, round_up
from ..fixtures import fixture
from ..matmul import matmul_weight_transposed
from ..spec.contract import Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import activations, tolerance
from .scope import case_name


@dataclass(frozen=True)
class Kind:
    content: str
    grade: str  # a row of tolerance.EXPONENTS
    # "every" column one-hot, a "sample" of the columns, "lattice" rows, or a "sequence" of batch sizes
    activations: str
    purpose: str


KINDS = {
    "narrow": Kind("narrow", "narrow", "every", "reads back weights that every precision holds exactly"),
    "wide": Kind("wide", "wide", "every", "reads back full-mantissa scales and full-range sub-scales"),
    "sampled": Kind("narrow", "narrow", "sample", "reads back exact weights from the path for large, aligned shapes"),
    "subnormal": Kind("subnormal", "wide", "sample", "subnormal and zero scales are neither flushed nor misread"),
    "extreme": Kind("extreme", "wide", "sample", "scales of every exponent are read right"),
    "half-range": Kind(
        "half-range", "wide", "sample", "scales of every exponent that fp16 results allow are read right"
    ),
    "patterns": Kind("extreme", "wide", "every", "every finite F16 pattern is read right"),
    "codebook": Kind("narrow", "narrow", "every", "every entry of the codebook is right"),
    "shape": Kind("wide", "wide", "every", "every block gets to its place at this row count and row length"),
    "dense": Kind("wide", "dense", "lattice", "every block, row and batch row counts at this shape and batch"),
    "tail": Kind("wide", "dense", "lattice", "a float row that is no multiple of 32 is handled right, or refused"),
    "reuse": Kind("wide", "dense", "sequence", "one prepared weight stays right through batches of changing size"),
}

_SAMPLED_COLUMNS = 12
_SPOT_ROWS = 4
_SMALL_ELEMENTS = 1 << 20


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


@dataclass(frozen=True, eq=False)
class Inputs:
    """A probe's inputs. The rows of `x` go to one prepared weight, `calls[i]` of them in call `i`.

    For generated inputs every product and sum is exact in float64, so no BLAS can change `expected` or `bounds`.
    """

    weight: PackedWeight
    grade: str
    x: Array | None = None
    calls: tuple[int, ...] = ()

    @cached_property
    def expected(self) -> Array:
        """`x · Wᵀ` in float64 or, without `x`, the decoded weight."""
        return self.weight.decode() if self.x is None else matmul_weight_transposed(self.x, self.weight)

    def given(self) -> list[Array]:
        """All that a subject gets."""
        return [*self.weight.arrays.values(), *([] if self.x is None else [self.x, np.array(self.calls, "<i8")])]

    def bounds(self, accuracy: tolerance.Accuracy) -> Array:
        return tolerance.bounds(self.weight, self.x, self.grade, accuracy)


InputsMaker = Callable[[Probe, Contract], Inputs]


def _weight(format: str, shape: Shape, content: str, seed: int, contract: Contract) -> PackedWeight:
    return fixture(format, shape, content=content, seed=seed, contract=contract).canonical


def make_inputs(probe: Probe, contract: Contract, weight: Callable[..., PackedWeight] = _weight) -> Inputs:
    return inputs_for(probe, weight(probe.format, probe.shape, KINDS[probe.kind].content, probe.seed, contract))


def remembering_maker() -> InputsMaker:
    """`make_inputs` that keeps the latest weights, since a converter and a kernel are given the same ones."""
    small, large = lru_cache(128)(_weight), lru_cache(2)(_weight)

    def make(probe: Probe, contract: Contract) -> Inputs:
        return make_inputs(probe, contract, small if math.prod(probe.shape) <= _SMALL_ELEMENTS else large)

    return make


def inputs_for(probe: Probe, weight: PackedWeight) -> Inputs:
    """The probe's activations, with a weight of its shape from anywhere."""
    kind, batch, in_ = KINDS[probe.kind], probe.batch, probe.shape[1]
    if batch is None:
        return Inputs(weight, "narrow" if kind.grade == "narrow" else "wide")
    stream = Stream(f"{probe.id}/x")
    if kind.activations == "sequence":
        calls = (batch, 1, min(4, batch), batch, 1)
        x = np.vstack([activations.spots(rows, in_, stream / str(rows)) for rows in calls])
        return Inputs(weight, kind.grade, x, calls)
    if kind.activations == "lattice":
        x = activations.lattice(batch, in_, stream)
        if in_ > weight.contract.format(probe.format).unit:
            x = np.vstack([x, activations.spots(round_up(_SPOT_ROWS, batch), in_, stream / "spots")])
    else:
        columns = np.arange(in_)
        if kind.activations == "sample" and not weight.contract.format(probe.format).is_float:
            count = min(in_, round_up(_SAMPLED_COLUMNS, batch))
            columns = np.arange(count) * in_ // count + stream.below(in_ // count, count)
        value = 1.0 if kind.grade == "narrow" else activations.NEARLY_ONE
        x = activations.one_hot(np.resize(columns, round_up(len(columns), batch)), in_, value)
    return Inputs(weight, kind.grade, x, (batch,) * (len(x) // batch))

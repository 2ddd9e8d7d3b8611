"""One subject with one format: hand it vectors, and set the answer beside the reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from contract_fixtures import PackedWeight, tolerance
from contract_fixtures.arrays import Array
from contract_fixtures.contract import Contract
from contract_fixtures.formats import Format
from contract_fixtures.probes import Probe, Vectors, make_vectors

from ..config.model import SubjectSpec
from ..subjects.base import Call, Subject, Weight


@dataclass(frozen=True, eq=False)
class Trial:
    """What a subject answered. Without `allowed` it is bytes, which must be equal, length included."""

    vectors: Vectors
    given: Weight
    expected: Array
    found: Array
    allowed: Array | None

    @cached_property
    def wrong(self) -> Array:
        if self.allowed is not None:
            return tolerance.outside(self.found, self.expected, self.allowed)
        differs: Array = self.found != self.expected if self.is_whole else np.ones(self.expected.shape, bool)
        return differs

    @property
    def is_whole(self) -> bool:
        return self.found.shape == self.expected.shape

    @property
    def holds(self) -> bool:
        return not self.wrong.any()

    @property
    def shares(self) -> Array:
        """Each element's error as a share of its bound. A wrong byte is infinitely far off."""
        if self.allowed is None:
            return np.where(self.wrong, np.inf, 0.0)
        return tolerance.share(self.found, self.expected, self.allowed)

    def summary(self) -> str:
        if not self.is_whole:
            return f"{self.found.size} bytes came back, not {self.expected.size}"
        at = tuple(int(index) for index in np.unravel_index(self.wrong.argmax(), self.wrong.shape))
        count = f"{np.count_nonzero(self.wrong)} of {self.wrong.size}"
        if self.allowed is None:
            return f"{count} bytes differ; byte {at[0]} is 0x{self.found[at]:02X}, not 0x{self.expected[at]:02X}"
        name = "W" if self.vectors.x is None else "y"
        found, expected = f"{self.found[at]:.7g}", f"{self.expected[at]:.7g} ± {self.allowed[at]:.2g}"
        return f"{count} values are wrong; {name}{list(at)} is {found}, not {expected}"


@dataclass(frozen=True, eq=False)
class Bench:
    subject: Subject
    format: Format
    contract: Contract
    # Where a probe's vectors come from: generated, or a pinned bundle.
    source: Callable[[Probe, Contract], Vectors] = make_vectors
    # What diagnosis has already learnt about this subject and format.
    notes: dict[Any, Any] = field(default_factory=dict)

    @property
    def spec(self) -> SubjectSpec:
        return self.subject.spec

    def vectors(self, probe: Probe) -> Vectors:
        return self.source(probe, self.contract)

    def give(self, weight: PackedWeight) -> Weight:
        """The weight in the layout that the subject says it reads."""
        return Weight(weight.format, self.spec.reads, weight.shape, weight.to_layout(self.spec.reads).data)

    def trial(self, vectors: Vectors, given: Weight | None = None) -> Trial:
        """Run the vectors. `given` replaces the weight's own bytes, as when they come from a converter."""
        given = given or self.give(vectors.weight)
        with self.subject.hold(given) as call:
            return self.compare(vectors, given, run_calls(call, vectors))

    def compare(self, vectors: Vectors, given: Weight, found: Array) -> Trial:
        if self.spec.role == "convert":
            return Trial(vectors, given, vectors.weight.to_layout(self.spec.layout).data, found, None)
        return Trial(vectors, given, vectors.expected, found, vectors.bounds(self.spec.accuracy))


def run_calls(call: Call, vectors: Vectors) -> Array:
    if vectors.x is None:
        return call(None)
    results, start = [], 0
    for rows in vectors.calls:
        results.append(call(vectors.x[start : start + rows]))
        start += rows
    return np.concatenate(results)

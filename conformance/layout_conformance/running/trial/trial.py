"""A trial is one call of a subject, with its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.calls import Call, matrix_call

from ...subjects.base import Weight
from .expectations import Expectation


@dataclass(frozen=True, eq=False)
class Trial:
    call: Call
    given: Weight
    found: Array  # numbers, the bytes of a converter between layouts, or the values of any other weight
    expect: Callable[[], Expectation]  # a diagnosis makes many trials that need no reference

    @cached_property
    def answer(self) -> Expectation:
        return self.expect()

    @property
    def holds(self) -> bool:
        return self.answer.holds

    @property
    def is_of_bytes(self) -> bool:
        return self.found.dtype == np.uint8

    @property
    def batch(self) -> int | None:
        return next(iter(self.call.batches), None)

    def first_wrong(self) -> tuple[int, Call]:
        """The index of the first batch that went wrong, and the call of that batch alone."""
        call = self.call
        if call.x is None:
            return 0, call
        stops = np.cumsum(call.batches)
        index = int(np.searchsorted(stops, np.any(self.answer.wrong, axis=1).argmax(), side="right"))
        rows = call.batches[index]
        return index, matrix_call(call.weight, call.grade, call.x[stops[index] - rows : stops[index]])

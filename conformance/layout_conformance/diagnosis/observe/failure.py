"""A wrong answer under examination, and the preconditions that most checks have.

A precondition gives the things that a check is to look at, or nothing if the check does not apply.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite.calls import Call, matrix_call

from ...running.trial.approximation import Approximates
from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from .linearity import is_the_matrix
from .observation import BlockObservation, Observation, Written, observe


@dataclass(frozen=True, eq=False)
class Failure:
    bench: Bench
    trial: Trial
    examine: Callable[[Bench, Trial], Diagnosis]  # finds the fault of another trial
    needs_content: bool = field(default=False, kw_only=True)  # other weights of this shape are right
    needs_many_rows: bool = field(default=False, kw_only=True)  # and the weight is too costly to read back

    @property
    def call(self) -> Call:
        return self.trial.call

    @property
    def is_of_rounding(self) -> bool:
        """Whether the subject had to choose codes. What it read is then seen only through what it wrote."""
        answer = self.trial.answer
        return isinstance(answer, Approximates) and not answer.is_all_exact

    @cached_property
    def among_zeros(self) -> "Failure":
        """The same call, with zero bytes around its inputs and not NaN."""
        bench = replace(self.bench, among_zeros=True)
        return replace(self, bench=bench, trial=bench.trial(self.call))

    @cached_property
    def rerun(self) -> Trial:
        return self.trial if _is_same(self.among_zeros.trial, self.trial) else self.bench.trial(self.call)

    @cached_property
    def reads_outside(self) -> bool:
        """Whether the answer depends on the bytes around the inputs, and does not vary by itself."""
        calm = self.among_zeros
        return not _is_same(calm.trial, self.rerun) and _is_same(calm.trial, calm.bench.trial(self.call))

    @cached_property
    def steady(self) -> "Failure":
        """The same failure, in surroundings in which the same inputs give the same answer."""
        if self.is_of_rounding:
            return self
        return self.among_zeros if self.reads_outside else replace(self, trial=self.rerun)

    @cached_property
    def written(self) -> Written:
        return Written(
            self.bench, self.trial, np.arange(self.call.weight.shape[1]), self.trial.found.astype(np.float64)
        )

    @cached_property
    def matrix(self) -> Observation:
        if self.is_of_rounding:
            return self.written
        call = self.trial.first_wrong()[1]
        grade = "narrow" if call.grade == "narrow" else "wide"
        return observe(self.bench, matrix_call(call.weight, grade), next(iter(call.batches), None))

    @cached_property
    def is_misread(self) -> bool:
        """Whether the subject works with one matrix, and that is wrong."""
        return bool(self.matrix.wrong.any()) and is_the_matrix(self.matrix)


def _is_same(first: Trial, second: Trial) -> bool:
    return np.array_equal(first.found, second.found, equal_nan=True)


def any_failure(failure: Failure) -> list[Failure]:
    return [failure.steady]


def reader(failure: Failure) -> list[Failure]:
    """Of a subject whose answer should follow from the weight alone, as it was first seen."""
    return [] if failure.is_of_rounding else [failure]


def steady_reader(failure: Failure) -> list[Failure]:
    return reader(failure.steady)


def kernel(failure: Failure) -> list[Failure]:
    return [] if failure.call.x is None else [failure.steady]


def misreader(failure: Failure) -> list[Failure]:
    return [each for each in steady_reader(failure) if each.is_misread]


def wrong_matrix(failure: Failure) -> list[Observation]:
    """Of a reader or a writer, in any format."""
    steady = failure.steady
    if not steady.is_misread:
        return []
    return [steady.matrix if failure.needs_content else steady.matrix.with_some_output]


def blank_matrix(failure: Failure) -> list[Observation]:
    steady = failure.steady
    return [steady.matrix] if not failure.needs_content and steady.is_misread and steady.matrix.is_blank else []


def wrong_for_any_weight(failure: Failure) -> list[Observation]:
    """If other weights of the shape are right, nothing is simply left out or scaled."""
    return [] if failure.needs_content else wrong_matrix(failure)


def read_blocks(failure: Failure) -> list[BlockObservation]:
    return [read for read in wrong_matrix(failure) if isinstance(read, BlockObservation)]


def read_tensors(failure: Failure) -> list[Observation]:
    return wrong_matrix(failure) if isinstance(failure.bench.format, TensorFormat) and reader(failure) else []


def written(failure: Failure) -> list[Written]:
    return [failure.written] if isinstance(failure.trial.answer, Approximates) else []


def writer(failure: Failure) -> list[Failure]:
    return [failure] if failure.is_of_rounding else []

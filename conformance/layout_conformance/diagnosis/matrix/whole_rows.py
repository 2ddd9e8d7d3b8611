"""Name a fault of whole rows from a trial's own results, where a read-back would cost seconds.

A count or an index that overflows loses rows or gives them the results of others, whatever they are multiplied by.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array

from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.observation import Observation, sample_columns
from . import gaps, places

_FEWEST_RESULTS = 8  # of each row
_MOST_RESULTS = 32


def _by_row(trial: Trial, results: Array) -> Array:
    return results if trial.call.x is None else results.T


@dataclass(frozen=True, eq=False)
class _Results(Observation):
    """A kernel's has a column for each row of `x`."""

    @property
    def is_complete(self) -> bool:
        return False

    @cached_property
    def expected(self) -> Array:
        return _by_row(self.trial, self.trial.answer.expected)[:, self.columns]

    @cached_property
    def allowed(self) -> Array:
        return _by_row(self.trial, self.trial.answer.allowed)[:, self.columns]


def many_rows(failure: Failure) -> list[Observation]:
    """The results of a subject that is right with fewer rows."""
    trial = failure.trial
    if not failure.needs_many_rows or trial.is_of_bytes:
        return []
    found = _by_row(trial, trial.found)
    if found.shape[1] < _FEWEST_RESULTS:
        return []
    columns = sample_columns(failure.bench.format, found.shape[1], _MOST_RESULTS)
    results = _Results(failure.bench, trial, columns, found[:, columns].astype(np.float64))
    shows_all = np.array_equal(np.any(results.wrong, axis=1), np.any(_by_row(trial, trial.answer.wrong), axis=1))
    return [results] if shows_all else []


def lost_or_misplaced(results: Observation) -> Diagnosis | None:
    if results.is_blank:
        return gaps.no_output(results)
    return gaps.unwritten_rows(results) or places.row_sources(results)

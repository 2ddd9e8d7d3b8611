"""Faults of a kernel in which one row of `x` depends on its place in the batch, or on the other rows."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contract_fixtures.arrays import Array
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.activations import NEARLY_ONE

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..matrix.places import column_counts
from ..observe.failure import Failure, kernel
from ..observe.location import listing
from ..observe.matching import source_of
from ..observe.observation import observe_apart
from .history import returns_unset_memory

_MOST_SHIFTS = 1 << 12  # of x, that are tried
_OUTPUTS_MATCHED = 8
_CHECK_STRIDES = "Check the strides between batch rows, and the rows that remain after the last whole group."


@dataclass(frozen=True, eq=False)
class WrongBatch:
    bench: Bench
    trial: Trial  # of one batch

    @property
    def x(self) -> Array:
        return self.trial.call.arrays["x"]

    @cached_property
    def row(self) -> int:
        """The one that is most wrong."""
        return int(self.trial.answer.shares.max(axis=1).argmax())

    def with_x(self, x: Array) -> Trial:
        return self.bench.trial(self.trial.call.with_x(x, (len(x),)))

    def repeated(self, times: int) -> Trial:
        return self.with_x(np.tile(self.x[self.row], (times, 1)))


def wrong_batch(failure: Failure) -> list[WrongBatch]:
    """The first batch that goes wrong, if it has several rows and goes wrong by itself."""
    for steady in kernel(failure):
        call = steady.trial.first_wrong()[1]
        if call.batches[0] > 1 and not (trial := steady.bench.trial(call)).holds:
            return [WrongBatch(steady.bench, trial)]
    return []


def runs_into_next_row(batch: WrongBatch) -> Diagnosis | None:
    """The first columns of each row of `x` count for the row before it too, as when a last tile is not cut short."""
    rows, in_ = batch.x.shape

    def spills_from(first: int) -> bool:
        x = np.zeros_like(batch.x)
        x[1::2, first:] = NEARLY_ONE
        return bool(np.nan_to_num(batch.with_x(x).found[0 : rows - 1 : 2]).any())

    if not spills_from(0) or spills_from(in_ - 1):
        return None
    reach = bisect_left(range(in_), True, key=lambda first: not spills_from(first))
    spill = f"reads {reach} elements past the end of a row of x, into the next, at in = {in_}"
    # With zeros in every other row, nothing spills, and any columns that count twice show.
    x = np.zeros_like(batch.x)
    x[0] = batch.x[batch.row]
    alone = batch.with_x(x)
    if not alone.answer.wrong[0].any():
        return Diagnosis(
            "ragged-edge", spill, {"fix": "Cut the last tile of a row, or the last part of a split row, short at `in`."}
        )
    found = column_counts(observe_apart(batch.bench, batch.trial.call.weight, rows))
    return found and replace(found, message=f"{found.message}, and {spill}")


def wrong_places(batch: WrongBatch) -> Diagnosis | None:
    """The same x is right at some places of the batch, and wrong at others."""
    size = len(batch.x)
    wrong = np.any(batch.repeated(size).answer.wrong, axis=1)
    if wrong.all() or not wrong.any() or not np.array_equal(wrong, np.any(batch.repeated(size).answer.wrong, axis=1)):
        return None
    message = f"gets row{listing(wrong)} of a batch of {size} wrong, and the same x right in others"
    return Diagnosis("batch-rows", message, {"fix": _CHECK_STRIDES} if _is_lost_or_moved(batch) else {})


def _is_lost_or_moved(batch: WrongBatch) -> bool:
    """Whether the wrong row has no results, or right ones from elsewhere: what a wrong stride or count leaves."""
    answer = batch.trial.answer
    found = answer.found[batch.row]
    if not np.nan_to_num(found).any():
        return True
    # A stride of the results shifts them, and one of x shifts what they are made of.
    results = sliding_window_view(answer.expected.reshape(-1), len(found))
    margin = 2 * answer.allowed.max()
    if source_of(found, results, margin) is not None:
        return True
    rows = sliding_window_view(batch.x.reshape(-1), batch.x.shape[1])[:_MOST_SHIFTS]
    values = batch.trial.call.weight.decode()[:_OUTPUTS_MATCHED].astype(np.float64)
    return source_of(found[:_OUTPUTS_MATCHED], rows @ values.T, margin) is not None


def mixed_rows(batch: WrongBatch) -> Diagnosis | None:
    """A row that is right alone depends on its neighbours."""
    size = len(batch.x)
    answer = batch.trial.answer
    same = batch.repeated(size)
    wrong = np.any(same.answer.wrong, axis=1)
    if not np.array_equal(wrong, np.any(batch.repeated(size).answer.wrong, axis=1)) or not batch.repeated(1).holds:
        return None  # it depends on earlier calls, or on no batch
    found = answer.found[batch.row]
    expected = answer.expected[batch.row]
    approximate = batch.trial.call.bounds(replace(batch.bench.accuracy, approximate=True))
    is_near = np.linalg.norm(found - expected) < np.linalg.norm(expected) / 2
    if is_near and not tolerance.outside(answer.found, answer.expected, approximate).any():
        return None  # this may be no more than one int8 scale for the whole batch
    varies = np.isfinite(same.found).all() and tolerance.outside(same.found, found, 2 * same.answer.allowed).any()
    if (wrong.all() and not varies) or returns_unset_memory(batch.bench, batch.trial):
        return None  # the batched path has a fault of its own, whatever is in the batch
    message = f"mixes up the rows of a batch of {size}: row {batch.row} depends on the others, and is right alone"
    return Diagnosis("batch-rows", message, {"fix": _CHECK_STRIDES} if _is_lost_or_moved(batch) else {})

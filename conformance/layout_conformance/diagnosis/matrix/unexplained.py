"""What is left to say when no check has a name: a plain measurement."""

import numpy as np

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure
from ..observe.location import locate, locate_trial


def not_finite(failure: Failure) -> Diagnosis | None:
    if failure.is_misread:
        wrong = failure.matrix.found[failure.matrix.wrong]
        if not failure.bench.writes_layout and np.isfinite(wrong).mean() < 1 / 2:  # random bytes also make a few NaNs
            return Diagnosis("not-finite", f"returns NaN or infinity: {locate(failure.matrix)}")
    elif not np.isfinite(failure.trial.found).all():
        return Diagnosis("not-finite", f"returns NaN or infinity: {locate_trial(failure.trial)}")
    return None


def where_it_is_wrong(failure: Failure) -> Diagnosis:
    read = failure.matrix
    trial = read.trial
    if failure.is_of_rounding:
        where = locate(read) if failure.is_misread else trial.answer.summary()
        return Diagnosis("unknown", f"writes other values: {where}")
    if not failure.is_misread:
        what = "changes bytes, though not the values that they stand for" if read.is_complete else "is wrong"
        if read.batch:
            what = (
                "is no product with one matrix" if read.wrong.any() else "reads single weights right, but not their sum"
            )
        return Diagnosis("unknown", f"{what}: {locate_trial(failure.trial)}")
    what = "is wrong" if read.found[read.wrong].any() else "returns zeros"
    if failure.bench.writes_layout:
        is_reordered = np.array_equal(np.sort(trial.found), np.sort(trial.answer.expected))
        what = (
            "writes the right bytes in another order, which breaks up the blocks"
            if is_reordered
            else "writes other bytes"
        )
    return Diagnosis("unknown", f"{what}: {locate(read)}")

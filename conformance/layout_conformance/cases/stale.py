"""Cases that catch a subject answering for one weight with what it cached from another."""

from functools import partial

from ..diagnosis.examiner import diagnose_lapse
from .bench import Bench
from .case import PASSED, Case, Verdict, case_name
from .succession import Series, all_series, run_series


def stale_cases(bench: Bench) -> list[Case]:
    return [
        Case(
            bench.spec.name,
            bench.format.name,
            case_name("stale", series.shape, series.batch),
            f"{series.weights} weights stay apart: in turn at released addresses, and then held all at once",
            partial(_check, bench, series),
        )
        for series in all_series(bench)
    ]


def _check(bench: Bench, series: Series) -> Verdict:
    lapse = run_series(bench, series)
    if lapse is None:
        return PASSED
    return Verdict("failed", lapse.trial.summary(), diagnose_lapse(bench, lapse), lapse.trial)

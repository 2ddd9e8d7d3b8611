"""Cases that catch a subject answering for one weight with what it cached from another."""

from functools import partial

from contract_fixtures.arrays import Array
from contract_fixtures.suite.series import Series, series_calls

from ...diagnosis.examiner import examine_series
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Verdict
from ..trial.series import all_series, run_series
from .probes import judge


def stale_cases(bench: Bench) -> list[Case]:
    return [
        bench.case(
            series.name,
            series.purpose,
            partial(_check, bench, series),
            partial(_given, bench, series),
            work=series.work,
        )
        for series in all_series(bench)
    ]


def _given(bench: Bench, series: Series) -> list[Array]:
    return series_calls(series, bench.format, bench.contract).given()


def _check(bench: Bench, series: Series) -> Verdict:
    wrong = run_series(bench, series)
    if wrong is None:
        return PASSED
    return judge(bench, wrong.trial, partial(examine_series, bench, wrong))

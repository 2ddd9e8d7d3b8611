"""Run many weights of one shape past a subject, at addresses that it has seen before."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.series import Series, SeriesCalls, series_calls, series_plan

from .bench import Bench
from .trial import Trial


@dataclass(frozen=True)
class WrongInSeries:
    """The first wrong answer, and the other weight that it is the right answer for, if there is one."""

    series: Series
    trial: Trial
    weight: int
    repeats: int | None


def all_series(bench: Bench) -> list[Series]:
    return series_plan(bench.format, bench.scope, multiplies=bench.multiplies)


def _trials(bench: Bench, calls: list[Call]) -> Generator[tuple[int, Trial], None, None]:
    given = [bench.give(call.weight) for call in calls]
    for index, weight in enumerate(given):  # each is let go before the next comes
        with bench.hold(weight, recycle=True) as run:
            yield index, run(calls[index])
    with ExitStack() as stack:  # all are held together, and asked twice
        order = reversed(range(len(given)))
        held = [(index, stack.enter_context(bench.hold(given[index], recycle=True))) for index in order]
        for index, run in held * 2:
            yield index, run(calls[index])


def run_series(bench: Bench, series: Series) -> WrongInSeries | None:
    calls = series_calls(series, bench.format, bench.contract)
    if bench.spec.operand_keys or bench.accuracy.x_format:
        calls = SeriesCalls([bench.complete(call) for call in calls.each])
    if bench.writes_layout:
        expected = [call.weight.to_layout(bench.spec.layout).data for call in calls.each]
    else:
        expected, allowed = calls.references(bench.accuracy)

    def is_answer_for(index: int, found: Array) -> bool:
        if bench.writes_layout:
            return np.array_equal(found, expected[index])
        return not tolerance.outside(found, expected[index], allowed[index]).any()

    right: dict[int, bytes] = {}
    with closing(_trials(bench, calls.each)) as trials:
        for index, trial in trials:
            if right.get(index) != trial.found.tobytes() and not is_answer_for(index, trial.found):
                # A cache may still hold any of these weights from an earlier series.
                earlier = (other for other in range(series.weights) if is_answer_for(other, trial.found))
                return WrongInSeries(series, trial, index, next(earlier, None))
            right[index] = trial.found.tobytes()
    return None

"""Run many weights of one shape past a subject, at addresses that it has seen before."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.series import Series, series_inputs, series_plan

from ...subjects.base import Weight
from .bench import Bench, Trial


@dataclass(frozen=True)
class WrongInSeries:
    """The first wrong answer, and the other weight that it is the right answer for, if there is one."""

    series: Series
    trial: Trial
    weight: int
    repeats: int | None


def all_series(bench: Bench) -> list[Series]:
    return series_plan(bench.format, bench.scope, multiplies=bench.role.multiplies)


def _answers(bench: Bench, given: list[Weight], x: Array | None) -> Generator[tuple[int, Array], None, None]:
    for index, weight in enumerate(given):  # each is let go before the next comes
        with bench.hold(weight, recycle=True) as use:
            yield index, use(x)
    with ExitStack() as stack:  # all are held together, and asked twice
        order = reversed(range(len(given)))
        held = [(index, stack.enter_context(bench.hold(given[index], recycle=True))) for index in order]
        for index, use in held * 2:
            yield index, use(x)


def run_series(bench: Bench, series: Series) -> WrongInSeries | None:
    inputs, count = series_inputs(series, bench.format, bench.contract), series.weights
    given = [bench.give(each.weight) for each in inputs.each]
    if bench.role.writes_layout:
        expected, allowed = [each.weight.to_layout(bench.spec.layout).data for each in inputs.each], None
    else:
        expected, allowed = inputs.references(bench.accuracy)

    def is_answer_for(index: int, found: Array) -> bool:
        if allowed is None:
            return np.array_equal(found, expected[index])
        return not tolerance.outside(found, expected[index], allowed[index]).any()

    right: dict[int, bytes] = {}
    with closing(_answers(bench, given, inputs.each[0].x)) as answers:
        for index, found in answers:
            if right.get(index) != found.tobytes() and not is_answer_for(index, found):
                trial = bench.compare(inputs.each[index], given[index], found)
                # A cache may still hold any of these weights from an earlier series.
                earlier = (other for other in range(count) if is_answer_for(other, found))
                return WrongInSeries(series, trial, index, next(earlier, None))
            right[index] = found.tobytes()
    return None

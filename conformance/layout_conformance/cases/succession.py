"""Run many weights of one shape past a subject, at addresses that it has seen before."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from contract_fixtures import PackedWeight, fixture, tolerance
from contract_fixtures.activations import spots
from contract_fixtures.arrays import Array, Shape
from contract_fixtures.layouts import ROW_MAJOR
from contract_fixtures.probes import Vectors
from contract_fixtures.stream import Stream

from ..subjects.base import Weight
from .bench import Bench, Trial


@dataclass(frozen=True)
class Series:
    weights: int
    shape: Shape
    batch: int | None


@dataclass(frozen=True)
class Lapse:
    """The first wrong answer, and the other weight that it is the right answer for, if there is one."""

    series: Series
    trial: Trial
    weight: int
    repeats: int | None


def all_series(bench: Bench) -> list[Series]:
    """More weights than a cache of 64 holds; and a few on each path that might have a cache of its own.

    No other case has these shapes, so a cache keyed by shape or length begins empty.
    """
    format, limits, is_matmul = bench.format, bench.spec.limits, bench.spec.role == "matmul"
    wanted = [(72, 10, 3, 1), (72, 10, 3, 33), (3, 192, 4, 1), (3, 192, 4, 8), (3, 192, 4, 33)]
    found: dict[tuple[Shape, int | None], Series] = {}
    for weights, out, blocks, batch in wanted:
        key = limits.shape(format, (out, blocks * format.unit)), limits.batch(batch) if is_matmul else None
        found.setdefault(key, Series(weights, *key))
    return list(found.values())


def _inputs(bench: Bench, series: Series) -> tuple[PackedWeight, Array | None]:
    """The weights stacked, and x. They differ in one inner block alone, which defeats a key made of some bytes."""
    format, (out, in_), count = bench.format, series.shape, series.weights
    shared = fixture(format.name, series.shape, contract=bench.contract).canonical.data
    grids = np.tile(shared, count).reshape(count, out, -1)
    size = format.size((1, format.unit))
    own = fixture(format.name, (count, format.unit), contract=bench.contract).canonical.data
    grids[:, out // 2, size : 2 * size] = own.reshape(count, size)
    x = None
    if series.batch:
        x = np.zeros((series.batch, in_), np.float32)
        x[:, format.unit : 2 * format.unit] = spots(series.batch, format.unit, Stream(f"{format.name}/stale"))
    return PackedWeight(format.name, ROW_MAJOR, (count * out, in_), grids, contract=bench.contract), x


def _answers(bench: Bench, given: list[Weight], x: Array | None) -> Generator[tuple[int, Array], None, None]:
    for index, weight in enumerate(given):  # each is let go before the next comes
        with bench.subject.hold(weight, recycle=True) as call:
            yield index, call(x)
    with ExitStack() as stack:  # all are held together, and asked twice
        order = reversed(range(len(given)))
        held = [(index, stack.enter_context(bench.subject.hold(given[index], recycle=True))) for index in order]
        for index, call in held * 2:
            yield index, call(x)


def run_series(bench: Bench, series: Series) -> Lapse | None:
    (stacked, x), count = _inputs(bench, series), series.weights
    parts = stacked.data.reshape(count, -1)
    weights = [PackedWeight(stacked.format, ROW_MAJOR, series.shape, each, contract=bench.contract) for each in parts]
    given = [bench.give(weight) for weight in weights]
    grade, calls = ("wide", ()) if x is None else ("dense", (len(x),))
    if bench.spec.role == "convert":
        expected, allowed = [weight.to_layout(bench.spec.layout).data for weight in weights], None
    else:  # all the references at once
        whole, axis = Vectors(stacked, grade, x), 0 if x is None else 1
        expected, allowed = (
            np.split(each, count, axis) for each in (whole.expected, whole.bounds(bench.spec.accuracy))
        )

    def is_answer_for(index: int, found: Array) -> bool:
        if allowed is None:
            return np.array_equal(found, expected[index])
        return not tolerance.outside(found, expected[index], allowed[index]).any()

    right: dict[int, bytes] = {}
    with closing(_answers(bench, given, x)) as answers:
        for index, found in answers:
            if right.get(index) != found.tobytes() and not is_answer_for(index, found):
                trial = bench.compare(Vectors(weights[index], grade, x, calls), given[index], found)
                # A cache may still hold any of these weights from an earlier series.
                earlier = (other for other in range(count) if is_answer_for(other, found))
                return Lapse(series, trial, index, next(earlier, None))
            right[index] = found.tobytes()
    return None

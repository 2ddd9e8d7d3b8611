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

from .bench import Bench, Trial

WEIGHTS = 72  # more than a cache of 64 holds


@dataclass(frozen=True)
class Lapse:
    """The first wrong answer, and the other weight that it is the right answer for, if there is one."""

    trial: Trial
    weight: int
    repeats: int | None


def succession_shape(bench: Bench) -> Shape:
    """No other case has it, so that a cache keyed by shape or length begins empty."""
    return bench.spec.limits.shape(bench.format, (10, 2 * bench.format.unit))


def run_succession(bench: Bench, batch: int | None) -> Lapse | None:
    format, (out, in_) = bench.format, succession_shape(bench)
    rows = (
        fixture(format.name, (WEIGHTS * out, in_), contract=bench.contract)
        .canonical.data.reshape(WEIGHTS, out, -1)
        .copy()
    )
    # A cache keyed by the first bytes is no better, whether those are a row's or a column's.
    rows[:, 0], rows[..., : format.bytes] = rows[0, 0], rows[0, :, : format.bytes]
    weights = [PackedWeight(format.name, ROW_MAJOR, (out, in_), each, contract=bench.contract) for each in rows]
    given = [bench.give(weight) for weight in weights]
    x = None if batch is None else spots(batch, in_, Stream(f"{format.name}/stale"))
    grade, calls = ("wide", ()) if batch is None else ("dense", (batch,))

    def answers() -> Generator[tuple[int, Array], None, None]:
        for index, weight in enumerate(given):  # each is let go before the next comes
            with bench.subject.hold(weight, recycle=True) as call:
                yield index, call(x)
        with ExitStack() as stack:  # all are held together, and asked twice
            held = [
                (index, stack.enter_context(bench.subject.hold(given[index], recycle=True)))
                for index in reversed(range(WEIGHTS))
            ]
            for index, call in held * 2:
                yield index, call(x)

    if bench.spec.role == "convert":
        expected, allowed = [weight.to_layout(bench.spec.layout).data for weight in weights], None
    else:  # all the references at once, from the weights stacked
        stacked = Vectors(
            PackedWeight(format.name, ROW_MAJOR, (WEIGHTS * out, in_), rows, contract=bench.contract), grade, x
        )
        axis = 0 if x is None else 1
        expected, allowed = (
            np.split(whole, WEIGHTS, axis) for whole in (stacked.expected, stacked.bounds(bench.spec.accuracy))
        )

    def is_answer_for(index: int, found: Array) -> bool:
        if allowed is None:
            return np.array_equal(found, expected[index])
        return not tolerance.outside(found, expected[index], allowed[index]).any()

    right: dict[int, bytes] = {}
    with closing(answers()) as series:
        for index, found in series:
            if right.get(index) != found.tobytes() and not is_answer_for(index, found):
                trial = bench.compare(Vectors(weights[index], grade, x, calls), given[index], found)
                return Lapse(
                    trial, index, next((other for other in range(WEIGHTS) if is_answer_for(other, found)), None)
                )
            right[index] = found.tobytes()
    return None


def batches(bench: Bench) -> list[int | None]:
    """A cache may serve only the single-row path, or only the batched one."""
    return list(dict.fromkeys([1, bench.spec.limits.batch(33)])) if bench.spec.role == "matmul" else [None]

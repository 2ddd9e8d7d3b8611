"""Hand a subject the weights of a lookup, some experts, a shard or a fusion, and make one call after another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from contract_fixtures.arrays import Arrays
from contract_fixtures.suite.operations import Operation, Step, Work, fixtures_of

from ...subjects.base import Stack, Weight
from .bench import Bench
from .role import call_with


@dataclass(frozen=True, eq=False)
class Answered:
    """One step, and what came back."""

    bench: Bench
    work: Work
    step: Step
    results: Arrays


def make_work(bench: Bench, operation: Operation) -> Work:
    return operation.make(fixtures_of(bench.format.name, bench.contract, bench.make_inputs))


def handed(bench: Bench, work: Work) -> Weight:
    given = [bench.give(weight) for weight in work.weights]
    return Stack.of_all(given) if bench.role.signature.takes_stack else given[0]


@contextmanager
def answering(bench: Bench, work: Work, *, may_be_smaller: bool = False) -> Iterator[Callable[[Step], Answered]]:
    given = handed(bench, work)
    whole = (sum(weight.shape[0] for weight in work.weights), given.shape[1])

    with bench.subject.hold(given) as ask:

        def answer(step: Step) -> Answered:
            call = call_with(given, step.arrays, **step.settings)
            if bench.role.signature.returns_bytes:
                # What must be refused has no shape of its own, so there is room for the whole.
                packed = bench.target.packed(whole if step.expected is None else step.expected.shape)
                call = replace(
                    call, shape=whole, packed=replace(packed, is_checked=False, may_be_smaller=may_be_smaller)
                )
            return Answered(bench, work, step, ask(call))

        yield answer

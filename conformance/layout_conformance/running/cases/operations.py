"""The cases of lookups, experts, shards and fusions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array, joined
from contract_fixtures.suite.operations import Operation, Planner, Step, Work

from ...diagnosis.parts.pieces import Mismatch, misshapen
from ...errors import ConfigError
from ...subjects.base import Refused, SubjectError, Unavailable, Unsupported, Violation
from ..trial.approximation import Approximates
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Cases, Diagnosis, Evidence, Verdict
from ..trial.expectations import WithinBound, expect_refusal
from ..trial.operations import Answered, answering, handed, make_work
from .fencing import fenced
from .model import first_failure
from .uneven_cuts import check_uneven_cut

Judge = Callable[[Answered], Verdict]


def operations_of(bench: Bench, plan: Planner) -> list[Operation]:
    planned = plan(bench.format, bench.target.layout, bench.scope)
    return [operation for operation in planned if bench.spec.guards or not operation.needs_guards]


def operation_cases(bench: Bench, plan: Planner, judge: Judge, usual: Callable[[Bench], Cases] | None = None) -> Cases:
    """With those that the role has in common with another, if the suite revision knows the role."""
    operations = operations_of(bench, plan)
    fitting = [operation for operation in operations if not operation.is_too_large]
    if operations and all(operation.needs_guards or operation.is_uneven for operation in fitting):
        raise ConfigError(
            f"{bench.spec.where}: rows_multiple and in_multiple make every case of {bench.format.name} too large; "
            "declare the smallest multiples that the subject can take"
        )
    more = usual(bench) if usual and operations else Cases([])
    unfitted = [operation.name for operation in operations if operation.is_too_large]
    return Cases([*(_case(bench, operation, judge) for operation in fitting), *more.cases], (*unfitted, *more.unfitted))


def _case(bench: Bench, operation: Operation, judge: Judge) -> Case:
    def evidence() -> Evidence:
        work = make_work(bench, operation)
        return _evidence(bench, work, work.steps[0])

    def given() -> list[Array]:
        return make_work(bench, operation).given()

    check = (
        partial(check_uneven_cut, bench, operation) if operation.is_uneven else partial(_check, bench, operation, judge)
    )
    case = bench.case(operation.name, operation.purpose, check, given, evidence, work=operation.work)
    return fenced(bench, case) if operation.is_fenced else case


def call_first(bench: Bench, plan: Planner) -> Answered:
    work = make_work(bench, operations_of(bench, plan)[0])
    with answering(bench, work) as answer:
        return answer(work.steps[0])


def _label(bench: Bench, work: Work, step: Step) -> str:
    spelt = bench.role.signature.settings
    words = [f"{name} = {spelt[name][value] if spelt[name] else value}" for name, value in step.settings.items()]
    return ", ".join([f"call {work.steps.index(step) + 1} of {len(work.steps)}", *words])


def _check(bench: Bench, operation: Operation, judge: Judge) -> Verdict:
    work = make_work(bench, operation)

    def attempt(step: Step) -> None:
        with answering(bench, work) as answer:
            answer(step)

    if work.steps[0].expected is None:
        what = operation.purpose.removesuffix(" is refused")
        return first_failure(
            (_label(bench, work, step), expect_refusal(partial(attempt, step), what)) for step in work.steps
        )
    with answering(bench, work) as answer:

        def judged(step: Step) -> Verdict:
            try:
                answered = answer(step)
            except (Unavailable, Unsupported):
                raise
            except SubjectError as error:
                if isinstance(error, Refused) and operation.may_be_refused:
                    return PASSED
                raise type(error)(f"{error}\n  in {_label(bench, work, step)}") from None
            verdict = judge(answered)
            return replace(verdict, evidence=partial(_evidence, bench, work, step, joined(answered.results)))

        return first_failure((_label(bench, work, step), judged(step)) for step in work.steps)


def _evidence(bench: Bench, work: Work, step: Step, actual: Array | None = None) -> Evidence:
    given = handed(bench, work)
    arrays = {
        "given": joined(given.arrays),
        "shapes": np.array([weight.shape for weight in work.weights], np.int32),
        **step.arrays,
        **{name: np.array([value], np.int32) for name, value in step.settings.items()},
        "expected": step.expected,
        "bounds": step.bounds and step.bounds(bench.accuracy),
        "actual": actual,
    }
    return Evidence({f"{name}.bin": array for name, array in arrays.items()}, layout=given.layout)


def judge_numbers(examine: Callable[[Answered, WithinBound], Diagnosis], answered: Answered) -> Verdict:
    step, symbol = answered.step, answered.bench.role.signature.result
    assert step.expected is not None and step.bounds is not None
    result = WithinBound(step.expected, answered.results[symbol], step.bounds(answered.bench.accuracy), symbol)
    if result.holds:
        return Verdict("passed", share=result.share)
    return Verdict("failed", result.summary(), examine=partial(examine, answered, result))


def judge_weight(examine: Callable[[Mismatch], Diagnosis], answered: Answered) -> Verdict:
    """No value may change, unless the format cannot hold them all. Then it is judged as a quantizer is."""
    bench, step = answered.bench, answered.step
    assert step.expected is not None
    try:
        weight = bench.target.weight(answered.results, step.expected.shape)
    except Violation as violation:
        return Verdict("failed", str(violation), misshapen(answered, violation))
    exact = None if step.weight is None else np.ones(weight.shape, bool)
    result = Approximates(weight, step.expected, bench.scope.revision, exact=exact)
    if result.is_near:
        return Verdict("passed", share=None if result.is_all_exact else result.share)
    return Verdict("failed", result.summary(), examine=partial(examine, Mismatch(answered, result)))

"""The cases of lookups, experts, shards and fusions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Arrays, joined
from contract_fixtures.suite.calls import Call, Demand
from contract_fixtures.suite.operations import Operation, Regrouping, fixtures_of
from contract_fixtures.suite.plans import operations_of

from ...diagnosis.examiner import examine_operation
from ...errors import ConfigError
from ...subjects.base import Question, Refused, SubjectError, Unavailable, Unsupported, Weight
from ..trial.approximation import Approximates
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Cases, Evidence, Verdict, first_failure
from ..trial.trial import Trial
from ..trial.writer_bench import WriterBench
from .fencing import fenced
from .guards import expect_refusal
from .probes import judge
from .uneven_cuts import check_uneven_cut


class RegroupingBench(WriterBench):
    """No value may change, unless the format cannot hold them all. Then it is judged as a quantizer is."""

    def judge_of(self, call: Call, written: PackedWeight) -> Approximates:
        assert isinstance(call, Regrouping)
        exact = None if call.exact is None else np.ones(written.shape, bool)
        return Approximates(written, call.expected, self.scope.revision, exact=exact, minds_reserved=False)

    def question(self, call: Call, given: Weight, arrays: Arrays) -> Question:
        assert isinstance(call, Regrouping)
        packed = replace(
            self.target.packed(call.expected.shape if call.has_answer else call.whole),
            is_checked=False,
            may_be_smaller=call.demand is Demand.NOTHING_LOST,
        )
        return Question(
            arrays, given.format, call.whole, len(arrays.get("heights", ())), given.params, packed, call.settings
        )


def _planned(bench: Bench) -> list[Operation]:
    planned = operations_of(bench.signature.operation, bench.format, bench.target.layout, bench.scope)
    return [operation for operation in planned if bench.spec.guards or not operation.needs_guards]


def _calls(bench: Bench, operation: Operation) -> list[Call]:
    calls = operation.calls(fixtures_of(bench.format.name, bench.contract, bench.make_call))
    return [bench.complete(call) for call in calls]


def operation_cases(bench: Bench, inherited: Callable[[Bench], Cases] | None = None) -> Cases:
    """The role's own and, if the suite revision knows the role, those that it has in common with another."""
    operations = _planned(bench)
    fitting = [operation for operation in operations if not operation.is_too_large]
    if operations and all(each.needs_guards or each.demand is Demand.NOTHING_LOST for each in fitting):
        raise ConfigError(
            f"{bench.spec.where}: rows_multiple and in_multiple make every case of {bench.format.name} too large; "
            "declare the smallest multiples that the subject can take"
        )
    more = inherited(bench) if inherited and operations else Cases([])
    unfitted = [operation.name for operation in operations if operation.is_too_large]
    return Cases([*(_case(bench, operation) for operation in fitting), *more.cases], (*unfitted, *more.unfitted))


def call_first(bench: Bench) -> Trial:
    return bench.trial(_calls(bench, _planned(bench)[0])[0])


def _case(bench: Bench, operation: Operation) -> Case:
    def given() -> list[Array]:
        first, *others = _calls(bench, operation)
        return [*first.given(), *(array for call in others for array in call.arrays.values())]

    def evidence() -> Evidence:
        return _evidence(bench, _calls(bench, operation)[0])

    check = partial(_check, bench, operation)
    case = bench.case(operation.name, operation.purpose, check, given, evidence, work=operation.work)
    return fenced(bench, case) if operation.is_fenced else case


def _labelled(bench: Bench, calls: list[Call]) -> Iterator[tuple[str, Call]]:
    spelt = bench.signature.settings
    for number, call in enumerate(calls, 1):
        words = [f"{name} = {spelt[name][value] if spelt[name] else value}" for name, value in call.settings.items()]
        yield ", ".join([f"call {number} of {len(calls)}", *words]), call


def _check(bench: Bench, operation: Operation) -> Verdict:
    calls = _calls(bench, operation)
    given = bench.give(*calls[0].weights)
    if operation.demand is Demand.NOTHING_LOST:
        return check_uneven_cut(bench, calls)
    if operation.demand is Demand.REFUSAL:
        what = operation.bad_input
        return first_failure(
            (label, expect_refusal(bench, call, given, what)) for label, call in _labelled(bench, calls)
        )
    with bench.asking(given) as ask:

        def judged(label: str, call: Call) -> Verdict:
            try:
                results = ask(call)
            except (Unavailable, Unsupported):
                raise
            except SubjectError as error:
                if isinstance(error, Refused) and operation.demand is Demand.ANSWERS_OR_REFUSAL:
                    return PASSED
                raise type(error)(f"{error}\n  in {label}") from None
            trial = bench.read(call, given, results)
            verdict = judge(bench, trial, partial(examine_operation, bench, trial))
            return replace(verdict, trial=None, evidence=lambda: _evidence(bench, call, joined(results)))

        return first_failure((label, judged(label, call)) for label, call in _labelled(bench, calls))


def _evidence(bench: Bench, call: Call, actual: Array | None = None) -> Evidence:
    given = bench.give(*call.weights)
    arrays = {
        "given": joined(given.arrays),
        "shapes": np.array([weight.shape for weight in call.weights], np.int32),
        **call.arrays,
        **{name: np.array([value], np.int32) for name, value in call.settings.items()},
        "expected": call.expected if call.has_answer else None,
        "bounds": None if bench.signature.returns_bytes else call.bounds(bench.accuracy),
        "actual": actual,
    }
    return Evidence({f"{name}.bin": array for name, array in arrays.items()}, layout=given.layout)

"""`lookup(weight, rows)` returns those rows, `[n, in]`. Asked for all in order, it is a decoder, with those cases."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.plans.lookup import lookup_plan

from ..diagnosis.kernels.routing import examine_lookup
from ..running.cases.operations import judge_numbers, operation_cases
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench, Use
from ..running.trial.role import call_with
from ..subjects.base import Signature, Weight
from . import decode


def _all_rows(given: Weight) -> Array:
    return np.arange(given.shape[0], dtype=np.int32)


@contextmanager
def _hold(bench: Bench, given: Weight, recycle: bool) -> Iterator[Use]:
    rows, batch = _all_rows(given), bench.limits.batch(given.shape[0])
    calls = [call_with(given, {"rows": rows[start : start + batch]}) for start in range(0, len(rows), batch)]
    with bench.subject.hold(given, recycle=recycle) as ask:
        yield lambda _x: np.concatenate([ask(call)["W"] for call in calls])


ROLE = replace(
    decode.ROLE,
    signature=Signature("lookup", ("weight", "rows"), "W", ("batch", "in"), pointers={"w": "weight", "rows": "rows"}),
    keys=(*decode.ROLE.keys, "batches"),
    cases=lambda bench: operation_cases(bench, lookup_plan, partial(judge_numbers, examine_lookup), weight_cases),
    hold=_hold,
    plain_call=lambda given, _x: call_with(given, {"rows": _all_rows(given)[-1:]}),
    takes_vectors=False,
)

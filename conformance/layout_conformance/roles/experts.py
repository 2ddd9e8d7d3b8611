"""`experts(weights, x, ids)` returns `[batch, k, out]`. With one expert it is a matmul, and has those cases too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.plans.experts import experts_plan

from ..diagnosis.kernels.routing import examine_experts
from ..running.cases.operations import judge_numbers, operation_cases
from ..running.trial.bench import Bench, Use
from ..running.trial.role import call_with, hold_weight
from ..subjects.base import Call, Signature, Weight
from . import matmul


def _to_the_only_expert(given: Weight, x: Array | None) -> Call:
    assert x is not None
    return call_with(given, {"x": x, "ids": np.zeros((len(x), 1), np.int32)}, k=1)


@contextmanager
def _hold(bench: Bench, given: Weight, recycle: bool) -> Iterator[Use]:
    with hold_weight(bench, given, recycle) as use:
        yield lambda x: use(x)[:, 0]


ROLE = replace(
    matmul.ROLE,
    signature=Signature(
        "experts",
        ("weights", "x", "ids"),
        "y",
        ("batch", "k", "out"),
        pointers={"w": "weights", "x": "x", "ids": "ids"},
        settings={"k": ()},
    ),
    cases=lambda bench: operation_cases(
        bench, experts_plan, partial(judge_numbers, examine_experts), matmul.ROLE.cases
    ),
    hold=_hold,
    plain_call=_to_the_only_expert,
)

"""`experts(weights, x, ids)` returns `[batch, k, out]`. With one expert it is a matmul, and has those cases too."""

from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Arrays
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plans.experts import Routed

from ..running.cases.model import check_slabs
from ..running.cases.operations import operation_cases
from ..running.trial.bench import Bench
from ..running.trial.role import Role
from ..running.trial.trial import Trial
from ..subjects.base import Weight
from . import matmul


class ExpertsBench(Bench):
    def in_own_terms(self, call: Call) -> Call:
        if isinstance(call, Routed):
            return call
        ids = np.zeros((len(call.arrays["x"]), 1), np.int32)
        bias = {"bias": call.arrays["bias"][None]} if "bias" in call.arrays else {}
        return replace(call, arrays={**call.arrays, "ids": ids, **bias}, settings={"k": 1})

    def read(self, call: Call, given: Weight, results: Arrays) -> Trial:
        return self.compare(call, given, results["y"] if isinstance(call, Routed) else results["y"][:, 0])


_cases = partial(operation_cases, inherited=matmul.ROLE.cases)
ROLE = Role(SIGNATURES["experts"], _cases, ExpertsBench, check_tensor=check_slabs)

"""`lookup(weight, rows)` returns those rows, `[n, in]`. Asked for all in order, it is a decoder, with those cases."""

from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plans.lookup import Lookup

from ..running.cases.model import check_slabs
from ..running.cases.operations import operation_cases
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench
from ..running.trial.role import Role


class LookupBench(Bench):
    def in_own_terms(self, call: Call) -> Call:
        if isinstance(call, Lookup):
            return call
        out = call.weight.shape[0]
        batch = self.limits.batch(out)
        # A guard's weight may be short by its last bytes alone.
        rows = np.arange(0 if call.has_answer else out - 1, out, dtype=np.int32)
        batches = tuple(min(batch, len(rows) - start) for start in range(0, len(rows), batch))
        return replace(call, arrays={"rows": rows}, batches=batches)


_cases = partial(operation_cases, inherited=weight_cases)
ROLE = Role(SIGNATURES["lookup"], _cases, LookupBench, check_tensor=check_slabs)

"""`convert(weight)` returns the same weight in another layout. With `to`, or a private layout, see the variants."""

from dataclasses import replace

from contract_fixtures.arrays import Array
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.calls import Call

from ..running.cases.model import check_slabs
from ..running.cases.pairs import pair_cases, private_pair_cases
from ..running.cases.weights import weight_cases
from ..running.trial.bench import Bench
from ..running.trial.case import Cases
from ..running.trial.expectations import SameBytes
from ..running.trial.role import Role
from ..running.trial.trial import Trial
from ..subjects.base import Weight
from ..subjects.prepacked import prepack
from ..subjects.spec import SubjectSpec
from . import convert_format


class MoverBench(Bench):
    writes_layout = True

    def compare(self, call: Call, given: Weight, found: Array) -> Trial:
        found = self.target.without_own_padding(found, given.shape)
        return Trial(call, given, found, lambda: SameBytes(call.weight.to_layout(self.spec.layout).data, found))


def _variant_for(spec: SubjectSpec) -> Role | None:
    if spec.is_opaque:
        return _TO_A_PRIVATE_LAYOUT
    return _TO_ANOTHER_FORMAT if spec.to else None


ROLE = Role(
    SIGNATURES["convert"],
    weight_cases,
    MoverBench,
    own_keys=("to", "feeds"),
    check_tensor=check_slabs,
    pair_cases=pair_cases,
    variant_for=_variant_for,
)
_TO_ANOTHER_FORMAT = replace(
    ROLE, cases=convert_format.cases, bench=convert_format.ConverterBench, pair_cases=convert_format.pair_cases
)
# Its bytes mean nothing to the kit, so it has only the cases that go through its consumer.
_TO_A_PRIVATE_LAYOUT = replace(
    ROLE,
    cases=lambda _bench: Cases([]),
    pair_cases=private_pair_cases,
    call_once=lambda bench: prepack(bench.subject, bench.give(bench.standard_weight())),
    check_tensor=None,
)

"""The bench of a subject that returns a weight, which is judged by its values."""

from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Arrays, joined, round_up
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plans.quantize import QuantizerProbe, quantizer_plan

from ...subjects.base import Violation, Weight
from .approximation import Approximates
from .bench import Bench
from .case import Evidence
from .expectations import NoWeight
from .trial import Trial

_SAMPLE_ROWS = 24  # with _SAMPLE_BLOCKS in each, enough that no repair fits by chance
_SAMPLE_BLOCKS = 5


class WriterBench(Bench):
    @property
    def rounds(self) -> bool:
        return True

    def exact(self, call: Call) -> Array | None:
        """Where nothing may be lost, if anywhere."""
        return None

    def judge_of(self, call: Call, written: PackedWeight) -> Approximates:
        is_spread = isinstance(call.probe, QuantizerProbe) and call.probe.kind == "steps"
        exact = self.exact(call)
        return Approximates(written, call.expected, self.scope.revision, call.grade, exact, needs_every_code=is_spread)

    def read(self, call: Call, given: Weight, results: Arrays) -> Trial:
        try:
            written = self.target.weight(results, call.expected.shape)
        except Violation as violation:
            found = joined(results) if results else np.zeros(0, np.uint8)
            return Trial(call, given, found, partial(NoWeight, call.expected, results, str(violation)))
        answer = self.judge_of(call, written)
        return Trial(call, given, answer.found, lambda: answer)

    def evidence(self, call: Call, trial: Trial | None = None) -> Evidence:
        saved = super().evidence(call, trial)
        if trial and isinstance(trial.answer, Approximates):
            return replace(saved, arrays={**saved.arrays, "written.bin": trial.answer.written.data})
        return saved

    def quantizer_probes(self) -> list[QuantizerProbe]:
        return quantizer_plan(self.target.format, self.scope)

    def usual_values(self) -> QuantizerProbe:
        """The probe of ordinary values that a quantizer's failure is reduced to."""
        format = self.target.format
        in_ = _SAMPLE_BLOCKS * format.unit
        rows = round_up(max(_SAMPLE_ROWS, format.standard_rows), format.separable_rows(in_))
        return replace(self.quantizer_probes()[0], kind="steps", shape=self.limits.shape(format, (rows, in_)))

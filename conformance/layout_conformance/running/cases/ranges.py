"""Cases that measure the sizes of activation over which a kernel is right, and hold it to `activation_range`."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.suite.operands import OPERANDS_SINCE
from contract_fixtures.suite.ranges import (
    DEFAULT_PROMISE,
    MEASURED_EXPONENTS,
    RangeProbe,
    beyond_output,
    measuring_probes,
    promise_probes,
)
from contract_fixtures.suite.revisions import in_revision
from contract_fixtures.suite.scope import case_name

from ...diagnosis.examiner import examine_trial
from ...diagnosis.kernels.x_rounding import telling_probe, tighter_declaration
from ...errors import ConfigError
from ...subjects.base import SubjectError, Unavailable
from ..trial.bench import Bench
from ..trial.case import Case, Diagnosis, Evidence, Verdict
from ..trial.trial import Trial
from .probes import judge, probe_case

_MEASURES = "is right for activations of size 1, and measures how far beyond that it stays right"


def range_cases(bench: Bench) -> list[Case]:
    promise = bench.spec.activation_range or in_revision(DEFAULT_PROMISE, bench.scope.revision)
    cases = [_case(bench, probe, _MEASURES, _measure, [1.0]) for probe in measuring_probes(bench.format, bench.scope)]
    if promise is None:
        return cases
    probes = promise_probes(bench.format, bench.scope)
    if bench.spec.activation_range and not probes:
        raise ConfigError(
            f"{bench.spec.where}.activation_range: suite revision {bench.scope.revision} has no case for it; "
            "pin a later one"
        )
    purpose = f"rows whose peak is from {promise[0]:g} to {promise[1]:g} are right; `activation_range` sets these"
    return cases + [_case(bench, probe, purpose, _hold_to_promise, probe.promised_peaks(*promise)) for probe in probes]


@dataclass(frozen=True)
class _Sizes:
    """One probe, to be tried at any size."""

    bench: Bench
    probe: RangeProbe

    @cached_property
    def weight(self) -> PackedWeight:
        return self.probe.weight(self.bench.format.name, self.bench.contract)

    def trial(self, peak: float) -> Trial:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # an overflow is for the verdict
            trial = self.bench.trial(self.probe.inputs(self.weight, peak))
        call = trial.call
        found = np.where(beyond_output(call, self.bench.accuracy), call.expected, trial.found)
        return self.bench.compare(call, trial.given, found)

    def is_shown_right(self, peak: float) -> bool:
        """At a size that is not promised, any failure is allowed. A bound that hides the result shows nothing."""
        try:
            trial = self.trial(peak)
        except Unavailable:
            raise
        except SubjectError:
            return False
        telling = np.abs(trial.answer.expected) > 4 * trial.answer.allowed
        return trial.holds and bool((telling & ~beyond_output(trial.call, self.bench.accuracy)).any())

    def furthest_right(self, peaks: list[float]) -> float:
        """The last of `peaks` that is right, by bisection. The first is known to be."""
        if self.is_shown_right(peaks[-1]):
            return peaks[-1]
        return peaks[bisect_left(peaks, True, 1, len(peaks) - 1, key=lambda peak: not self.is_shown_right(peak)) - 1]


def _case(
    bench: Bench, probe: RangeProbe, purpose: str, check: Callable[[_Sizes, list[float]], Verdict], peaks: list[float]
) -> Case:
    def given() -> list[Array]:
        weight = _Sizes(bench, probe).weight
        return [array for peak in peaks for array in probe.inputs(weight, peak).given()]

    def evidence() -> Evidence:
        """Every size, as the calls of one trial."""
        weight = _Sizes(bench, probe).weight
        each = [probe.inputs(weight, peak) for peak in peaks]
        x = np.vstack([call.x for call in each if call.x is not None])
        return bench.evidence(each[0].with_x(x, each[0].batches * len(each)))

    work = probe.batch * math.prod(probe.shape)
    case = bench.case(probe.name, purpose, lambda: check(_Sizes(bench, probe), peaks), given, evidence, work=work)
    return replace(case, group="range")


def _measure(sizes: _Sizes, peaks: list[float]) -> Verdict:
    verdict = judge(sizes.bench, sizes.trial(peaks[0]))
    if verdict.outcome != "passed":
        return verdict
    tried = [2.0**exponent for exponent in MEASURED_EXPONENTS]
    start = tried.index(peaks[0])
    return replace(verdict, right_range=(sizes.furthest_right(tried[start::-1]), sizes.furthest_right(tried[start:])))


def _hold_to_promise(sizes: _Sizes, peaks: list[float]) -> Verdict:
    shares = []
    for peak in peaks:
        trial = sizes.trial(peak)
        if not trial.holds:
            return judge(sizes.bench, trial, partial(_examine, sizes, trial, peak))
        shares.append(trial.answer.share or 0.0)
    return Verdict("passed", share=max(shares))


def _examine(sizes: _Sizes, trial: Trial, peak: float) -> Diagnosis:
    if not sizes.trial(1.0).holds:
        return examine_trial(sizes.bench, sizes.trial(1.0))
    step = 1 if peak > 1 else -1
    between = [2.0**exponent for exponent in range(0, math.frexp(peak)[1], step)]
    right = sizes.furthest_right(between or [1.0])
    how = "is wrong" if np.isfinite(trial.found).all() else "gives NaN or infinity"
    whose = "its" if sizes.bench.spec.activation_range else "the default"
    message = (
        f"{how} for rows whose peak is {peak:g}, inside {whose} `activation_range`, and is right from 1 to {right:g}"
    )
    return Diagnosis("activation-range", message)


def rounding_cases(bench: Bench) -> list[Case]:
    """For `approximate`: a case that also measures how the kernel really rounds."""
    if not bench.accuracy.approximate or bench.scope.revision < OPERANDS_SINCE:
        return []
    probe = telling_probe(bench)

    def check() -> Verdict:
        trial = bench.trial(bench.call_for(probe))
        return replace(judge(bench, trial), tighter=tighter_declaration(bench, trial) if trial.holds else None)

    purpose = "natural activations are right, and show which format they are rounded to"
    return [
        replace(probe_case(bench, probe, check), name=case_name("rounding", probe.shape, probe.batch), purpose=purpose)
    ]

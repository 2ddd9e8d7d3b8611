"""Cases that compare a converter's bytes, or a decoder's or kernel's numbers, with the reference."""

from collections.abc import Callable
from functools import partial

from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plan import plan
from contract_fixtures.suite.plans.quantize import QuantizerProbe, quantizer_call, quantizer_values
from contract_fixtures.suite.probes import KINDS, Probe

from ...diagnosis.examiner import examine_trial
from ...diagnosis.observe.own_result import differs_from_its_tiles
from ...errors import ConfigError
from ...subjects.base import Refused
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Cases, Diagnosis, Verdict
from ..trial.trial import Trial
from .fencing import fenced


def judge(bench: Bench, trial: Trial, examine: Callable[[], Diagnosis] | None = None) -> Verdict:
    if trial.holds:
        return Verdict("passed", share=trial.answer.share)
    return Verdict(
        "failed",
        trial.answer.summary(),
        trial=trial,
        examine=examine or partial(examine_trial, bench, trial),
        evidence=partial(bench.evidence, trial.call, trial),
        goes_further=None if examine else partial(differs_from_its_tiles, bench, trial),
    )


def check_call(bench: Bench, call: Call, *, may_be_refused: bool = False) -> Verdict:
    try:
        return judge(bench, bench.trial(call))
    except Refused:
        if may_be_refused:
            return PASSED
        raise


def probe_cases(bench: Bench) -> Cases:
    planned = plan(bench.format, bench.scope, multiplies=bench.multiplies)
    if not any(bench.limits.tells_layouts_apart(bench.format, probe.shape) for probe in planned.probes):
        raise ConfigError(
            f"{bench.spec.where}: rows_multiple and in_multiple leave {bench.format.name} no case that tells layouts "
            "apart, so a pass would prove nothing; declare the smallest multiples that the subject can take"
        )
    unfitted = tuple(probe.name for probe in planned.unfitted)
    return Cases([probe_case(bench, probe) for probe in planned.probes], unfitted)


def probe_case(bench: Bench, probe: Probe, check: Callable[[], Verdict] | None = None) -> Case:
    case = bench.case(
        probe.name,
        probe.purpose,
        check or (lambda: check_call(bench, bench.call_for(probe), may_be_refused=probe.kind == "tail")),
        lambda: bench.call_for(probe).given(),
        lambda: bench.evidence(bench.call_for(probe)),
        work=probe.work,
    )
    return fenced(bench, case) if KINDS[probe.kind].is_fenced else case


def quantizer_case(bench: Bench, probe: QuantizerProbe) -> Case:
    def call() -> Call:
        return quantizer_call(probe, bench.contract)

    case = bench.case(
        probe.name,
        probe.purpose,
        lambda: check_call(bench, call()),
        lambda: [quantizer_values(bench.target.format, probe.kind, probe.shape)],
        lambda: bench.evidence(call()),
        work=probe.work,
    )
    return fenced(bench, case) if probe.kind == "large" else case

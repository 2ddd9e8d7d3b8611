"""Cases that compare a converter's bytes, or a decoder's or kernel's numbers, with the reference."""

from functools import partial

from contract_fixtures.probes import Probe

from ..diagnosis.examiner import diagnose
from ..subjects.base import Refused
from .bench import Bench, Trial
from .case import PASSED, Case, Verdict


def judge(bench: Bench, trial: Trial) -> Verdict:
    if trial.holds:
        return PASSED if trial.allowed is None else Verdict("passed", share=float(trial.shares.max()))
    return Verdict("failed", trial.summary(), diagnose(bench, trial), trial)


def probe_case(bench: Bench, probe: Probe) -> Case:
    name = probe.id.removeprefix(f"{probe.format}/")
    return Case(bench.spec.name, probe.format, name, probe.purpose, partial(_check, bench, probe))


def _check(bench: Bench, probe: Probe) -> Verdict:
    try:
        trial = bench.trial(bench.vectors(probe))
    except Refused:
        if probe.kind == "tail":
            return PASSED
        raise
    return judge(bench, trial)

"""Find the fault behind a wrong result."""

from ..cases.bench import Bench, Trial
from .faults import Diagnosis


def diagnose(bench: Bench, trial: Trial) -> Diagnosis:
    return Diagnosis("unknown", trial.summary())


def diagnose_lapse(bench, lapse):
    return diagnose(bench, lapse.trial)

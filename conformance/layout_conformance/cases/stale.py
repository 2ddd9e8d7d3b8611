"""Cases that catch a subject answering for one weight with what it cached from another."""

from functools import partial

from ..diagnosis.examiner import diagnose_lapse
from .bench import Bench
from .case import PASSED, Case, Verdict, case_name
from .succession import batches, run_succession, succession_shape

_PURPOSE = "a new weight at a released address, and more weights than a cache of 64 holds"


def stale_cases(bench: Bench) -> list[Case]:
    shape = succession_shape(bench)
    return [
        Case(
            bench.spec.name,
            bench.format.name,
            case_name("stale", shape, batch),
            _PURPOSE,
            partial(_check, bench, batch),
        )
        for batch in batches(bench)
    ]


def _check(bench: Bench, batch: int | None) -> Verdict:
    lapse = run_succession(bench, batch)
    if lapse is None:
        return PASSED
    return Verdict("failed", lapse.trial.summary(), diagnose_lapse(bench, lapse), lapse.trial)

"""The cases of every role that is handed a weight."""

from ..trial.bench import Bench
from ..trial.case import Cases
from .guards import guard_cases
from .probes import probe_cases
from .stale import stale_cases


def weight_cases(bench: Bench) -> Cases:
    probes = probe_cases(bench)
    guards = guard_cases(bench) if bench.spec.guards else []
    return Cases([*probes.cases, *stale_cases(bench), *guards], probes.unfitted)

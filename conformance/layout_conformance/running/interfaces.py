"""Hold an engine's code to the interfaces that its contract promises: in a run, and before a release."""

from collections.abc import Sequence
from contextlib import closing

from contract_fixtures.bundles.gate import Ruling
from contract_fixtures.spec.contract import Interface

from ..config.model import Config
from ..config.records import engine_released_by
from .runner import Suite
from .trial.case import Case, Verdict

# No `xfail` lets a release through with a failure in these, which show what the bytes are taken to mean.
_PROVING_KINDS = ("implements", "narrow", "wide", "levels", "rows", "routed", "shard-out", "shard-in", "parts")


def formats_without_subject(config: Config) -> list[str]:
    """Of the interfaces that some subject implements."""
    missing = []
    for name, interface in config.contract.interfaces.items():
        covered = {format for spec in config.subjects.values() if spec.implements == name for format in spec.formats}
        missing += [f"{format} of {name!r}" for format in interface.formats if covered and format not in covered]
    return missing


def released_interfaces_without_subject(config: Config) -> list[str]:
    """A message for each. Only the project that keeps a contract's release records answers for all its interfaces."""
    released = engine_released_by(config)
    if released is None:
        return []
    promised = list(released.get("interfaces", ()))
    implemented = set()
    if released["name"] == config.contract.name:
        promised = list(config.contract.interfaces)
        implemented = {spec.implements for spec in config.subjects.values()}
    return [
        f"this project releases {released['name']}, and no subject implements its interface {name!r}; name the "
        f'contract under [engine], and give a subject `implements = "{name}"`'
        for name in promised
        if name not in implemented
    ]


def rule_on_code(config: Config) -> list[Ruling]:
    """Run the subjects that implement interfaces. Each format of each interface needs one that passes."""
    with closing(Suite(config)) as suite:
        return [_rule_on_interface(suite, interface) for interface in config.contract.interfaces.values()]


def _rule_on_interface(suite: Suite, interface: Interface) -> Ruling:
    specs = [spec for spec in suite.config.subjects.values() if spec.implements == interface.name]
    refusals = []
    ran = 0
    for format in interface.formats:
        runs = [
            [case for case in suite.cases if (case.subject, case.format) == (spec.name, format)]
            for spec in specs
            if format in spec.formats
        ]
        stops = [stop for cases in runs if (stop := _first_stop(suite, cases))]
        # One that cannot run here, as on a GPU, is made up for by another that passes. One that is wrong is not.
        wrong = [(case, verdict) for case, verdict in stops if verdict.outcome != "skipped"]
        if not runs:
            refusals.append(f"{format}: no subject implements it")
        elif wrong or len(stops) == len(runs):
            refusals.append(_stop_text(*(wrong or stops)[0]))
        ran += max(map(len, runs), default=0)
    if refusals:
        heading = f"refused: no code has passed as the interface {interface.name!r}; see `pytest --layout-conformance`"
        return Ruling(False, "\n  ".join([heading, *refusals]))
    return Ruling(True, f"ok: the code of {interface.name!r} holds in {ran} cases of level {suite.level}")


def _first_stop(suite: Suite, cases: Sequence[Case]) -> tuple[Case, Verdict] | None:
    """The first case that goes wrong or, if none does, the first that is skipped."""
    skipped = None
    for case in cases:
        verdict = suite.run(case)
        fault = verdict.diagnosis and verdict.diagnosis.fault
        is_vital = case.name.partition("/")[0] in _PROVING_KINDS or fault == "wrong-layout"
        if verdict.outcome == "skipped":
            if skipped is None and not case.name.startswith("pair"):  # there it may be the consumer that skips
                skipped = case, verdict
        elif verdict.outcome != "passed" and (verdict.outcome != "xfailed" or is_vital):
            return case, verdict
    return skipped


def _stop_text(case: Case, verdict: Verdict) -> str:
    if verdict.diagnosis:
        return f"{case.id}: {verdict.diagnosis.fault}: it {verdict.diagnosis.message}"
    return f"{case.id}: {verdict.outcome}: it {verdict.message}"

"""`layout-conformance replay`."""

import re
from contextlib import closing

import click

from contract_fixtures.errors import unknown_name
from contract_fixtures.suite.plan import MAX_FITTED_ELEMENTS, fit
from contract_fixtures.suite.probes import KINDS, Probe
from contract_fixtures.suite.scope import LEVELS

from ..config.model import Config, Options
from ..reports.escaping import printable
from ..reports.records import case_record
from ..reports.text import failure_text
from ..running.cases.probes import probe_case
from ..running.runner import Suite
from ..running.trial.case import Case
from . import COULD_NOT_CHECK, VIOLATION, CouldNotCheck
from ._options import config_option

_NUMBER = r"([1-9][0-9]{0,11})"
_ID = re.compile(rf"([^/]+)/([^/]+)/([^/]+)/{_NUMBER}x{_NUMBER}(?:/b{_NUMBER})?(?:/seed{_NUMBER})?")


def _case(suite: Suite, case_id: str) -> Case:
    if listed := next((case for case in suite.cases if case.id == case_id), None):
        return listed
    match = _ID.fullmatch(case_id)
    if not match:
        raise CouldNotCheck(
            f"{case_id!r} is no case of this config, and not of the form SUBJECT/FORMAT/PROBE/OUTxIN[/bBATCH][/seedN]"
        )
    subject, format, kind = match.groups()[:3]
    out, in_, batch, seed = (int(number or 0) for number in match.groups()[3:])
    specs = suite.config.subjects
    if subject not in specs:
        raise CouldNotCheck(unknown_name("subject", subject, specs))
    spec = specs[subject]
    for what, name, valid in ((f"format of {subject}", format, spec.formats), ("probe", kind, KINDS)):
        if name not in valid:
            raise CouldNotCheck(unknown_name(what, name, valid))
    bench, probe = suite.benches[subject, format], Probe(kind, format, (out, in_), batch or None, seed)
    rows_of_x = in_ if probe.is_identity else batch
    problems = {
        f"{subject} is a {spec.role} subject, which has only its listed cases": not spec.takes_any_probe,
        "the id of a matmul case has a /bBATCH, and no other has": bool(batch) != bench.multiplies,
        f"it is not whole blocks, or outside the limits of {subject}": fit(probe, bench.format, bench.limits) != probe,
        "it is too large": max(out, batch, rows_of_x) * in_ > MAX_FITTED_ELEMENTS,
    }
    for problem, found in problems.items():
        if found:
            raise CouldNotCheck(f"cannot run {case_id!r}: {problem}")
    return probe_case(bench, probe)


@click.command("replay")
@click.argument("case_id", metavar="CASE")
@config_option
def command(case_id: str, config: Config) -> None:
    """Run one case by its id, such as the smallest one that --layout-fuzz found."""
    with closing(Suite(config, Options(level=LEVELS[-1]))) as suite:
        case = _case(suite, case_id.rpartition("::")[2])  # pytest prints the file before it
        verdict = suite.run(case)
    if verdict.outcome == "passed":
        click.echo(printable(f"passed: {case.id}"))
        return
    click.echo(failure_text(case_record(case, verdict)))
    raise SystemExit(VIOLATION if verdict.diagnosis else COULD_NOT_CHECK)

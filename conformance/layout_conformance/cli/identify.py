"""`layout-conformance identify`."""

from contextlib import closing

import click

from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite.plan import READ_BACK_BATCH

from ..config.model import Config
from ..diagnosis.bits import block_order
from ..diagnosis.examiner import diagnosed
from ..diagnosis.tensors import dialects
from ..reports.escaping import printable
from ..reports.text import block_map_lines
from ..roles import ROLES
from ..running.cases.probes import judge
from ..running.runner import open_bench, open_subject
from ..running.trial.bench import Bench
from ..running.trial.read_back import ReadBack, exam_shape, read_fixture
from ..subjects.base import SubjectError, Violation
from ..subjects.opening import Opener
from . import COULD_NOT_CHECK, VIOLATION, CouldNotCheck
from ._options import config_option


@click.command("identify")
@click.argument("name", metavar="SUBJECT")
@config_option
def command(name: str, config: Config) -> None:
    """Find by probing which layout a subject really reads or writes. Exits 1 if that is not the declared one."""
    if name not in config.subjects:
        raise CouldNotCheck(f"{config.path}: {unknown_name('subject', name, config.subjects)}")
    spec, status = config.subjects[name], 0
    if not ROLES[spec.role].takes_weight:
        others = ", ".join(role.name for role in ROLES.values() if role.takes_weight)
        raise CouldNotCheck(f"{name!r} is a {spec.role} subject; only {others} ones can be probed for their layout")
    if spec.is_opaque or spec.to:
        raise CouldNotCheck(f"{name!r} has `to` or a private layout; `pytest --layout-conformance` says what it writes")
    with closing(open_subject(Opener(config.contract), config.subjects, name)) as subject:
        for format in spec.formats:
            try:
                outcome, text = _identify(open_bench(subject, format, config.contract))
            except (SubjectError, Violation) as error:
                outcome, text = COULD_NOT_CHECK, f"could not be probed: it {error}"
            click.echo(printable(f"{format}: {name} {text}"))
            status = max(status, outcome)
    raise SystemExit(status)


def _identify(bench: Bench) -> tuple[int, str]:
    spec, verb = bench.spec, bench.role.verb
    batch = bench.limits.batch(READ_BACK_BATCH) if bench.role.multiplies else None
    read = read_fixture(bench, exam_shape(bench), batch)
    if read.trial.holds:
        dialect = f"{bench.format.title} in " if isinstance(bench.format, TensorFormat) else ""
        return 0, f"{verb} {dialect}{spec.layout}, as declared"
    if isinstance(bench.format, TensorFormat):
        if other := dialects.dialect_read(read):
            return VIOLATION, f"{verb} {other.contrast}"
        return VIOLATION, f"{verb} no known dialect or layout. {_fault_text(bench, read)}"
    if real := block_order.real_layout(read):
        return VIOLATION, f"{verb} {real.text} (declared: {spec.layout})"
    for shown in (read_fixture(bench, spec.limits.telling_shape(bench.format), batch), read):
        used = block_order.blocks_used(shown)
        if used is not None and shown.wrong.any() and block_order.is_permutation(used):
            lines = block_map_lines(
                block_order.block_map(shown, used, None if len(used) <= 96 else block_order.MAP_SHOWN)
            )
            return VIOLATION, "\n  ".join([f"{verb} no known layout, but a permutation of the blocks", *lines])
    return VIOLATION, f"{verb} no known layout, and no permutation of the blocks. {_fault_text(bench, read)}"


def _fault_text(bench: Bench, read: ReadBack) -> str:
    diagnosis = diagnosed(judge(bench, read.trial)).diagnosis
    assert diagnosis is not None
    return f"{diagnosis.fault}: it {diagnosis.message}"

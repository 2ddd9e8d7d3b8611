"""`layout-conformance identify`."""

from contextlib import closing

import click

from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.plan import READ_BACK_BATCH

from ..config.model import Config
from ..diagnosis.bits import block_order
from ..diagnosis.examiner import diagnosed
from ..diagnosis.observe.block_map import MAP_SHOWN, block_map, blocks_used, is_permutation
from ..diagnosis.observe.observation import BlockObservation, Observation, observe_fixture
from ..diagnosis.tensors import dialects
from ..reports.escaping import printable
from ..reports.text import block_map_lines
from ..running.cases.probes import judge
from ..running.runner import open_bench, open_subject
from ..running.trial.bench import Bench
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
    if not SIGNATURES[spec.role].takes_any_weight:
        others = ", ".join(role for role, signature in SIGNATURES.items() if signature.takes_any_weight)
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
    spec, verb = bench.spec, bench.verb
    batch = bench.limits.batch(READ_BACK_BATCH) if bench.multiplies else None
    read = observe_fixture(bench, bench.exam_shape, batch)
    if read.trial.holds:
        dialect = f"{bench.format.title} in " if isinstance(bench.format, TensorFormat) else ""
        return 0, f"{verb} {dialect}{spec.layout}, as declared"
    if not isinstance(read, BlockObservation):
        if other := dialects.dialect_read(read):
            return VIOLATION, f"{verb} {other.contrast}"
        return VIOLATION, f"{verb} no known dialect or layout. {_fault_text(bench, read)}"
    if real := block_order.real_layout(read):
        return VIOLATION, f"{verb} {real.text} (declared: {spec.layout})"
    for shown in (read.of_fixture(spec.limits.telling_shape(bench.format)), read):
        used = blocks_used(shown)
        if used is not None and shown.wrong.any() and is_permutation(used):
            lines = block_map_lines(block_map(shown, used, None if len(used) <= 96 else MAP_SHOWN))
            return VIOLATION, "\n  ".join([f"{verb} no known layout, but a permutation of the blocks", *lines])
    return VIOLATION, f"{verb} no known layout, and no permutation of the blocks. {_fault_text(bench, read)}"


def _fault_text(bench: Bench, read: Observation) -> str:
    diagnosis = diagnosed(judge(bench, read.trial)).diagnosis
    assert diagnosis is not None
    return f"{diagnosis.fault}: it {diagnosis.message}"

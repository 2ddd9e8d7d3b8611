"""`layout-conformance identify`."""

from contextlib import closing

import click

from contract_fixtures.contract import ROLES_WITH_LAYOUT
from contract_fixtures.errors import unknown_name
from contract_fixtures.plan import READ_BACK_BATCH

from ..cases.bench import Bench
from ..config.model import Config
from ..diagnosis import placement
from ..diagnosis.examiner import diagnose
from ..diagnosis.reading import exam_shape, read_fixture
from ..reports.escaping import printable
from ..reports.text import block_map_lines
from ..subjects.base import SubjectError, Violation
from ..subjects.opening import open_subject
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
    if spec.role not in ROLES_WITH_LAYOUT:
        raise CouldNotCheck(
            f"{name!r} is a {spec.role} subject; only {', '.join(ROLES_WITH_LAYOUT)} ones have a layout"
        )
    with closing(open_subject(spec, config.contract)) as subject:
        for format in spec.formats:
            try:
                outcome, text = _identify(Bench(subject, config.contract.format(format), config.contract))
            except (SubjectError, Violation) as error:
                outcome, text = COULD_NOT_CHECK, f"could not be probed: it {error}"
            click.echo(printable(f"{format}: {name} {text}"))
            status = max(status, outcome)
    raise SystemExit(status)


def _identify(bench: Bench) -> tuple[int, str]:
    spec = bench.spec
    verb, batch = "writes" if spec.role == "convert" else "reads", None
    if spec.role == "matmul":
        batch = spec.limits.batch(READ_BACK_BATCH)
    reading = read_fixture(bench, exam_shape(bench), batch)
    found = placement.real_layouts(reading)
    if spec.layout in found:
        return 0, f"{verb} {spec.layout}, as declared"
    if found:
        return VIOLATION, f"{verb} {' or '.join(found)} (declared: {spec.layout})"
    for shown in (read_fixture(bench, spec.limits.telling_shape(bench.format), batch), reading):
        sources = placement.block_sources(shown)
        if sources is not None and shown.wrong.any() and placement.is_permutation(sources):
            lines = block_map_lines(
                placement.block_map(shown, sources, None if len(sources) <= 96 else placement.MAP_SHOWN)
            )
            return VIOLATION, "\n  ".join([f"{verb} no known layout, but a permutation of the blocks", *lines])
    diagnosis = diagnose(bench, reading.trial)
    return (
        VIOLATION,
        f"{verb} no known layout, and no permutation of the blocks. {diagnosis.fault}: it {diagnosis.message}",
    )

"""`layout-conformance smoke`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import click

from contract_fixtures import ContractError
from contract_fixtures.errors import unknown_name

from ..config.model import Config
from ..errors import ConfigError
from ..reports.escaping import printable
from ..roles import role_of
from ..running.runner import open_bench, open_subject
from ..subjects.base import Subject, SubjectError, Unsupported, Violation
from ..subjects.opening import Opener
from ..subjects.spec import SubjectSpec
from . import COULD_NOT_CHECK, CouldNotCheck
from ._options import config_option


@click.command("smoke")
@click.argument("names", metavar="[SUBJECT]...", nargs=-1)
@config_option
def command(names: tuple[str, ...], config: Config) -> None:
    """Check that each adapter builds, starts and answers, but not that its answers are right. Exits 2 if one fails."""
    if unknown := [name for name in names if name not in config.subjects]:
        raise CouldNotCheck(printable(f"{config.path}: {unknown_name('subject', unknown[0], config.subjects)}"))
    opener, broken = Opener(config.contract), False
    with ExitStack() as stack:
        for name in names or config.subjects:
            outcomes = list(_outcomes(config, name, opener, stack))
            passed = [step for step, problem in outcomes if problem is None]
            if passed:
                click.echo(f"{name}: ok: {', '.join(passed)}")
            for step, problem in outcomes:
                if problem is not None:
                    click.echo(printable(f"{name}: BROKEN at {step}: {problem}"))
                    broken = True
    if broken:
        raise SystemExit(COULD_NOT_CHECK)
    click.echo("Every adapter answers. `pytest --layout-conformance` checks the answers.")


def _outcomes(config: Config, name: str, opener: Opener, stack: ExitStack) -> Iterator[tuple[str, str | None]]:
    """Each step, with what went wrong in it. A format's step depends on no other format's."""
    spec = config.subjects[name]
    try:
        subject = stack.enter_context(closing(open_subject(opener, config.subjects, name)))
    except ConfigError as error:
        yield "config" if spec.in_child else "import", str(error)
        return
    steps: dict[str, Callable[[], None]] = {"build": partial(_build, opener, spec)} if spec.build else {}
    steps["start" if spec.in_child else "import"] = subject.start
    for step, action in steps.items():
        yield step, (problem := _attempt(action, subject))
        if problem is not None:
            return
    for format in spec.formats:
        bench = open_bench(subject, format, opener.contract)
        yield f"{spec.role} {format}", _attempt(partial(role_of(spec).call_once, bench), subject)


def _build(opener: Opener, spec: SubjectSpec) -> None:
    with opener.builder.built(spec):
        pass


def _attempt(action: Callable[[], object], subject: Subject) -> str | None:
    problem, log = None, ""
    try:
        with suppress(Violation):  # that is a wrong answer, which the suite explains
            action()
    except (SubjectError, ContractError) as error:
        problem = f"answered `unsupported`: {error}" if isinstance(error, Unsupported) else str(error)
    try:
        log = subject.end_case()
    except SubjectError as error:
        problem = problem or str(error)
    return None if problem is None else problem + "".join(f"\n  | {line}" for line in log.splitlines())

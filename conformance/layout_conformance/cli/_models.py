"""What `compare` and `inspect` share: their options for output, and their way of ending."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import click

from contract_fixtures import ContractError
from contract_fixtures.atomic import write_file

from ..models.compare.report import Report, text_lines
from ..reports.files import clear_earlier
from ._checkpoints import EXIT_CODES, echo_line

_PAGE_MARK = b"<title>Checkpoint "
_OPTIONS = (
    click.option("--jobs", "-j", type=click.IntRange(min=1), help="Processes to read with. The default is one a core."),
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
    click.option(
        "--html", "page", type=click.Path(path_type=Path), help="Also write a page with a map of the tensors."
    ),
    click.option("--verbose", "-v", is_flag=True, help="List every tensor and key."),
)


def report_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def clear_page(page: Path | None, *inputs: Path) -> None:
    """An earlier page must not outlive a run that is refused, and no other file is ever replaced."""
    if page and page.exists() and any(each.exists() and page.samefile(each) for each in inputs):
        raise ContractError(f"--html: {page} is an input")
    if page and (problem := clear_earlier(page, [_PAGE_MARK])):
        raise ContractError(f"--html: {page} {problem}")


def finish(report: Report, as_json: bool, page: Path | None, is_verbose: bool) -> NoReturn:
    if as_json:
        click.echo(json.dumps(report, indent=1))
    else:
        for line in text_lines(report, is_verbose):
            echo_line(line)
    if page:
        from ..models.compare.page import render_page  # Jinja is slow to import

        write_file(page, render_page(report).encode())
    raise SystemExit(EXIT_CODES[report["outcome"]])

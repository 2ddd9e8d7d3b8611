"""`layout-conformance compare`."""

import json
from pathlib import Path

import click

from contract_fixtures import ContractError
from contract_fixtures.atomic import write_file
from contract_fixtures.spec.contract import Contract

from ..checkpoints.gguf_flaws import refuse_flaws
from ..checkpoints.placement import Rules
from ..compare.changes import parse_changes
from ..compare.intent import Intent
from ..compare.judging import elements_to_read, judge
from ..compare.model import open_side
from ..compare.pairing import pair_up
from ..compare.reading import SAMPLE_ROWS, Reader
from ..compare.report import make_report, text_lines
from ..reports.files import clear_earlier
from ._checkpoints import EXIT_CODES, bar_of, echo_line, split_rules
from ._options import contract_option

_PAGE_MARK = b"<title>Checkpoint comparison: "


@click.command("compare")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("converted", type=click.Path(path_type=Path))
@click.option(
    "--expect",
    "expectations",
    multiple=True,
    metavar="PATTERN=RELATION",
    callback=split_rules,
    help="What is meant to happen to the tensors that match: same, transposed, permuted[:HEADS], unpermuted[:HEADS], "
    "shifted:NUMBER, scaled:NUMBER or ignored. May be repeated.",
)
@click.option("--sample", is_flag=True, help=f"Read only {SAMPLE_ROWS} rows of each tensor.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--html", "page", type=click.Path(path_type=Path), help="Also write a page with a map of the error.")
@click.option("--verbose", "-v", is_flag=True, help="List every tensor.")
@contract_option
def command(
    source: Path,
    converted: Path,
    expectations: Rules,
    sample: bool,
    as_json: bool,
    page: Path | None,
    verbose: bool,
    contract: Contract,
) -> None:
    """Check that a converted or quantized model holds the values of its source.

    Each side is a GGUF file, a safetensors file or a Hugging Face folder.
    """
    expected = [(pattern, parse_changes(relation)) for pattern, relation in expectations]
    if page:
        _clear_page(page, source, converted)
    intent = Intent(open_side(source, contract), open_side(converted, contract), expected)
    refuse_flaws(intent.converted.checkpoint, intent.source.checkpoint)
    pairing, reader = pair_up(intent), Reader(is_sample=sample)
    with bar_of(elements_to_read(pairing, reader), " values") as bar:
        report = make_report(intent, judge(pairing, reader, bar.update), sample)
    if as_json:
        click.echo(json.dumps(report, indent=1))
    else:
        for line in text_lines(report, verbose):
            echo_line(line)
    if page:
        from ..compare.page import render_page  # Jinja is slow to import

        write_file(page, render_page(report).encode())
    raise SystemExit(EXIT_CODES[report["outcome"]])


def _clear_page(page: Path, *inputs: Path) -> None:
    """An earlier page must not outlive a run that is refused, and no other file is ever replaced."""
    if page.exists() and any(each.exists() and page.samefile(each) for each in inputs):
        raise ContractError(f"--html: {page} is an input")
    if problem := clear_earlier(page, [_PAGE_MARK]):
        raise ContractError(f"--html: {page} {problem}")

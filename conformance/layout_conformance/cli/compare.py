"""`layout-conformance compare`."""

import json
from pathlib import Path

import click

from contract_fixtures import ContractError
from contract_fixtures.atomic import write_file
from contract_fixtures.spec.contract import Contract

from ..checkpoints.placement import Rules
from ..compare.inferring import RECIPE_HEADER, recipe_text
from ..compare.intent import Intent
from ..compare.judging import Judge, planned, values_to_read
from ..compare.measuring import SAMPLE_ROWS
from ..compare.recipe import Recipes
from ..compare.report import make_report, text_lines
from ..compare.sides import check_patterns, check_recipe_options, open_sides
from ..compare.steps import parse_steps
from ..compare.workers import Workers, usable_cores
from ..reports.files import clear_earlier
from ._checkpoints import EXIT_CODES, bar_of, echo_line, split_rules
from ._options import contract_option

_PAGE_MARK = b"<title>Checkpoint comparison: "


@click.command("compare")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("converted", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--expect",
    "expectations",
    multiple=True,
    metavar="PATTERN=RELATION",
    callback=split_rules,
    help="What is meant to happen to the tensors that match: same, transposed, permuted[:HEADS], unpermuted[:HEADS], "
    "shifted:NUMBER, scaled:NUMBER or ignored. May be repeated.",
)
@click.option(
    "--recipe", type=click.Path(path_type=Path), help="What is meant, for an architecture that the kit lacks."
)
@click.option("--write-recipe", "seen", type=click.Path(path_type=Path), help="Write what was seen, as a recipe.")
@click.option("--calibrated", is_flag=True, help="The quantizer moves errors as GPTQ does, though no config says so.")
@click.option("--jobs", "-j", type=click.IntRange(min=1), help="Processes to read with. The default is one a core.")
@click.option("--sample", is_flag=True, help=f"Read only {SAMPLE_ROWS} rows of each tensor.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--html", "page", type=click.Path(path_type=Path), help="Also write a page with a map of the error.")
@click.option("--verbose", "-v", is_flag=True, help="List every tensor.")
@contract_option
def command(
    source: Path,
    converted: tuple[Path, ...],
    expectations: Rules,
    recipe: Path | None,
    seen: Path | None,
    calibrated: bool,
    jobs: int | None,
    sample: bool,
    as_json: bool,
    page: Path | None,
    verbose: bool,
    contract: Contract,
) -> None:
    """Check that a converted or quantized model holds the values of its source.

    Each side is a GGUF file, a safetensors file or a Hugging Face folder. A text model and its mmproj file may
    be given together.
    """
    expected = [(pattern, parse_steps(relation, "--expect")) for pattern, relation in expectations]
    inputs = [source, *converted, *filter(None, [recipe])]
    if page:
        _clear_page(page, *inputs)
    if seen and (seen.exists() or seen == page):  # it may be one that someone has checked, and mended
        raise ContractError(f"--write-recipe: {seen} is taken; give another name")
    recipes = Recipes(recipe)
    original, models = open_sides(source, converted, contract)
    check_patterns([pattern for pattern, _ in expected], original, models)
    intents = [Intent(original, model, recipes, expected, calibrated) for model in models]
    check_recipe_options(intents, recipe, seen)
    pairings = [planned(intent, contract) for intent in intents]
    with bar_of(sum(values_to_read(pair, sample) for each in pairings for pair in each.pairs), " values") as bar:
        workers = Workers(jobs or usable_cores(), bar.update)
        judgements = [Judge(pairing, contract, workers, sample).judgement() for pairing in pairings]
    report = make_report(judgements, sample)
    if seen:
        write_file(
            seen, "\n".join([RECIPE_HEADER, *(recipe_text(each.intent, each.outcomes) for each in judgements)]).encode()
        )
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

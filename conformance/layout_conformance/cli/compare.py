"""`layout-conformance compare`."""

from pathlib import Path

import click

from contract_fixtures import ContractError
from contract_fixtures.atomic import write_file
from contract_fixtures.spec.contract import Contract

from ..models.checkpoints.placement import Rules
from ..models.compare.checks import KeyChecks
from ..models.compare.inferring import RECIPE_HEADER, recipe_text
from ..models.compare.intent import Intent
from ..models.compare.judging import Judge, planned, values_to_read
from ..models.compare.keys import apply_expectations, compare_keys
from ..models.compare.measuring import SAMPLE_ROWS
from ..models.compare.recipe import Recipes
from ..models.compare.report import make_report
from ..models.compare.sides import check_recipe_options, open_sides
from ..models.compare.steps import parse_steps
from ..models.compare.workers import Workers, usable_cores
from ._checkpoints import bar_of, split_rules
from ._models import clear_page, finish, report_options
from ._options import contract_option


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
    "shifted:NUMBER, scaled:NUMBER or ignored. A key may be ignored too. May be repeated.",
)
@click.option(
    "--recipe", type=click.Path(path_type=Path), help="What is meant, for an architecture that the kit lacks."
)
@click.option("--write-recipe", "seen", type=click.Path(path_type=Path), help="Write what was seen, as a recipe.")
@click.option("--calibrated", is_flag=True, help="The quantizer moves errors as GPTQ does, though no config says so.")
@click.option("--sample", is_flag=True, help=f"Read only {SAMPLE_ROWS} rows of each tensor.")
@report_options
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
    """Check that a converted or quantized model holds the values, the settings and the tokenizer of its source.

    Each side is a GGUF file, a safetensors file or a Hugging Face folder. A text model and its mmproj file may
    be given together.
    """
    expected = [(pattern, parse_steps(relation, "--expect")) for pattern, relation in expectations]
    inputs = [source, *converted, *filter(None, [recipe])]
    clear_page(page, *inputs)
    if seen and (seen.exists() or seen == page):  # it may be one that someone has checked, and mended
        raise ContractError(f"--write-recipe: {seen} is taken; give another name")
    recipes = Recipes(recipe)
    original, models = open_sides(source, converted, contract)
    intents = [Intent(original, model, recipes, expected, calibrated) for model in models]
    check_recipe_options(intents, recipe, seen)
    checks = KeyChecks()
    for own in map(compare_keys, intents):
        checks.made += own.made
        checks.not_made += own.not_made
    apply_expectations(expected, [*models, original], checks)
    pairings = [planned(intent, contract) for intent in intents]
    with bar_of(sum(values_to_read(pair, sample) for each in pairings for pair in each.pairs), " values") as bar:
        workers = Workers(jobs or usable_cores(), bar.update)
        judgements = [Judge(pairing, contract, workers, sample).judgement() for pairing in pairings]
    report = make_report(judgements, checks, sample)
    if seen:
        texts = [recipe_text(judgement.intent, judgement.outcomes, checks) for judgement in judgements]
        write_file(seen, "\n".join([RECIPE_HEADER, *texts]).encode())
    finish(report, as_json, page, verbose)

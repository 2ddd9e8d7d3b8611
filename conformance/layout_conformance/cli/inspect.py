"""`layout-conformance inspect`."""

from pathlib import Path

import click

from contract_fixtures import ContractError
from contract_fixtures.spec.contract import Contract

from ..models.checkpoints.choosing import open_named
from ..models.checkpoints.placement import Rules
from ..models.checkpoints.wildcards import matches
from ..models.compare.inspecting import inspect_keys
from ..models.compare.keys import apply_expectations
from ..models.compare.leftovers import IS_IGNORED
from ..models.compare.model import model_of
from ..models.compare.report import make_inspection
from ..models.compare.soundness import soundness
from ..models.compare.steps import IGNORED, Step
from ..models.compare.workers import Workers, usable_cores
from ._checkpoints import bar_of, split_rules
from ._models import clear_page, finish, report_options
from ._options import contract_option


@click.command("inspect")
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@click.option(
    "--expect",
    "expectations",
    multiple=True,
    metavar="PATTERN=ignored",
    callback=split_rules,
    help="Do not judge the tensors or keys that match. May be repeated.",
)
@report_options
@contract_option
def command(
    path: Path,
    expectations: Rules,
    jobs: int | None,
    as_json: bool,
    page: Path | None,
    verbose: bool,
    contract: Contract,
) -> None:
    """Check a model without its source: its values, scales, shapes, settings and tokenizer.

    MODEL is a GGUF file, a safetensors file or a Hugging Face folder.
    """
    if others := [relation for _, relation in expectations if relation != IGNORED]:
        raise ContractError(f"--expect: with no source the only relation is `{IGNORED}`, not {others[0]!r}")
    clear_page(page, path)
    model = model_of(path, open_named(path, contract), contract)
    checks = inspect_keys(model, model.tokenizer())
    patterns = [pattern for pattern, _ in expectations]
    apply_expectations([(pattern, (Step(IGNORED),)) for pattern in patterns], [model], checks)
    parts = [entry for part in model.parts if not matches(patterns, part.name) for entry in part.entries()]
    sizes = [part.size for part in parts]
    with bar_of(sum(sizes), " values") as bar:
        found = list(zip(parts, Workers(jobs or usable_cores(), bar.update).map(soundness, parts, sizes), strict=True))
    found += [(part, IS_IGNORED) for part in model.parts if matches(patterns, part.name)]
    finish(make_inspection(model, found, checks), as_json, page, verbose)

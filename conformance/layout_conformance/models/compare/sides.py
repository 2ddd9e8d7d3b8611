"""Open what the user named, and refuse a comparison that could mean nothing or two things."""

from collections.abc import Sequence
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.errors import listed
from contract_fixtures.spec.contract import Contract

from ..checkpoints.choosing import open_named
from ..checkpoints.gguf_flaws import refuse_flaws
from .intent import Intent
from .model import Model, model_of

_MOST_LISTED = 8


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def open_sides(source: Path, converted: Sequence[Path], contract: Contract) -> tuple[Model, list[Model]]:
    """Returns the source, and each converted model. Several shards of one model count once."""
    original = model_of(source, open_named(source, contract, is_source=True), contract, is_source=True)
    own_files = set(map(_identity, original.checkpoint.paths))
    models: list[Model] = []
    for path in converted:
        if any(path.is_file() and path.samefile(file) for model in models for file in model.files):
            continue
        checkpoint = open_named(path, contract)
        if set(map(_identity, checkpoint.paths)) <= own_files:
            others = sorted(
                each.name for each in checkpoint.paths[0].parent.glob("*.gguf") if _identity(each) not in own_files
            )
            choices = f"; beside it are {listed(others, _MOST_LISTED)}" if others else ""
            raise ContractError(f"{source} and {path} are one model; give the source and then its conversion{choices}")
        refuse_flaws(checkpoint, original.checkpoint)
        models.append(model_of(path, checkpoint, contract))
    towers = [model for model in models if model.checkpoint.architecture == "clip"]
    texts = [model for model in models if model not in towers]
    if len(towers) > 1 or len(texts) > 1:
        rivals = listed([str(model.path) for model in (texts if len(texts) > 1 else towers)], _MOST_LISTED)
        raise ContractError(f"only a text model and its mmproj can be given together; name one of {rivals}")
    return original, texts + towers


def check_recipe_options(intents: Sequence[Intent], given: Path | None, written: Path | None) -> None:
    """A user's recipe that would not be used, or one that could not be written, is refused before the long read."""
    intent = intents[0]
    if given and not any(each.own_recipe and each.recipes.is_own(each.own_recipe) for each in intents):
        needs = [f"a table [{intent.target.convention}.NAME]"]
        needs += [f"model_types = [{name!r}]" for name in intent.origin.model_types[:1]]
        needs += [f"architecture = {name!r}" for name in [intent.target.checkpoint.architecture] if name]
        raise ContractError(f"--recipe: no recipe in {given} is for these models, which need {', '.join(needs)}")
    if written and intent.is_reversed:
        raise ContractError(f"--write-recipe: a recipe leads to {intent.target.convention}, so give that model last")

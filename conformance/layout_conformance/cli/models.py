"""`layout-conformance models`."""

import json
from pathlib import Path
from typing import Any

import click

from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite.accuracy import PRECISIONS
from contract_fixtures.suite.scope import LEVELS, Scope
from contract_fixtures.tiny_models.architectures import WORDS
from contract_fixtures.tiny_models.bounds import Golden
from contract_fixtures.tiny_models.plan import too_wide, write_model

from ..config.load import parse_config
from ..reports.escaping import printable
from ..roles.model import planned
from . import COULD_NOT_CHECK, CouldNotCheck
from ._options import contract_option

_INDEX = "cases.json"
_SUBJECT = "engine"
_LISTS = ("formats", "architectures")


@click.command("models")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--formats", required=True, metavar="A,B", help="Such as Q4_K,Q8_0.")
@click.option("--architectures", metavar="A,B", help="By transformers' model_type.  [default: all]")
@click.option("--container", type=click.Choice(["safetensors"]), help="Write float models, for a converter.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="The engine's narrowest float.  [default: f32]")
@click.option("--activations", metavar="FORMAT", help="The format that it rounds activations to.")
@click.option("--kv-cache", metavar="FORMAT", help="The format that it keeps keys and values in.")
@click.option("--level", type=click.Choice(LEVELS), default="standard", show_default=True)
@contract_option
def command(folder: Path, level: str, contract: Contract, **options: str | None) -> None:
    """Write tiny models with their tokens, logits and bounds to a new FOLDER, for tests without Python."""
    keys = {key: text.split(",") if key in _LISTS else text for key, text in options.items() if text is not None}
    table = {"subjects": {_SUBJECT: {"role": "model", "python": "none:none", **keys}}}
    spec = parse_config(table, folder, "the options", engine=contract).subjects[_SUBJECT]
    scope = Scope(level, accuracy=spec.accuracy)
    plans = {name: planned(spec, contract.format(name), contract, scope) for name in spec.formats}
    if folder.exists() and any(folder.iterdir()):
        raise CouldNotCheck(printable(f"nothing was written, because {folder} is not empty"))
    entries = []
    left_out = {}
    for format, cases in plans.items():
        for case, golden in cases:
            name = f"{format}/{case.name}"
            closer, hidden = golden.closer_looks()
            if hidden:
                left_out[name] = too_wide(golden, hidden)
                continue
            parts = {name: golden} | {f"{name}-part{number}": look for number, look in enumerate(closer, 1)}
            entries += [{"id": id, "purpose": case.purpose, **_written(it, folder, id)} for id, it in parts.items()]
    index = {"suite": scope.revision, "declared": keys, "words": WORDS, "cases": entries, "left_out": left_out}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    click.echo(printable(f"wrote {len(entries)} cases, which {folder / _INDEX} lists"))
    for name, why in left_out.items():
        click.echo(f"left out {name}, which {why}")
    if left_out:
        raise SystemExit(COULD_NOT_CHECK)


def _written(golden: Golden, folder: Path, name: str) -> dict[str, Any]:
    """Returns the case's entry in the index, with paths from the folder."""
    (folder / name / "model").mkdir(parents=True)
    path = write_model(golden.model, folder / name / "model")
    golden.expected.astype("<f4").tofile(folder / name / "logits.bin")
    return {
        "model": path.relative_to(folder).as_posix(),
        "tokens": golden.tokens.tolist(),
        "logits": f"{name}/logits.bin",
        "bounds": golden.bound._asdict(),
    }

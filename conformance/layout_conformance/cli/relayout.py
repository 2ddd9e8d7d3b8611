"""`layout-conformance relayout`."""

from collections import Counter
from pathlib import Path

import click

from contract_fixtures.errors import listed
from contract_fixtures.spec.contract import Contract

from ..models.checkpoints.opening import open_model
from ..models.checkpoints.placement import Rules, place
from ..models.checkpoints.relayout import lost_metadata, relayout
from ._checkpoints import echo_line, layout_option, override_option, progress_bar
from ._options import contract_option

_KEYS_SHOWN = 8


@click.command("relayout")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@layout_option
@override_option
@click.option("--force", is_flag=True, help="Replace OUTPUT if it exists. The source is never replaced.")
@contract_option
def command(source: Path, output: Path, layout: str, overrides: Rules, force: bool, contract: Contract) -> None:
    """Write a model with its weights in another layout.

    SOURCE is a GGUF file or an earlier output. OUTPUT ends in .gguf, which keeps the metadata, or in .safetensors.
    """
    model = open_model(source, contract)
    placements = place(model, contract, layout, overrides)
    with progress_bar(placements) as bar:
        relayout(model, placements, output, contract, overwrite=force, progress=bar.update)
    left: dict[str, list[str]] = {}
    for each in placements:
        if why := each.why_not or (each.tensor.unreadable and f"{each.tensor.type}: {each.tensor.unreadable}"):
            left.setdefault(why, []).append(each.tensor.name)
    for why, names in left.items():
        echo_line(f"left in file order: {listed(names, 1)}: {why}")
    if lost := lost_metadata(model, output):
        echo_line(f"metadata that was not copied, so keep the source: {listed(lost, _KEYS_SHOWN)}")
    if model.container != "gguf" and output.suffix.lower() == ".gguf":
        echo_line(
            "the output has none of a model's metadata, such as its architecture, since its source is safetensors"
        )
    moved = sum(each.layout.name != each.tensor.layout for each in placements)
    counts = ", ".join(f"{n} in {name}" for name, n in Counter(each.layout.name for each in placements).items())
    echo_line(f"wrote {output}: moved {moved} of {len(placements)} tensors; {counts}")

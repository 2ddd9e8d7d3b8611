"""`layout-conformance explain`."""

import click

from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.describe import describe_format, layouts_table, legend
from contract_fixtures.spec.describe_tensors import LEGEND, describe_member, describe_names, describe_tensor_layout

from ..reports.escaping import printable
from ._options import contract_option


@click.command("explain")
@click.argument("name", metavar="FORMAT")
@contract_option
def command(name: str, contract: Contract) -> None:
    """Print a format's bytes or tensors, and its layouts."""
    format = contract.format(name)
    parts = _of_tensors(format, contract) if isinstance(format, TensorFormat) else _of_blocks(format, contract)
    click.echo(printable("\n\n".join(filter(None, parts)).replace("**", "")))


def _of_tensors(format: TensorFormat, contract: Contract) -> list[str]:
    family = contract.families[format.family]
    layouts = (each for each in contract.tensor_layouts.values() if each.holds(format) and not each.is_canonical)
    described = [describe_tensor_layout(layout, format) for layout in layouts]
    return [f"{format.name}: {describe_member(format, family)}", *described, LEGEND, describe_names(family)]


def _of_blocks(format: BlockFormat, contract: Contract) -> list[str]:
    parts = [f"{format.name}: {describe_format(format)}", *legend(format), layouts_table(contract, format)]
    if any(layout.holds(format) and not layout.keeps_blocks_whole for layout in contract.layouts.values()):
        parts.append('A tile holds these fields in order. "by n" is n bytes of each row in turn, then the next n.')
    return parts

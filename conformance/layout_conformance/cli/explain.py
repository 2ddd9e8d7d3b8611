"""`layout-conformance explain`."""

import click

from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.describe import describe_format, layouts_table, legend

from ._options import contract_option


@click.command("explain")
@click.argument("name", metavar="FORMAT")
@contract_option
def command(name: str, contract: Contract) -> None:
    """Print a format's bytes and layouts."""
    format = contract.format(name)
    parts = [f"{format.name}: {describe_format(format)}", *legend(format), layouts_table(contract, format)]
    if any(layout.holds(format) and not layout.keeps_blocks_whole for layout in contract.layouts.values()):
        parts.append('A tile holds these fields in order. "by n" is n bytes of each row in turn, then the next n.')
    click.echo("\n\n".join(parts).replace("**", ""))

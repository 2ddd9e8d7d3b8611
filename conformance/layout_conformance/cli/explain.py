"""`layout-conformance explain`."""

import click

from contract_fixtures.contract import Contract
from contract_fixtures.describe import describe_format, layouts_table, legend

from ._options import contract_option


@click.command("explain")
@click.argument("name", metavar="FORMAT")
@contract_option
def command(name: str, contract: Contract) -> None:
    """Print a format's bytes and layouts."""
    format = contract.format(name)
    parts = [f"{format.name}: {describe_format(format)}", *legend(format), layouts_table(contract, format)]
    click.echo("\n\n".join(parts).replace("**", ""))

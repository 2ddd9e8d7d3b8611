"""`layout-conformance xfail`."""

from pathlib import Path

import click

from contract_fixtures.spec.schema import check_schema, parse_json

from ..reports.escaping import printable
from ..reports.known_failures import xfail_lines


@click.command("xfail")
@click.argument("report", type=click.Path(dir_okay=False, path_type=Path))
def command(report: Path) -> None:
    """Print the failures of a JSON report as a starting list for `xfail`."""
    document = parse_json(report.read_bytes(), str(report))
    check_schema(document, "report", str(report))
    click.echo(printable("\n".join(xfail_lines(document)) or "# No case failed."))

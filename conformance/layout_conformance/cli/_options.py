"""Options that several subcommands share."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from contract_fixtures import load_contract
from contract_fixtures.spec.contract import Contract

from ..config.discovery import find_config, nearest_config, read_table

if TYPE_CHECKING:  # a command that needs no config does not wait for the import of every role
    from ..config.model import Config


def _contract(_context: click.Context, _option: click.Parameter, value: str | None) -> Contract:
    if value is None:
        return _projects_contract()
    if value == load_contract().name:
        return load_contract()
    from contract_fixtures.bundles.bundle import MANIFEST, bundled_contract  # slow to import

    if value.lower().endswith(".zip") or Path(value, MANIFEST).is_file():
        return bundled_contract(Path(value))
    if value.lower().endswith(".json") or Path(value).is_file():
        return load_contract(value)
    return load_contract(name=value)


def _projects_contract() -> Contract:
    path = nearest_config([Path.cwd()])
    if path is None:
        return load_contract()
    from ..config.load import read_config

    table = read_table(path)
    # A bundle that the config pins may be about to be built.
    has_bundle = isinstance(table.get("bundle"), str) and (path.parent / table["bundle"]).exists()
    return read_config(path).contract if "engine" in table or has_bundle else load_contract()


def _config(_context: click.Context, _option: click.Parameter, value: Path | None) -> "Config":
    from ..config.load import load_config

    return load_config(value.absolute() if value else find_config([Path.cwd()]))


contract_option = click.option(
    "--contract",
    metavar="FILE|NAME",
    callback=_contract,
    help="A contract's path, bundle or installed name.  [default: the config's engine, else contract-fixtures]",
)
config_option = click.option(
    "--config", type=click.Path(path_type=Path), callback=_config, help="The config file.  [default: the nearest one]"
)

"""The `layout-conformance` command. Each public module of this package is one subcommand, in its `command`.

Exit status: 0 when the contract holds, 1 for a violation, 2 when it could not be checked, 130 on Ctrl-C.
"""

import importlib
import io
import pkgutil
import sys
import traceback
from typing import Any

import click

from contract_fixtures import ContractError

from ..errors import ConfigError
from ..reports.escaping import printable

VIOLATION, COULD_NOT_CHECK, INTERRUPTED = 1, 2, 130


class CouldNotCheck(click.ClickException):
    exit_code = COULD_NOT_CHECK


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __name__).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every name
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ContractError, ConfigError, OSError) as error:
            raise CouldNotCheck(printable(str(error))) from None
        except KeyboardInterrupt:  # click would exit with 1, which means a violation
            click.echo("Interrupted.", err=True)
            raise SystemExit(INTERRUPTED) from None
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:  # and so would Python
            raise CouldNotCheck(printable(f"this is a bug in the kit:\n{traceback.format_exc()}")) from None


@click.group(cls=_Commands)
@click.version_option(package_name="contract-fixtures")
def main() -> None:
    """Tools around the packed-weight layout contract. To run the cases, use `pytest --layout-conformance`."""

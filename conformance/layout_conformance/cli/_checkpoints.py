"""What the commands on checkpoints share: their options, their progress bar and their way of showing a tensor."""

from collections.abc import Iterable
from typing import NoReturn

import click
from tqdm import tqdm

from ..models.checkpoints.placement import Destination
from ..reports.escaping import printable
from . import COULD_NOT_CHECK, VIOLATION

EXIT_CODES = {"violation": VIOLATION, "incomplete": COULD_NOT_CHECK, "holds": 0}  # the worst first


def split_rules(_context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[tuple[str, str]]:
    rules = [value.rpartition("=")[::2] for value in values]
    for value, rule in zip(values, rules, strict=True):
        if not all(rule):
            raise click.BadParameter(f"{value!r} is not of the form {option.metavar}")
    return rules


layout_option = click.option("--layout", required=True, metavar="NAME", help="The layout of block-quantized matrices.")
override_option = click.option(
    "--override",
    "overrides",
    multiple=True,
    metavar="PATTERN=LAYOUT",
    callback=split_rules,
    help="Another layout for the matrices that match, as in 'token_embd.*=ROW_MAJOR'. May be repeated.",
)


def progress_bar(placements: Iterable[Destination]) -> "tqdm[NoReturn]":
    return bar_of(sum(placement.tensor.size for placement in placements), "B")


def bar_of(total: int, unit: str) -> "tqdm[NoReturn]":
    """On standard error, and only if that is a terminal."""
    return tqdm(total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def echo_line(text: str) -> None:
    """Whatever a tensor's name holds, it stays one line of plain text."""
    click.echo(printable(text).replace("\n", "\\n"))

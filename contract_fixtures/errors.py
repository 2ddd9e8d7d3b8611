"""The refusal that bad input gets, and the wording of unknown names and long lists."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class ContractError(ValueError):
    """Input that the contract does not allow. The message names the cause."""


def unknown_name(kind: str, name: object, valid: Iterable[str], among: Sequence[str] = ()) -> str:
    """If it is known which names could be meant, they are `among`, and the nearest is offered however far it is."""
    names = list(valid)
    by_folded = {each.casefold(): each for each in among or names}
    if not by_folded:
        return f"unknown {kind} {name!r}; there is none to choose from"
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0 if among else 0.4)
    hint = f"did you mean {by_folded[nearest[0]]!r}? Valid" if nearest else "valid"
    return f"unknown {kind} {name!r}; {hint}: {', '.join(names)}"


def first_few(items: Sequence[str], most: int) -> list[str]:
    """For a list of lines. A last one counts those that are left out."""
    return [*items[:most], f"and {len(items) - most:,} more"] if len(items) > most else list(items)


def listed(names: Iterable[str], most: int) -> str:
    """The same in one line."""
    shown = first_few(list(names), most)
    return " ".join([", ".join(shown[:most]), *shown[most:]])


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    """Find `name`, in any letter case, in a table with upper-case keys."""
    try:
        return table[str(name).upper()]
    except KeyError:
        raise ContractError(unknown_name(kind, name, table)) from None

"""Patterns for the names of tensors, as options and recipes give them."""

import re
from collections.abc import Iterable
from functools import cache


@cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Atomic groups never backtrack, so no name can make a pattern slow."""
    choices = []
    for pattern in patterns:
        first, *rest = map(re.escape, pattern.split("*"))
        middle = "".join(f"(?>(.*?){text})" for text in rest[:-1])
        choices.append(first + middle + "".join(f"(.*){text}" for text in rest[-1:]))
    return re.compile("|".join(choices) or "(?!)", re.DOTALL)


def matches(patterns: Iterable[str], name: str) -> bool:
    """In a pattern, `*` stands for any text, and every other character for itself."""
    return _compiled(tuple(patterns)).fullmatch(name) is not None


def stars_of(pattern: str, name: str) -> list[str] | None:
    """Returns what each `*` stands for in the name."""
    found = _compiled((pattern,)).fullmatch(name)
    return list(found.groups()) if found else None


def filled(pattern: str, stars: list[str]) -> str:
    """Returns the pattern with one of these in place of each `*`."""
    first, *rest = pattern.split("*")
    return first + "".join(star + text for star, text in zip(stars, rest, strict=False))

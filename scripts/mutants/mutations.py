"""Every source that differs from a C file in one operator, constant, index, type, cast or function."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MARK = "/* MUTATE FROM HERE */"

_SWAPS = {
    **{"+": ["-"], "-": ["+"], "*": ["/", "+"], "/": ["*", "%"], "%": ["/"], "<<": [">>"], ">>": ["<<"]},
    **{"&": ["|"], "|": ["&", "^"], "<": ["<=", ">"], ">": [">=", "<"], "!=": ["==", ">"]},
    **{"+=": ["-=", "="], "|=": ["=", "&="]},
    **{"roundf": ["floorf", "ceilf", "truncf"], "fabsf": [""], "fminf": ["fmaxf"], "fmaxf": ["fminf"]},
}
_TYPES = {
    "int": ["int16_t", "uint16_t", "int8_t", "unsigned"],
    "int32_t": ["int16_t", "uint32_t", "int8_t"],
    "int8_t": ["uint8_t"],
    "uint8_t": ["int8_t"],
    "float": ["_Float16", "int"],
}
_INDICES = ("i", "j", "s", "b", "o", "n")
_TOKEN = re.compile(r"[0-9]+\.[0-9]+f|\w+|->|\+\+|<<|>>|[-+|!<>=]=|\S")
_FUNCTION = re.compile(r"(?:static )?\w+ (\w+)\(")


@dataclass(frozen=True)
class Mutant:
    function: str
    line: int
    text: str  # the changed line
    source: str


def mutants(source: str) -> Iterator[Mutant]:
    """Some will not compile. A function's signature is left alone, since callers depend on it."""
    lines, function = source.split("\n"), ""
    for index in range(lines.index(MARK) + 1, len(lines)):
        line = lines[index]
        if header := _FUNCTION.match(line):
            function = header[1]
            continue
        for token in _TOKEN.finditer(line):
            for new in _replacements(token[0], line[: token.start()], line[token.end() :]):
                changed = line[: token.start()] + new + line[token.end() :]
                yield Mutant(
                    function, index + 1, changed.strip(), "\n".join([*lines[:index], changed, *lines[index + 1 :]])
                )


def _replacements(token: str, before: str, after: str) -> list[str]:
    if token.isdigit():
        return [
            str(number)
            for number in dict.fromkeys([int(token) + 1, int(token) - 1, int(token) // 2])
            if 0 <= number != int(token)
        ]
    if token[0].isdigit():
        value = float(token[:-1])
        return [f"{number}f" for number in dict.fromkeys([value + 1, value - 1, value / 2]) if number != value]
    if token in _INDICES:
        is_use = not before.endswith("int ") and not after.startswith(("++", " <"))
        return ["0", f"({token} ^ 1)"] if is_use else []
    return _TYPES.get(token) or _SWAPS.get(token, [])

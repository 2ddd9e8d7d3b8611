"""Keep text from outside as text: on a page, on a terminal, and in a CI job's log."""

import re
import sys

# GitHub Actions reads a line that begins with `::` as a command. It and Azure also read `##[` and `##vso[` anywhere.
_LOG_COMMAND = re.compile(r"^(\s*:)(:)|(##(?:vso)?)(\[)", re.MULTILINE)
_POWER = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹ᵀ]+")
_IN_ASCII = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹ᵀ·×−", "-0123456789T*x-") | {ord("±"): "+-", ord("…"): "..."}


def without_controls(text: str) -> str:
    """The text, with control characters spelt out. Line breaks and tabs stay."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def printable(text: str) -> str:
    """The text as the terminal can show it. One character that it cannot encode makes pytest escape a whole message."""
    text = _LOG_COMMAND.sub(r"\1\3\\\2\4", without_controls(text))
    encoding = getattr(sys.__stdout__, "encoding", "utf-8")
    if encoding.lower().startswith("utf"):
        return text
    return _POWER.sub(r"^\g<0>", text).translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)

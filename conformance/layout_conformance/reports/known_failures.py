"""A run's failures as entries of `xfail`: few patterns, each of which covers only cases with one fault."""

import glob
import re
from collections.abc import Iterator, Sequence

from ..running.trial.case import id_matches, listed_fault
from .escaping import printable
from .records import Record

_NO_REASON = "TODO: say why, or link to the bug"


def _fault(record: Record) -> str | None:
    if record["outcome"] in ("passed", "skipped"):
        return None
    return listed_fault(record["diagnosis"])


def _entries(records: Sequence[Record]) -> Iterator[tuple[str, Record]]:
    """Of one subject: a pattern, and a failure that it covers."""
    left = [record for record in records if _fault(record)]
    while left:
        pattern = _widest(left[0], records)
        yield pattern, left[0]
        left = [record for record in left if not id_matches(record["id"], pattern)]


def _widest(failure: Record, records: Sequence[Record]) -> str:
    """Each part of its id in turn, from the last, becomes `*` unless that takes in a case with another outcome."""
    others = [record["id"] for record in records if _fault(record) != _fault(failure)]
    own = [glob.escape(part) for part in failure["id"].split("/")[1:]]
    parts = own
    for index in reversed(range(len(parts))):
        wider = [*parts[:index], "*", *parts[index + 1 :]]
        if not any(id_matches(case_id, _pattern(wider)) for case_id in others):
            parts = wider
    is_alone = sum(id_matches(record["id"], _pattern(parts)) for record in records) == 1
    return _pattern(own if is_alone else parts)


def _pattern(parts: Sequence[str]) -> str:
    """One `*` stands for several parts too."""
    return re.sub(r"\*(/\*)+", "*", "/".join(parts))


def xfail_lines(report: Record) -> Iterator[str]:
    """TOML, for each subject that has a failure."""
    for subject in dict.fromkeys(record["subject"] for record in report["cases"]):
        own = {record["id"]: record for record in report["cases"] if record["subject"] == subject}
        if entries := list(_entries(list(own.values()))):
            yield f"# In the table of the subject {_quoted(subject)}:"
            yield "xfail = ["
            for pattern, record in entries:
                values = {"cases": pattern, "fault": _fault(record), "reason": record.get("reason", _NO_REASON)}
                yield f"    {{ {', '.join(f'{key} = {_quoted(value)}' for key, value in values.items())} }},"
            yield "]"


def _quoted(text: object) -> str:
    """A TOML string in which `printable` finds nothing to change."""
    return '"' + "".join(map(_spelt, str(text))).replace("##", "#\\u0023") + '"'


def _spelt(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    if char.isprintable() and printable(char) == char:
        return char
    return f"\\u{ord(char):04X}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08X}"

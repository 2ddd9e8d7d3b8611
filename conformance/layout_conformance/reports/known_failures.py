"""A run's failures as entries of `xfail`: few patterns, each of which covers only cases with one fault."""

import glob
import json
from collections.abc import Iterator, Sequence

from .records import Record

_NO_REASON = "TODO: say why, or link to the bug"


def _fault(record: Record) -> str | None:
    if record["outcome"] in ("passed", "skipped"):
        return None
    return str(record["diagnosis"]["fault"]) if record["diagnosis"] else "error"


def _entries(records: Sequence[Record], depth: int = 1) -> Iterator[tuple[str, Record]]:
    """The records' ids agree in their first `depth` parts, the first of which is the subject."""
    faults = {_fault(record) for record in records}
    parts = records[0]["id"].split("/")
    if faults == {None}:
        return
    if len(records) == 1:
        yield glob.escape("/".join(parts[1:])), records[0]
    elif len(faults) == 1 and depth > 1 and all(record["id"].count("/") >= depth for record in records):
        yield glob.escape("/".join(parts[1:depth])) + "/*", records[0]
    else:
        groups: dict[tuple[str, ...], list[Record]] = {}
        for record in records:
            groups.setdefault(tuple(record["id"].split("/")[: depth + 1]), []).append(record)
        for group in groups.values():
            yield from _entries(group, depth + 1)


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
    return json.dumps(text, ensure_ascii=False)

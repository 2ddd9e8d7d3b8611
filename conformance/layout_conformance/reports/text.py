"""A failure as a short bug report."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..diagnosis.faults import RULES
from .escaping import printable
from .records import BAD_OUTCOMES, Record

_WIDTH = 110
LOG_LINES = 20
_BYTES_SHOWN = 8
_UNNAMED_SHOWN = 3

BIT_MARKS = {"i": "ignored", "m": "moves other elements", "s": "moves them by a wrong amount", "?": "not traced"}


def culprit(record: Record) -> str:
    """The case's subject or, where a right converter feeds a wrong consumer, that one."""
    return str((record["diagnosis"] or {}).get("culprit", record["subject"]))


def headline(record: Record) -> str:
    diagnosis = record["diagnosis"]
    if diagnosis:
        return f"{diagnosis['fault']}: {culprit(record)} {diagnosis['message']}"
    return f"{record['outcome']}: {record['subject']} {record.get('message', '')}"


def failure_text(record: Record) -> str:
    diagnosis = record["diagnosis"] or {}
    rows = [("case", f"{record['id']}: {record['purpose']}")]
    if diagnosis and "message" in record:
        rows.append(("seen", record["message"]))
    if "beyond" in diagnosis:
        rows.append(("also", beyond_text(diagnosis)))
    if call := inputs_text(diagnosis):
        rows.append(("inputs", call))
    if "block_bits" in diagnosis:
        rows.append(("bits", "\n".join(block_bits_lines(diagnosis["block_bits"]))))
    if "block_map" in diagnosis:
        rows.append(("blocks", "\n".join(block_map_lines(diagnosis["block_map"]))))
    if diagnosis.get("rule"):
        rows.append((f"rule {diagnosis['rule']}", RULES[diagnosis["rule"]]))
    if diagnosis.get("fix"):
        rows.append(("fix", diagnosis["fix"].replace("FORMAT", record["format"])))
    if "note" in record:
        rows.append(("note", record["note"]))
    if "log" in record:
        rows.append(("log", "\n".join(record["log"].splitlines()[-LOG_LINES:])))
    if "reproduction" in record:
        rows.append(("saved", record["reproduction"]))
    first, *others = headline(record).split("\n")
    lines = [*wrapped(first), *others, ""]
    for label, text in rows:
        parts = text.splitlines() if "\n" in text else wrapped(text, _WIDTH - 10, "")
        lines += [f"  {'' if index else label:8}{part}".rstrip() for index, part in enumerate(parts)]
    return printable("\n".join(lines))


def wrapped(text: str, width: int = _WIDTH, indent: str = "  ") -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def beyond_text(diagnosis: Record) -> str:
    beyond = diagnosis["beyond"]
    return f"this case {beyond['message']}, which may be a second fault; `xfail` takes it for {beyond['fault']}"


def inputs_text(diagnosis: Record) -> str:
    conditions = diagnosis.get("conditions", {})
    words = {
        "measured_on": "measured on",
        "smallest_failing": "the smallest that fails is",
        "nearest_passing": "the nearest that passes is",
    }
    return "; ".join(f"{text} {conditions[key]}" for key, text in words.items() if conditions.get(key))


def block_bits_lines(block_bits: Record) -> Iterator[str]:
    """The first bytes that have a mark, in each field."""
    marks = {mark for field in block_bits["fields"] for byte in field["bytes"] for mark in byte}
    yield "bit 7 first; " + ", ".join(f"{mark} {text}" for mark, text in BIT_MARKS.items() if mark in marks)
    for field in block_bits["fields"]:
        marked = [index for index, byte in enumerate(field["bytes"]) if byte.strip(".?")]
        if marked:
            first, stop = marked[0], marked[0] + _BYTES_SHOWN
            more = " …" if marked[-1] >= stop else ""
            yield f"{field['name']}[{first}:]  {' '.join(field['bytes'][first:stop])}{more}"


def block_map_lines(block_map: Record) -> list[str]:
    cell = max(len(label) for grid in (block_map["expected"], block_map["found"]) for row in grid for label in row)
    left, right = (
        [" ".join(label.rjust(cell) for label in row) for row in block_map[key]] for key in ("expected", "found")
    )
    width = max(len(left[0]), len("expected")) + 4
    return [
        block_map["caption"],
        *(a.ljust(width) + b for a, b in zip(["expected", *left], ["found", *right], strict=True)),
    ]


def fault_of(record: Record) -> str:
    name: str = record["diagnosis"]["fault"] if record["diagnosis"] else record["outcome"]
    return name


def representatives(records: Iterable[Record], outcomes: Sequence[str] = BAD_OUTCOMES) -> list[Record]:
    """The failures worth printing whole: one for each subject's named fault, and a few that have no name."""
    kept: defaultdict[tuple[str, str], dict[str, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda each: culprit(each) != each["subject"]):  # a subject's own cases first
        if record["outcome"] in outcomes:
            fault = fault_of(record)
            group = kept[culprit(record), fault]
            if len(group) < (_UNNAMED_SHOWN if fault in ("unknown", "error") else 1):
                # Messages that differ only in their numbers say the same thing.
                first_line = headline(record).partition("\n")[0]
                group.setdefault(re.sub(r"\d", "", first_line.replace(record["format"], "")), record)
    return [record for group in kept.values() for record in group.values()]

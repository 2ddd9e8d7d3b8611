"""A failure as a short bug report, and a run as a table."""

import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from contract_fixtures.errors import first_few
from contract_fixtures.suite.ranges import MEASURED_EXPONENTS

from ..diagnosis.faults import RULES
from .escaping import printable
from .records import Record

_WIDTH = 110
_LOG_LINES = 20
_BYTES_SHOWN = 8
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_UNNAMED_SHOWN = 3
_GAPS_SHOWN, _NAMES_SHOWN = 12, 4
_GAP_WORDS = {"unfitted": "could not be fitted", "no-subject": "promised by an interface, with no subject"}

BIT_MARKS = {"i": "ignored", "m": "moves other elements", "s": "moves them by a wrong amount", "?": "not traced"}

# For each outcome of a run, the words that follow "the layout contract".
VERDICTS = {"holds": "holds", "violation": "is violated", "incomplete": "could not be checked in full"}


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
        rows.append(("log", "\n".join(record["log"].splitlines()[-_LOG_LINES:])))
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


def advice_lines(report: Record) -> Iterator[str]:
    for each in report["advice"]:
        keys = " and ".join(f'`{key} = "{value}"`' for key, value in each["keys"].items())
        yield (
            f"{each['subject']} {', and '.join(each['roundings'])}. If that is meant, declare {keys}, under which all "
            f"its failures go. A pass then no longer rules out {', or '.join(each['hides'])}."
        )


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


def representatives(records: Iterable[Record], outcomes: Sequence[str] = ("failed", "error")) -> list[Record]:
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


def _fault_and_culprit(record: Record) -> str:
    return fault_of(record) if culprit(record) == record["subject"] else f"{fault_of(record)} in {culprit(record)}"


def cell_text(records: Sequence[Record]) -> str:
    """One subject and format: "ok", or what went wrong in how many of its cases."""
    outcomes = Counter(record["outcome"] for record in records)
    if bad := [record for record in records if record["outcome"] in ("failed", "error")]:
        faults = map(_fault_and_culprit, bad)
        names = [name for name, _ in Counter(faults).most_common()]
        return f"{', '.join(names)} ({len(bad)}/{len(records)})"
    others = "".join(f", {count} {outcome}" for outcome, count in outcomes.items() if outcome != "passed")
    return f"ok ({outcomes['passed']}{others})" if outcomes["passed"] else others[2:] or "-"


def _was_called(record: Record, subject: str) -> bool:
    return bool(record["subject"] == subject and record["outcome"] != "skipped")


def range_lines(report: Record) -> Iterator[str]:
    """A line for each kernel and measured range."""
    for subject, ranges in report["activation_ranges"].items():
        formats = defaultdict(list)
        for format, ends in ranges.items():
            formats[tuple(round(math.log2(end)) for end in ends)].append(format)
        for exponents, names in formats.items():
            lowest, highest = (f"2{str(exponent).translate(_SUPERSCRIPTS)}" for exponent in exponents)
            is_all = exponents == (MEASURED_EXPONENTS[0], MEASURED_EXPONENTS[-1])
            line = f"{subject}: activations right from {lowest} to {highest}"
            if is_all:
                line += ", all that were tried"
            is_for_all = all(each["format"] in names for each in report["cases"] if _was_called(each, subject))
            yield line if is_for_all else f"{line} ({', '.join(names)})"


def revision_line(report: Record) -> str:
    if report["newer_cases"] is None:
        return f"suite revision {report['suite']}, the newest"
    return f"suite revision {report['suite']}, pinned: {report['newer_cases'] or 'no'} newer cases were left out"


def not_checked_lines(report: Record) -> Iterator[str]:
    for gap in report["not_checked"][:_GAPS_SHOWN]:
        what, reason = gap["what"], gap["reason"].strip().rpartition("\n")[2]
        why = f"{len(what)} {_GAP_WORDS.get(gap['why'], gap['why'])}" + (f" ({reason})" if reason else "")
        yield f"not checked: {why}: {'; '.join(first_few(what, _NAMES_SHOWN))}"
    if len(report["not_checked"]) > _GAPS_SHOWN:
        yield "not checked: more, which a JSON report lists"


def left_out_lines(report: Record) -> Iterator[str]:
    for each in report["left_out"]:
        ids = each["what"]
        what = f"{len(ids)} case{'s' if len(ids) > 1 else ''}"
        if each["part"] == "diagnosis":
            what = f"the rest of the diagnosis of {what}"
        yield f"left out by `{each['why']}`: {what}: {'; '.join(first_few(ids, _NAMES_SHOWN))}"


def summary_table(report: Record) -> list[list[str]]:
    """A row for each format, under one with the subjects' names. It is empty if no case ran."""
    cells = defaultdict(list)
    for record in report["cases"]:
        cells[record["format"], record["subject"]].append(record)
    formats, subjects = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    rows = [[format, *(cell_text(cells[format, name]) for name in subjects)] for format in formats]
    return [["", *subjects], *rows] if rows else []


def summary_lines(report: Record) -> Iterator[str]:
    table = summary_table(report)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    yield from closing_lines(report)


def closing_lines(report: Record) -> Iterator[str]:
    """What follows the table. The last line is the outcome."""
    yield from range_lines(report)
    yield from (part for line in advice_lines(report) for part in wrapped(line))
    engine = f", {report['engine']['name']} {report['engine']['version']}" if report["engine"] else ""
    ran = f"ran {len(report['cases'])} of {report['collected']} cases"
    yield f"config {report['config']}"
    yield f"contract {report['contract']}{engine}, level {report['level']}: {ran}"
    yield revision_line(report)
    yield from left_out_lines(report)
    yield from not_checked_lines(report)
    yield from (f"note: {message}" for message in report["notes"])
    yield from (f"warning: {message}" for message in report["warnings"])
    yield from (f"error: {message}" for message in report["errors"])
    known = sum(record["outcome"] == "xfailed" for record in report["cases"])
    excuse = f", but for {known} known failures" if known and report["outcome"] == "holds" else ""
    yield f"{report['outcome']}: the layout contract {VERDICTS[report['outcome']]}{excuse}"

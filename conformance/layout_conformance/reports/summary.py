"""A run as a table and a few closing lines: at full length for the reports, and short for a terminal."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from contract_fixtures.errors import first_few, listed
from contract_fixtures.suite.ranges import MEASURED_EXPONENTS

from .records import BAD_OUTCOMES, Record
from .text import culprit, fault_of, wrapped

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_GAP_WORDS = {"unfitted": "could not be fitted", "no-subject": "promised by an interface, with no subject"}
_GAPS_SHOWN = 12
_NAMES_SHOWN = 4
_COLUMN_GAP = "   "
# What a short summary has room for.
_SHORT_NAMES = 2
_SHORT_LINES = 4  # of one kind
_SHORT_TABLE_FORMATS = 12

# For each outcome of a run, the words that follow "the layout contract".
VERDICTS = {"holds": "holds", "violation": "is violated", "incomplete": "could not be checked in full"}


def summary_lines(report: Record, width: int = 80, is_short: bool = True) -> Iterator[str]:
    """For a terminal. A line that is wider than it comes with line breaks."""
    table = summary_table(report)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [_COLUMN_GAP.join(map(str.ljust, row, widths)).rstrip() for row in table]
    is_too_wide = any(len(line) > width for line in lines)
    is_too_long = is_short and len(table[1:]) > _SHORT_TABLE_FORMATS
    yield from _subject_lines(report, width, is_short) if is_too_wide or is_too_long else lines
    yield from closing_lines(report, width, is_short)


def summary_table(report: Record) -> list[list[str]]:
    """A row for each format, under one with the subjects' names. It is empty if no case ran."""
    cells = defaultdict(list)
    for record in report["cases"]:
        cells[record["format"], record["subject"]].append(record)
    formats, subjects = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    rows = [[format, *(cell_text(cells[format, name]) for name in subjects)] for format in formats]
    return [["", *subjects], *rows] if rows else []


def _fault_and_culprit(record: Record) -> str:
    return fault_of(record) if culprit(record) == record["subject"] else f"{fault_of(record)} in {culprit(record)}"


def _faults(records: Sequence[Record]) -> Counter[str]:
    return Counter(_fault_and_culprit(record) for record in records if record["outcome"] in BAD_OUTCOMES)


def cell_text(records: Sequence[Record]) -> str:
    """Some cases of one subject: "ok", or what went wrong in how many of them."""
    if faults := _faults(records):
        names = ", ".join(name for name, _ in faults.most_common())
        return f"{names} ({faults.total()}/{len(records)})"
    outcomes = Counter(record["outcome"] for record in records)
    others = "".join(f", {count} {outcome}" for outcome, count in outcomes.items() if outcome != "passed")
    return f"ok ({outcomes['passed']}{others})" if outcomes["passed"] else others[2:] or "-"


def _subject_lines(report: Record, width: int, is_short: bool) -> Iterator[str]:
    """In place of the table: for each subject, a line for the formats that fared alike."""
    subjects: defaultdict[str, defaultdict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in report["cases"]:
        subjects[record["subject"]][record["format"]].append(record)
    column = max((len(name) for name in subjects if len(name) < width // 2), default=0)
    for name, by_format in subjects.items():
        label = name
        if len(name) > column:
            yield name
            label = ""
        for formats in _alike(by_format):
            records = [record for format in formats for record in by_format[format]]
            names = ", ".join(formats)
            if is_short and len(formats) > _NAMES_SHOWN:
                names = listed(formats, _NAMES_SHOWN) if _faults(records) else f"{len(formats)} formats"
            for line in wrapped(f"{cell_text(records)}: {names}", width - column - len(_COLUMN_GAP)):
                yield f"{label:{column}}{_COLUMN_GAP}{line}"
                label = ""


def _alike(by_format: dict[str, list[Record]]) -> Iterable[list[str]]:
    """The formats in groups: those with the same faults or, if they have none, the same outcomes."""
    groups = defaultdict(list)
    for format, records in by_format.items():
        kinds = frozenset(_faults(records) or (record["outcome"] for record in records))
        groups[kinds].append(format)
    return groups.values()


def closing_lines(report: Record, width: int = 110, is_short: bool = False) -> Iterator[str]:
    """What follows the table. The last line is the outcome."""

    def fitted(lines: Iterable[str], may_cut: bool = is_short) -> list[str]:
        lines = list(lines)
        if may_cut and len(lines) > _SHORT_LINES:
            lines[_SHORT_LINES - 1 :] = [f"and {len(lines) - _SHORT_LINES + 1} more such lines (see -vv)"]
        return ["\n".join(wrapped(line, width)) for line in lines]

    engine = f", {report['engine']['name']} {report['engine']['version']}" if report["engine"] else ""
    ran = f"ran {len(report['cases'])} of {report['collected']} cases"
    known = sum(record["outcome"] == "xfailed" for record in report["cases"])
    excuse = f", but for {known} known failures" if known and report["outcome"] == "holds" else ""
    in_config = f"{report['config']}: "  # which has a line of its own
    yield from fitted(range_lines(report, is_short))
    yield from fitted(advice_lines(report), may_cut=False)
    yield f"config {report['config']}"  # never broken, so that it can be copied
    yield from fitted([f"contract {report['contract']}{engine}, level {report['level']}: {ran}", revision_line(report)])
    yield from fitted(left_out_of_all_lines(report, is_short))
    yield from fitted(left_out_lines(report, is_short))
    yield from fitted(not_checked_lines(report, is_short))
    yield from fitted(f"note: {message}" for message in report["notes"])
    yield from fitted(f"warning: {message.removeprefix(in_config)}" for message in report["warnings"])
    yield from fitted((f"error: {message.removeprefix(in_config)}" for message in report["errors"]), may_cut=False)
    yield f"{report['outcome']}: the layout contract {VERDICTS[report['outcome']]}{excuse}"


def _subjects_text(names: Sequence[str], is_short: bool) -> str:
    return listed(names, _SHORT_NAMES if is_short else len(names))


def _cases_text(ids: Sequence[str], is_short: bool) -> str:
    return "; ".join(first_few(ids, _SHORT_NAMES if is_short else _NAMES_SHOWN))


def _was_called(record: Record, subject: str) -> bool:
    return bool(record["subject"] == subject and record["outcome"] != "skipped")


def range_lines(report: Record, is_short: bool = False) -> Iterator[str]:
    """A line for each measured range, with the kernels that have it."""
    kernels = defaultdict(list)
    for subject, ranges in report["activation_ranges"].items():
        formats = defaultdict(list)
        for format, ends in ranges.items():
            formats[tuple(round(math.log2(end)) for end in ends)].append(format)
        for exponents, names in formats.items():
            lowest, highest = (f"2{str(exponent).translate(_SUPERSCRIPTS)}" for exponent in exponents)
            text = f"activations right from {lowest} to {highest}"
            if exponents == (MEASURED_EXPONENTS[0], MEASURED_EXPONENTS[-1]):
                text += ", all that were tried"
            if not all(record["format"] in names for record in report["cases"] if _was_called(record, subject)):
                text += f" ({', '.join(names)})"
            kernels[text].append(subject)
    return (f"{_subjects_text(subjects, is_short)}: {text}" for text, subjects in kernels.items())


def advice_lines(report: Record) -> Iterator[str]:
    for each in report["advice"]:
        keys = " and ".join(f'`{key} = "{value}"`' for key, value in each["keys"].items())
        yield (
            f"{each['subject']} {', and '.join(each['roundings'])}. If that is meant, declare {keys}, under which all "
            f"its failures go. A pass then no longer rules out {', or '.join(each['hides'])}."
        )


def revision_line(report: Record) -> str:
    if report["newer_cases"] is None:
        return f"suite revision {report['suite']}, the newest"
    return f"suite revision {report['suite']}, pinned: {report['newer_cases'] or 'no'} newer cases were left out"


def not_checked_lines(report: Record, is_short: bool = False) -> Iterator[str]:
    gaps: defaultdict[tuple[str, int | None], list[str]] = defaultdict(list)
    for number, gap in enumerate(report["not_checked"]):
        reason = gap["reason"].strip().rpartition("\n")[2]
        why = _GAP_WORDS.get(gap["why"], gap["why"]) + (f" ({reason})" if reason else "")
        gaps[why, None if is_short else number] += gap["what"]
    for (why, _), what in list(gaps.items())[:_GAPS_SHOWN]:
        yield f"not checked: {len(what)} {why}: {_cases_text(what, is_short)}"
    if len(gaps) > _GAPS_SHOWN:
        yield "not checked: more, which a JSON report lists"


def left_out_lines(report: Record, is_short: bool = False) -> Iterator[str]:
    groups = defaultdict(list)
    for entry in report["left_out"]:
        groups[entry["why"], entry["part"], None if is_short else entry["subject"]].append(entry)
    for (why, part, _), entries in groups.items():
        ids = [name for entry in entries for name in entry["what"]]
        what = f"{len(ids)} case{'s' if len(ids) > 1 else ''}"
        if len(entries) > 1:
            what += f" of {len(entries)} subjects"
        if part == "diagnosis":
            what = f"the rest of the diagnosis of {what}"
        yield f"left out by `{why}`: {what}: {_cases_text(ids, is_short)}"


def left_out_of_all_lines(report: Record, is_short: bool = False) -> Iterator[str]:
    subjects = defaultdict(list)
    for subject, families in report["left_out_of_all"].items():
        text = "; ".join(f"{family} with {', '.join(words)}" for family, words in families.items())
        if is_short and len(families) > _SHORT_NAMES:
            words = sorted({word for own in families.values() for word in own}, key=_sizes_first)
            text = f"{' '.join(words)}, each in some of {len(families)} families (see -vv)"
        subjects[text].append(subject)
    for text, names in subjects.items():
        yield f'left out by `formats = "all"` for {_subjects_text(names, is_short)}: {text}'


def _sizes_first(word: str) -> tuple[bool, str, int]:
    """The key that puts G32 before G128, and both before a suffix such as ACT."""
    size = re.fullmatch("([BGR])([0-9]+)", word)
    return (False, size[1], int(size[2])) if size else (True, word, 0)

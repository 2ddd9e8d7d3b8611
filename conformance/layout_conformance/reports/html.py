"""A run as one self-contained page."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..diagnosis.faults import FAULTS, RULES
from .pages import template
from .records import BAD_OUTCOMES, OUTCOMES_WORST_FIRST, Record
from .summary import (
    VERDICTS,
    advice_lines,
    cell_text,
    left_out_lines,
    left_out_of_all_lines,
    not_checked_lines,
    range_lines,
    revision_line,
)
from .text import BIT_MARKS, LOG_LINES, beyond_text, culprit, fault_of, inputs_text, representatives

# However many cases fail, the page stays small. The JSON report has them all.
_SECTIONS_SHOWN = 40
_CASES_LISTED = 12


# The upper end of each shade of a heat map, in multiples of the bound. The last shade has none.
_SHADES = (1, 10, 1e3, 1e5)
_SHADE_LABELS = ("within the bound", "up to 10 times the bound", "1,000 times", "100,000 times", "more, or not finite")

_CLASS_OF_MARK = {".": "right", "i": "ignored", "m": "misplaced", "s": "stepped", "?": "untraced"}


@dataclass(frozen=True)
class _Section:
    """One failure in full, and the cases in which its subject has the same fault."""

    anchor: str
    record: Record
    alike: list[Record]


@dataclass(frozen=True)
class _Cell:
    text: str
    outcome: str
    anchor: str | None


def render_html(report: Record) -> str:
    cases = report["cases"]
    bad = _grouped((record for record in cases if record["outcome"] in BAD_OUTCOMES), "culprit", "fault")
    chosen = representatives(cases)
    sections = [
        _Section(f"fault-{number}", record, bad[culprit(record), fault_of(record)])
        for number, record in enumerate(chosen[:_SECTIONS_SHOWN], 1)
    ]
    anchors = {(culprit(each.record), fault_of(each.record)): each.anchor for each in reversed(sections)}
    return template("report.html").render(
        report=report,
        outcomes=Counter(record["outcome"] for record in cases),
        verdict=VERDICTS[report["outcome"]],
        not_checked=[*left_out_of_all_lines(report), *left_out_lines(report), *not_checked_lines(report)],
        subjects=list(dict.fromkeys(record["subject"] for record in cases)),
        formats=list(dict.fromkeys(record["format"] for record in cases)),
        cells={key: _cell(records, anchors) for key, records in _grouped(cases, "subject", "format").items()},
        sections=sections,
        sections_hidden=len(chosen) - len(sections),
        excused=_grouped((record for record in cases if record["outcome"] == "xfailed"), "subject", "reason"),
        revision=revision_line(report),
        ranges=list(range_lines(report)),
        advice=list(advice_lines(report)),
        bit_marks=BIT_MARKS,
        beyond_text=beyond_text,
        inputs_text=inputs_text,
        fault_of=fault_of,
        culprit=culprit,
        strokes=_strokes,
        shades=_shades,
        bit_classes=_bit_classes,
        class_of_mark=_CLASS_OF_MARK,
        faults=FAULTS,
        rules=RULES,
        shade_labels=_SHADE_LABELS,
        cases_listed=_CASES_LISTED,
        log_lines=LOG_LINES,
    )


def _grouped(records: Iterable[Record], *keys: str) -> dict[tuple[str, ...], list[Record]]:
    groups = defaultdict(list)
    for record in records:
        known = {**record, "fault": fault_of(record), "culprit": culprit(record)}
        groups[tuple(known.get(key, "") for key in keys)].append(record)
    return dict(groups)


def _cell(records: Sequence[Record], anchors: dict[tuple[str, str], str]) -> _Cell:
    first = min(records, key=lambda record: OUTCOMES_WORST_FIRST.index(record["outcome"]))
    worst = first["outcome"]
    anchor = anchors.get((culprit(first), fault_of(first))) if worst in BAD_OUTCOMES else None
    return _Cell(cell_text(records), worst, anchor)


def _shades(cells: Sequence[Sequence[float]]) -> list[list[str]]:
    return [[f"shade{bisect_left(_SHADES, share)}" for share in shares] for shares in cells]


def _bit_classes(bytes_: Sequence[str]) -> list[list[str]]:
    """A row for each bit, from bit 7."""
    return [[_CLASS_OF_MARK[mark] for mark in marks] for marks in zip(*bytes_, strict=True)]


def _strokes(grid: Sequence[Sequence[str]]) -> dict[str, list[tuple[int, int, int]]]:
    """For each class, its runs of cells as (column, row, length): far fewer bytes than an element for each cell."""
    runs = defaultdict(list)
    for row, classes in enumerate(grid):
        column = 0
        for name, run in groupby(classes):
            length = len(list(run))
            runs[name].append((column, row, length))
            column += length
    return dict(sorted(runs.items()))

"""A comparison as one self-contained page, with a map of layers by tensors."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from ...reports.pages import template
from .findings import Status
from .report import OUTCOMES, Report, Row, groups, summary_lines

_SHADES = (0.001, 0.02, 0.12, 0.3)  # the upper end of each but the last, as a relative error
_SHADE_LABELS = ("up to 0.1%", "2%", "12%", "30%", "more")
_MOST_COLUMNS, _MOST_LISTED = 40, 200


@dataclass(frozen=True)
class _MapCell:
    style: str
    text: str
    title: str
    anchor: int | None


def render_page(report: Report) -> str:
    found = groups(report)
    anchors = {id(row): number for number, rows in enumerate(found) for row in rows}
    by_place: dict[tuple[int | None, str], list[Row]] = defaultdict(list)
    for row in report["tensors"]:
        by_place[row["layer"], row["kind"]].append(row)
    cells = {place: _cell(rows, anchors) for place, rows in by_place.items()}
    kinds = list(dict.fromkeys(kind for layer, kind in cells if layer is not None))
    return template("compare.html").render(
        report=report,
        is_inspection="inspect_version" in report,
        summary=list(summary_lines(report)),
        groups=found,
        cells=cells,
        layers=sorted({layer for layer, _ in cells if layer is not None}),
        kinds=kinds[:_MOST_COLUMNS],
        kinds_hidden=len(kinds[_MOST_COLUMNS:]),
        others=[kind for layer, kind in cells if layer is None][:_MOST_LISTED],
        shade_labels=_SHADE_LABELS,
        most_listed=_MOST_LISTED,
    )


def _cell(rows: list[Row], anchors: dict[int, int]) -> _MapCell:
    """Of several experts, it shows the worst."""
    row = min(rows, key=lambda each: (list(OUTCOMES).index(each["status"]), -(each["error"] or 0)))
    error, side = row["error"], row["converted"] or row["source"]
    text = "–" if error is None else f"{100 * error:.1f}" if error < 0.9995 else f"{min(100 * error, 999):.0f}"
    title = f"{row['label']} ({side['type']}): {row['message'] or 'it holds'}"
    if row["status"] != Status.HOLDS:
        return _MapCell(row["status"], text, title, anchors[id(row)])
    return _MapCell("absent" if error is None else f"shade{bisect_left(_SHADES, error)}", text, title, None)

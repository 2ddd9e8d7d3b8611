"""A comparison as data, which schemas/compare.schema.json describes, and as a few lines of text."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .intent import Intent
from .judging import Judgement
from .names import layer_of, without_layer
from .pairing import BY_VALUE
from .parts import FAULT, HOLDS, UNJUDGED, Outcome, Part

REPORT_VERSION = 1
OUTCOMES = {FAULT: "violation", UNJUDGED: "incomplete", HOLDS: "holds"}  # the worst first
Report = dict[str, Any]
Row = dict[str, Any]

_GROUPS_SHOWN, _TENSORS_SHOWN = 12, 3


def make_report(intent: Intent, judgement: Judgement, is_sample: bool) -> Report:
    outcomes = judgement.outcomes
    rows = sorted(map(_row, outcomes), key=lambda row: _natural(row["label"]))
    counts = Counter(row["status"] for row in rows)
    compared = [each for each in outcomes if each.rows_read]
    outcome = next(OUTCOMES[status] for status in OUTCOMES if counts[status])
    return {
        "compare_version": REPORT_VERSION,
        "source": str(intent.source.path),
        "converted": str(intent.converted.path),
        "architecture": intent.name,
        "is_intent_known": intent.is_known,
        "outcome": OUTCOMES[UNJUDGED] if outcome == OUTCOMES[HOLDS] and not compared else outcome,
        "counts": {status: counts[status] for status in OUTCOMES},
        "is_calibrated": judgement.is_calibrated,
        "is_sample": is_sample,
        "values": sum(math.prod(each.part.shape) for each in compared),
        "values_read": sum(each.rows_read * each.part.shape[1] for each in compared),
        "tensors": rows,
    }


def _natural(text: str) -> list[str]:
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", text)]


def _side(part: Part | None) -> Row | None:
    if part is None:
        return None
    shape = list(part.shape[1:] if part.is_vector else part.shape) if part.values else None
    return {"name": part.name, "type": part.type, "shape": shape, "expert": part.expert, "piece": part.piece or None}


def _number(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and value < 1e30 else None


def _row(outcome: Outcome) -> Row:
    return {
        "label": outcome.part.label,
        "layer": layer_of(outcome.name),
        "kind": without_layer(outcome.name),
        "source": _side(outcome.source),
        "converted": _side(outcome.converted),
        "paired_by": outcome.paired_by,
        "status": outcome.finding.status,
        "relation": outcome.finding.relation,
        "expected": outcome.expected,
        "message": outcome.finding.message,
        "detail": outcome.finding.detail,
        "error": _number(outcome.error),
        "excess": _number(outcome.excess),
        "rows_read": outcome.rows_read,
    }


def groups(report: Report) -> list[list[Row]]:
    """Like findings together, the worst first."""
    grouped = defaultdict(list)
    for row in report["tensors"]:
        if row["message"]:
            grouped[row["status"], row["relation"], row["message"]].append(row)
    return sorted(grouped.values(), key=lambda rows: list(OUTCOMES).index(rows[0]["status"]))


def _counted(count: int) -> str:
    return f"{count:,} tensor{'' if count == 1 else 's'}"


def _members(rows: Sequence[Row], is_verbose: bool) -> list[str]:
    """Tensors that differ only in their layer share a line, unless each has something of its own to say."""
    alike = defaultdict(list)
    for row in rows:
        alike[row["label"] if is_verbose else without_layer(row["label"]), row["detail"]].append(row)
    lines = [
        (f"{name} in {len(same)} layers" if len(same) > 1 else same[0]["label"]) + (f": {detail}" if detail else "")
        for (name, detail), same in alike.items()
    ]
    hidden = 0 if is_verbose else sum(map(len, list(alike.values())[_TENSORS_SHOWN:]))
    return [*lines[:_TENSORS_SHOWN], f"and {hidden:,} more"] if hidden else lines


def text_lines(report: Report, is_verbose: bool) -> Iterator[str]:
    found = groups(report)
    shown = found if is_verbose else found[:_GROUPS_SHOWN]
    for rows in shown:
        status, relation, message = (rows[0][key] for key in ("status", "relation", "message"))
        yield f"{'note' if status == HOLDS else status} [{relation}]: {message}"
        yield from (f"    {line}" for line in _members(rows, is_verbose))
    if len(shown) < len(found):
        yield f"and {len(found) - len(shown)} more kinds of finding; --verbose lists them"
    for row in report["tensors"] if is_verbose else ():
        if not row["message"]:
            yield f"holds [{row['relation']}]: {row['label']} ({row['converted']['type']}, error {row['error']})"
    yield from summary_lines(report)


def summary_lines(report: Report) -> Iterator[str]:
    counts, rows = report["counts"], report["tensors"]
    compared = [row for row in rows if row["status"] == HOLDS and row["rows_read"]]
    parts = [f"{_counted(counts[FAULT])} wrong"] if counts[FAULT] else []
    parts += [f"{_counted(counts[UNJUDGED])} not judged"] if counts[UNJUDGED] else []
    held = f"{_counted(len(compared))} within rounding"
    meant = Counter(row["relation"] for row in compared if row["expected"] != "same" and not row["message"])
    if meant:
        held += f" ({', '.join(f'{count:,} {relation}' for relation, count in meant.items())}, as meant)"
    yield f"{report['outcome']}: {', '.join([*parts, held])}"
    if worst := max(compared, key=lambda row: row["error"] or 0, default=None):
        where = f"{worst['label']} ({worst['converted']['type']})"
        yield f"The largest error within rounding is {worst['error'] or 0:.2%}, in {where}."
    if by_value := sum(row["paired_by"] == BY_VALUE for row in rows):
        yield f"Names did not pair {_counted(by_value)}, so values did. Nothing shows that those names are right."
    if report["is_calibrated"]:
        yield "The quantizer was calibrated, so the limits are wider, and a slightly wrong block may be unseen."
    if report["is_sample"]:
        unread = report["values"] - report["values_read"]
        yield f"--sample did not read {unread:,} of {report['values']:,} values, so a wrong row or block may be unseen."
    if not report["is_intent_known"]:
        yield "The architecture is not in the kit's table, so a change that it needs may be lacking."
    if any(row["status"] == UNJUDGED for row in rows):
        yield "To say what is meant, use --expect PATTERN=RELATION, as in '*.attn_q.*=permuted' or 'mtp.*=ignored'."

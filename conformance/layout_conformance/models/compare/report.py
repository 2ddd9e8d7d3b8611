"""A comparison as data, which schemas/compare.schema.json describes, and as a few lines of text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from contract_fixtures.errors import first_few, listed

from .checks import KeyCheck, KeyChecks, shown
from .findings import Finding, Status
from .judging import Judgement
from .limits import Method
from .model import Model
from .names import layer_of, own_key, without_layer
from .pairs import Outcome
from .parts import TensorPart
from .steps import spelling

REPORT_VERSION = 1
OUTCOMES = {Status.FAULT: "violation", Status.UNJUDGED: "incomplete", Status.HOLDS: "holds"}  # the worst first
Report = dict[str, Any]
Row = dict[str, Any]

_GROUPS_SHOWN = 12
_TENSORS_SHOWN = 3
_FILES_SHOWN = 4
_KEYS_SHOWN = 20
_PLACES_SHOWN = 64
_METHOD_WORDS = {
    Method.WEIGHTED: "had an importance matrix, so a scale that fits its block badly may be unseen.",
    Method.CLIPPED: "may clip, as AWQ does, so a wrong value at the end of its group's range may be unseen.",
    Method.COMPENSATED: "moves errors about, as GPTQ does, so a few wrong values may be unseen.",
}


def make_report(judgements: Sequence[Judgement], checks: KeyChecks, is_sample: bool) -> Report:
    intents = [judgement.intent for judgement in judgements]
    outcomes = _merged(judgements)
    rows = sorted(map(_row, outcomes), key=lambda row: _natural(row["label"]))
    counts = Counter(row["status"] for row in rows)
    compared = [(each.part, each.reading) for each in outcomes if each.reading]
    is_known = all(intent.is_known for intent in intents)
    status = _worst(rows, checks)
    if status == Status.HOLDS and not (compared and is_known):
        status = Status.UNJUDGED
    method = next((intent.method for intent in intents if intent.method != Method.NEAREST), Method.NEAREST)
    return {
        "compare_version": REPORT_VERSION,
        "source": str(intents[0].source.path),
        "converted": str(intents[0].converted.path),
        "source_files": _files([intents[0].source]),
        "converted_files": _files([intent.converted for intent in intents]),
        "architecture": intents[0].architecture,
        "recipes": [f"{recipe.target}.{recipe.name}" for intent in intents if (recipe := intent.own_recipe)],
        "is_intent_known": is_known,
        "outcome": OUTCOMES[status],
        "counts": {status: counts[status] for status in Status},
        "method": method,
        "is_calibrated": method != Method.NEAREST,
        "is_sample": is_sample,
        "values": sum(part.size for part, _ in compared),
        "values_read": sum(reading.rows_read * part.shape[1] for part, reading in compared),
        "tensors": rows,
        **_of_keys(checks),
    }


def make_inspection(model: Model, found: Sequence[tuple[TensorPart, Finding]], checks: KeyChecks) -> Report:
    rows = [_row(Outcome(own_key(part.name)[0], None, part, finding)) for part, finding in found]
    counts = Counter(row["status"] for row in rows)
    return {
        "inspect_version": REPORT_VERSION,
        "model": str(model.path),
        "files": _files([model]),
        "architecture": model.checkpoint.architecture or next(iter(model.model_types), None),
        "outcome": OUTCOMES[_worst(rows, checks)],
        "counts": {status: counts[status] for status in Status},
        "tensors": sorted(rows, key=lambda row: _natural(row["label"])),
        **_of_keys(checks),
    }


def _worst(rows: Sequence[Row], checks: KeyChecks) -> Status:
    found = {row["status"] for row in rows} | {check.finding.status for check in checks.made}
    return next(status for status in Status if status in found)


def _of_keys(checks: KeyChecks) -> Report:
    """A key that was checked in several ways has a row for each thing that was found, or else one."""
    with_findings = {check.key for check in checks.made if check.finding.message}
    plain = {check.key: check for check in reversed(checks.made) if check.key not in with_findings}
    kept = [check for check in checks.made if check.finding.message or plain.get(check.key) is check]
    return {"settings": list(map(_key_row, kept)), "not_checked": list(dict.fromkeys(checks.not_made))}


def _key_row(check: KeyCheck) -> Row:
    """JSON has no infinities, so a value that holds one is given as text."""
    finding = check.finding
    values = json.loads(json.dumps({"found": check.found, "meant": check.meant}), parse_constant=str)
    words = {"status": finding.status, "relation": finding.relation, "message": finding.message}
    return {"label": check.key, **words, "detail": finding.detail, **values}


def _files(models: Sequence[Model]) -> list[str]:
    return [str(path) for model in models for path in model.files]


def _merged(judgements: Sequence[Judgement]) -> list[Outcome]:
    """Returns all the outcomes, without one file's note that it lacks a tensor of which another has more to say."""
    outcomes = [outcome for judgement in judgements for outcome in judgement.outcomes]
    absent = {outcome for outcome in outcomes if not outcome.converted and outcome.finding.status == Status.HOLDS}
    judged = {outcome.source.name for outcome in outcomes if outcome.source and outcome not in absent}
    notes = {outcome.part.label: outcome for outcome in reversed(outcomes) if outcome in absent}
    kept = [outcome for outcome in notes.values() if outcome.part.name not in judged]
    return [outcome for outcome in outcomes if outcome not in absent] + kept


def _natural(text: str) -> list[str]:
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", text)]


def _side(part: TensorPart | None) -> Row | None:
    if part is None:
        return None
    shape = list(part.dims) if part.view else None
    return {"name": part.name, "type": part.type, "shape": shape, "expert": part.expert, "piece": part.piece or None}


def _number(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and abs(value) < 1e30 else None


def _row(outcome: Outcome) -> Row:
    finding = outcome.finding
    pair = outcome.pair
    reading = outcome.reading
    return {
        "label": outcome.part.label,
        "layer": layer_of(outcome.name),
        "kind": without_layer(outcome.name),
        "source": _side(outcome.source),
        "converted": _side(outcome.converted),
        "paired_by": pair and pair.paired_by,
        "status": finding.status,
        "relation": finding.relation,
        "expected": pair and spelling(pair.cuts + pair.steps),
        "message": finding.message,
        "detail": finding.detail,
        "wrong_rows": list(finding.rows[:_PLACES_SHOWN]),
        "wrong_columns": list(finding.columns[:_PLACES_SHOWN]),
        "other": finding.other,
        "amount": _number(finding.amount),
        "error": _number(reading.error) if reading else None,
        "excess": _number(reading.excess) if reading else None,
        "rows_read": reading.rows_read if reading else 0,
    }


def groups(report: Report) -> list[list[Row]]:
    """Like findings together, the worst first."""
    grouped = defaultdict(list)
    for row in (*report["settings"], *report["tensors"]):
        if row["message"]:
            grouped[row["status"], row["relation"], row["message"]].append(row)
    return sorted(grouped.values(), key=lambda rows: list(OUTCOMES).index(rows[0]["status"]))


def _counted(count: int, thing: str = "tensor") -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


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
    kinds = found if is_verbose else found[:_GROUPS_SHOWN]
    for rows in kinds:
        status, relation, message = (rows[0][key] for key in ("status", "relation", "message"))
        yield f"{'note' if status == Status.HOLDS else status} [{relation}]: {message}"
        yield from (f"    {line}" for line in _members(rows, is_verbose))
    if len(kinds) < len(found):
        yield f"and {len(found) - len(kinds)} more kinds of finding; --verbose lists them"
    for row in report["tensors"] if is_verbose else ():
        if not row["message"]:
            error = "" if row["error"] is None else f", error {row['error']}"
            yield f"holds [{row['relation']}]: {row['label']} ({row['converted']['type']}{error})"
    for row in report["settings"] if is_verbose else ():
        if not row["message"]:
            yield f"holds: {row['label']}" + ("" if row["found"] is None else f" ({shown(row['found'])})")
    yield from summary_lines(report)


def summary_lines(report: Report) -> Iterator[str]:
    parts = []
    for status, word in ((Status.FAULT, "wrong"), (Status.UNJUDGED, "not judged")):
        for rows, thing in ((report["tensors"], "tensor"), (report["settings"], "key")):
            count = sum(row["status"] == status for row in rows)
            parts += [f"{_counted(count, thing)} {word}"] if count else []
    if "inspect_version" in report:
        sound = sum(row["status"] == Status.HOLDS and not row["message"] for row in report["tensors"])
        yield f"{report['outcome']}: {', '.join([*parts, f'{_counted(sound)} sound'])}"
        yield f"Read {_named(report['files'])}. Values that are finite but wrong can be seen only by `compare`."
        yield from _key_lines(report)
    else:
        yield from _comparison_lines(report, parts)


def _key_lines(report: Report) -> Iterator[str]:
    held = [row["label"] for row in report["settings"] if not row["message"]]
    of_tokenizer = [key.rpartition(".")[2] for key in held if key.startswith("tokenizer.")]
    others = [key.removeprefix(f"{report['architecture']}.") for key in held if not key.startswith("tokenizer.")]
    for title, keys in (("Settings that hold", others), ("Of the tokenizer", of_tokenizer)):
        if keys:
            yield f"{title}: {listed(keys, _KEYS_SHOWN)}."
    if unchecked := report["not_checked"]:
        yield f"Not checked: {'; '.join(first_few(unchecked, _KEYS_SHOWN))}."
    if any(row["status"] != Status.HOLDS for row in report["settings"]):
        yield "To allow a key that is as you mean it to be, use --expect KEY=ignored."


def _comparison_lines(report: Report, parts: list[str]) -> Iterator[str]:
    rows = report["tensors"]
    compared = [row for row in rows if row["status"] == Status.HOLDS and row["rows_read"]]
    held = f"{_counted(len(compared))} within rounding"
    meant = Counter(row["relation"] for row in compared if row["expected"] != "same" and not row["message"])
    if meant:
        held += f" ({', '.join(f'{count:,} {relation}' for relation, count in meant.items())}, as meant)"
    yield f"{report['outcome']}: {', '.join([*parts, held])}"
    if worst := max(compared, key=lambda row: row["error"] or 0, default=None):
        where = f"{worst['label']} ({worst['converted']['type']})"
        yield f"The largest error within rounding is {worst['error'] or 0:.2%}, in {where}."
    source, converted = (_named(report[key]) for key in ("source_files", "converted_files"))
    recipes = f", by the recipe {' and '.join(report['recipes'])}" if report["recipes"] else ""
    yield f"Compared {source} with {converted}{recipes}."
    yield from _key_lines(report)
    if report["method"] != Method.NEAREST:
        yield f"The quantizer {_METHOD_WORDS[report['method']]}"
    if report["is_sample"]:
        unread = report["values"] - report["values_read"]
        yield f"--sample did not read {unread:,} of {report['values']:,} values, so a wrong row or block may be unseen."
    if not report["is_intent_known"]:
        yield (
            f"There is no recipe for this conversion ({report['architecture'] or 'no architecture is stated'}), so a "
            "change that it needs may be lacking. Write what was seen with --write-recipe FILE, check that against "
            "what the loader expects, and give it with --recipe FILE."
        )
    elif any(row["status"] == Status.UNJUDGED for row in rows):
        yield "To say what is meant, use --expect PATTERN=RELATION, as in '*.attn_q.*=permuted' or 'mtp.*=ignored'."


def _named(files: list[str]) -> str:
    """Returns the first file's path, and the names of the others that are beside it."""
    folder = Path(files[0]).parent
    return listed(
        [files[0], *(Path(each).name if Path(each).parent == folder else each for each in files[1:])], _FILES_SHOWN
    )

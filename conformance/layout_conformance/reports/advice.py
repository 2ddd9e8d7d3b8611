"""When a run may suggest a wider declaration: only if every failure of a subject was shown to go under it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from contract_fixtures.suite.operands import OPERANDS_SINCE

from ..running.runner import Suite


def advice(suite: Suite, records: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """`records` has those of the suite's cases that ran, by id."""
    for subject in suite.config.subjects:
        own = [records.get(case.id, {"outcome": "skipped"}) for case in suite.cases if case.subject == subject]
        diagnoses = [record.get("diagnosis") or {} for record in own if record["outcome"] != "passed"]
        if not diagnoses or not all("declaration" in each and "culprit" not in each for each in diagnoses):
            continue
        declarations = [each["declaration"] for each in diagnoses]
        keys = max((each["keys"] for each in declarations), key=len)
        if all(each["keys"].items() <= keys.items() for each in declarations):
            yield {
                "subject": subject,
                "keys": keys,
                "roundings": list(dict.fromkeys(each["message"] for each in diagnoses)),
                "hides": list(dict.fromkeys(each["hides"] for each in declarations)),
            }


def tighter_notes(suite: Suite, records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A line for each kernel that is `approximate`."""
    for name, spec in suite.config.subjects.items():
        if spec.accuracy.approximate and suite.revision >= OPERANDS_SINCE:
            found = {record["tighter"] for record in records if record["subject"] == name and "tighter" in record}
            tighter = 'Naming its format, as in `activations = "FP8_TENSOR"` with `input_scale = true`,'
            if len(found) == 1:
                tighter = f'It rounds as `activations = "{found.pop()}"` says, which'
            yield f"{name} is `approximate`, which allows a sixteenth of a sum's terms. {tighter} would be tighter."

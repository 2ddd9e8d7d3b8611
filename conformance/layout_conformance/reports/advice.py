"""When a run may suggest a wider declaration: only if every failure of a subject was shown to go under it."""

from collections.abc import Iterator, Mapping
from typing import Any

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

"""Hold the name that each faulty subject gets to the one that it got in the last release.

    python tests/specimen_names.py RESULTS.json...    of `selftest --json` or `scripts/field_faults/run.py --json`

It lists each subject that has lost a true name or gained a false one, and then exits 1.
"""

import json
import sys
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded" / "0.2.0" / "names.json"
_NO_NAMES = {"unknown", "error"}


def setbacks(results, recorded):
    for result in results["subjects"]:
        format = result["format"]
        names = {failure["fault"] for failure in result["failures"]}
        true = {result["fault"], *result["also_true"]}
        subject = f"{result['fault']}: {result['variant']}: {result['role']}"
        if subject not in recorded:  # a field fault is recorded under its title alone
            subject = result["variant"]
        for text, formats in recorded.get(subject, {}).items():
            before = set(text.split())
            has_lost = before & true and not names & true
            if format in formats.split() and (has_lost or names - true - _NO_NAMES - before):
                yield f"{subject}, {format}: was {text or 'not caught'}, is {' '.join(sorted(names)) or 'not caught'}"


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_bytes())
    lines = [line for path in sys.argv[1:] for line in setbacks(json.loads(Path(path).read_bytes()), recorded)]
    print("\n".join(lines) or "Every subject keeps its name.")
    sys.exit(bool(lines))

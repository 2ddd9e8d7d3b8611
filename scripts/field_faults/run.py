"""Score the diagnosis on faults that were written without reading it. Those in C need `cc` with `_Float16`.

Every case of the default level is run, and the self-test's scorer judges the names. The true names are model-labelled.
"""

import argparse
import json
import runpy
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from layout_conformance.running.trial.case import run_check
from layout_conformance.selftest.run import SpecimenResult, examine, opened
from layout_conformance.selftest.score import PassMark, holds, score_json, score_lines
from layout_conformance.selftest.specimen import Specimen

# Few faults share an id here, so they are counted together. A fault may also stay within a tolerance.
MARK = PassMark(caught=0.8, named=0.8, is_for_each_fault=False)


@cache
def faults_in(path: Path) -> list[Specimen]:
    sys.path.append(str(path.parent))
    return list(runpy.run_path(str(path))["FAULTS"])


def checked(path: Path, index: int) -> str:
    """Whether the twin passes and the fault is caught. Nothing is diagnosed, so an author learns no name from it."""
    fault = faults_in(path)[index]
    with opened(replace(fault, open=fault.twin), *fault.formats) as suite:
        for case in suite.cases:
            if (verdict := run_check(case)).outcome != "passed":
                return f"TWIN FAILS  {fault.variant}: {case.id}: {verdict.message}"
    outcomes = set()
    with opened(fault, *fault.formats) as suite:
        for case in suite.cases:
            outcomes.add(run_check(case).outcome)
            if "failed" in outcomes:
                return f"ok          {fault.variant}"
    return f"{'ONLY ERRORS' if 'error' in outcomes else 'NOT CAUGHT '} {fault.variant}"


def examined(path: Path, index: int) -> SpecimenResult:
    fault = faults_in(path)[index]
    result = examine(fault, *fault.formats, every_case=True)
    names = ", ".join(dict.fromkeys(failure.fault for failure in result.failures)) or "not caught"
    print(f"{result.diagnosis_seconds:4.1f} s  {result.format}: {result.variant}: {names}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="modules with a list FAULTS; by default, those beside this")
    parser.add_argument("--check", action="store_true", help="only see that twins pass and faults are caught")
    parser.add_argument("--only", action="append", metavar="TEXT", help="only the faults with this in their title")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, help="write the results there, as `selftest --json` gives them")
    options = parser.parse_args()
    places = [
        (path, index)
        for path in options.files or sorted(Path(__file__).parent.glob("faults_*.py"))
        for index, fault in enumerate(faults_in(path))
        if any(text in fault.variant for text in options.only or [""])
    ]
    if not places:
        parser.error("no fault has such a title")
    paths, indices = zip(*places, strict=True)
    # Each fault gets a new process, so that its time includes whatever the diagnosis imports or keeps.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        if options.check:
            for line in pool.map(checked, paths, indices):
                print(line, flush=True)
            return
        results = list(pool.map(examined, paths, indices))
    if options.json:
        options.json.write_text(json.dumps(score_json(results, MARK), indent=1), encoding="utf-8")
    print("", *score_lines(results, MARK), sep="\n")
    if seconds := [result.diagnosis_seconds for result in results if result.caught]:
        print(f"\ndiagnosis of a fault: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s")
    sys.exit(not holds(results, MARK))


if __name__ == "__main__":
    main()

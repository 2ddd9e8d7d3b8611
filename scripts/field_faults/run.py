"""Score the diagnosis on faults that were written without reading it. Those in C need `cc` with `_Float16`.

Every case of the default level is run. A fault is rightly named if some case gives it one of its `names` and no case
gives it any other name but `unknown`.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from fault import FieldFault

from layout_conformance.config.load import load_config
from layout_conformance.diagnosis.examiner import diagnosed
from layout_conformance.running.runner import Suite
from layout_conformance.running.trial.case import run_check
from layout_conformance.selftest.specimen import in_process

LEAST_RIGHT = 0.8


@cache
def faults_in(path: Path) -> list[FieldFault]:
    sys.path.append(str(path.parent))
    return list(runpy.run_path(str(path))["FAULTS"])


@contextmanager
def opened(fault: FieldFault, faulty: bool) -> Iterator[Suite]:
    with tempfile.TemporaryDirectory() as folder:
        reach = 'python = "unused:unused"' if fault.make else 'library = "subject.so"\nsymbol = "subject"'
        path = Path(folder, "layout-conformance.toml")
        table = f'[subjects.it]\nrole = "{fault.role}"\nformats = ["{fault.format}"]\n{reach}\n{fault.keys}\n'
        path.write_text(table, encoding="utf-8")
        config = load_config(path)
        if fault.make:
            subjects = {"it": in_process(config.subjects["it"], fault.make(faulty))}
        else:
            options = ["-O2", "-w", "-fwrapv", "-shared", "-fPIC", f"-DFAULT={int(faulty)}", "-o", "subject.so"]
            subprocess.run(
                ["cc", *options, "-x", "c", "-", "-lm"], input=fault.c_source.encode(), cwd=folder, check=True
            )
            subjects = None
        with closing(Suite(config, subjects=subjects)) as suite, np.errstate(all="ignore"):
            yield suite


def checked(place: tuple[Path, int]) -> str:
    """Whether the twin passes and the fault is caught. Nothing is diagnosed, so an author learns no name from it."""
    fault = faults_in(place[0])[place[1]]
    with opened(fault, False) as suite:
        for case in suite.cases:
            if (verdict := run_check(case)).outcome != "passed":
                return f"TWIN FAILS  {fault.title}: {case.id}: {verdict.message}"
    with opened(fault, True) as suite:
        outcomes = set()
        for case in suite.cases:
            outcomes.add(run_check(case).outcome)
            if "failed" in outcomes:
                return f"ok          {fault.title}"
    return f"{'ONLY ERRORS' if 'error' in outcomes else 'NOT CAUGHT '} {fault.title}"


def scored(place: tuple[Path, int]) -> dict[str, Any]:
    fault = faults_in(place[0])[place[1]]
    counts: Counter[str] = Counter()
    messages: dict[str, str] = {}
    seconds = 0.0
    with opened(fault, True) as suite:
        for case in suite.cases:
            verdict, start = run_check(case), time.perf_counter()
            diagnosis = diagnosed(verdict).diagnosis
            seconds += time.perf_counter() - start
            if diagnosis:
                counts[diagnosis.fault] += 1
                messages.setdefault(diagnosis.fault, f"{case.name}: {diagnosis.message}")
    if set(counts) - {*fault.names, "unknown"}:
        score = "wrong"
    elif set(counts) & set(fault.names):
        score = "right"
    else:
        score = "unknown" if counts else "not caught"
    known = {"title": fault.title, "format": fault.format, "names": fault.names, "is_c": not fault.make}
    return known | {"score": score, "seconds": seconds, "counts": counts, "messages": messages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="modules with a list FAULTS; by default, those beside this")
    parser.add_argument("--check", action="store_true", help="only see that twins pass and faults are caught")
    parser.add_argument("--only", action="append", metavar="TEXT", help="only the faults with this in their title")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, help="write each fault's result there")
    options = parser.parse_args()
    places = [
        (path, index)
        for path in options.files or sorted(Path(__file__).parent.glob("faults_*.py"))
        for index, fault in enumerate(faults_in(path))
        if any(text in fault.title for text in options.only or [""])
    ]
    # Each fault gets a new process, so that its time includes whatever the diagnosis imports or keeps.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        if options.check:
            for line in pool.map(checked, places):
                print(line, flush=True)
            return
        results = []
        for result in pool.map(scored, places):
            results.append(result)
            print(f"{result['score']:10} {result['seconds']:4.1f} s  {result['format']}: {result['title']}", flush=True)
            for name, count in result["counts"].items():
                print(f"    {count} × {name}, as {result['messages'][name]}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    scores = Counter(result["score"] for result in results)
    print(f"of {len(results)} faults: " + ", ".join(f"{count} {score}" for score, count in scores.most_common()))
    sys.exit(scores["wrong"] > 0 or scores["right"] < LEAST_RIGHT * len(results))


if __name__ == "__main__":
    main()

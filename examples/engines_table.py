"""Run the kit on the real engines, and print the table of docs/engines.md. Exits 1 unless every run holds."""

import argparse
import json
import os
import re
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

EXAMPLES = Path(__file__).resolve().parent
PAGE = EXAMPLES.parent / "docs" / "engines.md"
HEADINGS = ("engine", "subject", "formats", "result", "tolerance used")
FORMATS_LISTED = 13


def conda_version(variable, package, mark=""):
    records = list(Path(os.environ[variable], "conda-meta").glob(f"{package}-*.json"))
    return f"({package} {mark}{json.loads(records[0].read_bytes())['version']})" if records else "(a local build)"


def candle_version():
    manifest = tomllib.loads((EXAMPLES / "candle" / "Cargo.toml").read_text(encoding="utf-8"))
    return manifest["dependencies"]["candle-core"].lstrip("=")


ENGINES = {
    "ggml": lambda: conda_version("GGML_PREFIX", "llama.cpp", "b"),
    "ggml-native": lambda: conda_version("GGML_PREFIX", "llama.cpp", "b"),
    "ggml-avx2": lambda: conda_version("GGML_AVX2_PREFIX", "ollama"),
    "candle": candle_version,
}


def run(engine, *options):
    """Whether the run held, and its JSON report."""
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "pytest", "-q", "layout-conformance.toml", f"--layout-report={report}"]
        command += options
        done = subprocess.run(command, cwd=EXAMPLES / engine, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
        if not report.exists():
            sys.exit(f"{engine} could not be checked")
        return done.returncode == 0, json.loads(report.read_bytes())


def cells(cases):
    """One subject's formats, result and tolerance used."""
    formats = list(dict.fromkeys(case["format"] for case in cases))
    results = []
    for outcome, count in Counter(case["outcome"] for case in cases).most_common():
        where = dict.fromkeys(case["format"] for case in cases if case["outcome"] == outcome)
        results.append(f"{count} {outcome}" + (f" ({', '.join(where)})" if outcome != "passed" else ""))
    # A pair's share belongs to the kernel that is fed, which has its own row.
    numeric = [case for case in cases if "tolerance_used" in case and "/pair" not in case["id"]]
    worst = max(numeric, key=lambda case: case["tolerance_used"], default=None)
    if worst is None:
        used = "bytes compared"
    else:
        used = f"{worst['tolerance_used']:.0%} ({worst['format']})" if worst["tolerance_used"] else "0, exact"
    return ", ".join(formats) if len(formats) <= FORMATS_LISTED else f"{len(formats)} formats", ", ".join(results), used


def rows(title, report):
    by_subject = defaultdict(list)
    for case in report["cases"]:
        by_subject[case["subject"]].append(case)
    return [(title, f"`{subject}`", *cells(cases)) for subject, cases in by_subject.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="also put the table into docs/engines.md")
    write = parser.parse_args().write
    if not {"GGML_PREFIX", "GGML_AVX2_PREFIX"} <= os.environ.keys():
        parser.error("set GGML_PREFIX and GGML_AVX2_PREFIX to the two builds of ggml; see docs/engines.md")
    lines, all_held = [HEADINGS, ["---"] * len(HEADINGS)], True
    for engine, version in ENGINES.items():
        held, report = run(engine)
        lines += rows(f"{engine} {version()}", report)
        all_held &= held
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(table, end="")
    if write:
        page = re.sub(r"(?m)^\| engine \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(page, encoding="utf-8")
    sys.exit(not all_held)


if __name__ == "__main__":
    main()

"""Small projects whose subjects run in child processes."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tomlkit

from layout_conformance.config.load import load_config
from layout_conformance.running.runner import Suite

LINE_ADAPTER = Path(__file__).with_name("line_adapter.py")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--layout-conformance"]


def line_subject(*misbehaviour, **keys):
    """A table for line_adapter.py. Without `site` it starts in a few milliseconds."""
    command = [sys.executable, "-S", str(LINE_ADAPTER), *map(str, misbehaviour)]
    return {"role": "decode", "command": command, "formats": ["F32"], "layout": "ROW_MAJOR", **keys}


def write_config(folder, level="quick", **subjects):
    path = folder / "layout-conformance.toml"
    path.write_text(tomlkit.dumps({"level": level, "subjects": subjects}), encoding="utf-8")
    return path


def run_cases(config, *parts):
    """The verdict of each case whose id contains one of `parts`, or of every case."""
    with closing(Suite(load_config(config))) as suite:
        cases = [case for case in suite.cases if not parts or any(part in case.id for part in parts)]
        assert cases
        return {case.id: suite.run(case) for case in cases}


def outcomes(verdicts):
    return {verdict.outcome for verdict in verdicts.values()}


def faults(verdicts):
    return {verdict.diagnosis.fault for verdict in verdicts.values() if verdict.diagnosis}


def run_pytest(folder, *arguments, **environment):
    """The finished process, and the cases of its JSON report."""
    command = [*PYTEST, "--layout-report", "report.json", *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert (folder / "report.json").exists(), done.stdout + done.stderr
    return done, json.loads((folder / "report.json").read_text())["cases"]


def noted(folder, name):
    """The process ids that line_adapter.py wrote to a file."""
    return [int(pid) for pid in (folder / name).read_text().split()] if (folder / name).exists() else []


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False

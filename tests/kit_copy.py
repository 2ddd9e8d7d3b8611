"""A copy of the kit's source, with other data, values and further files, as a later release might have them."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from bundle_tools import ROOT, editing


class KitCopy:
    def __init__(self, root):
        self.root = root
        for name in ("contract_fixtures", "conformance/layout_conformance", "schemas"):
            shutil.copytree(ROOT / name, root / name.rpartition("/")[2])

    def at_startup(self, *sources):
        """Have every process of this copy run these first, to set values and add entries to tables."""
        (self.root / "sitecustomize.py").write_text("\n".join(sources), encoding="utf-8")

    @contextmanager
    def editing_contract(self):
        with editing(self.root / "contract_fixtures/contract.json") as contract:
            yield contract

    def python(self, folder, *arguments):
        """The exit status and the output."""
        environment = {**os.environ, "PYTHONPATH": str(self.root), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def cli(self, *arguments):
        return self.python(self.root, "-m", "layout_conformance", *arguments)

    def suite_gate(self, *arguments):
        return self.python(self.root, ROOT / "scripts/suite_gate.py", *arguments)

    def pytest(self, folder, *options):
        """The exit status, the output and the JSON report."""
        options = ("--layout-level=quick", "--layout-report=report.json", *options)
        status, output = self.python(folder, "-m", "pytest", "-q", "layout-conformance.toml", *options)
        assert (folder / "report.json").exists(), output
        return status, output, json.loads((folder / "report.json").read_bytes())

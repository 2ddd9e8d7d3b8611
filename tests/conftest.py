"""Set-up that all tests share."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# The products here are small, and a BLAS thread for each core in each worker only makes the workers wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compiles the kit once. Where Python keeps no bytecode, each of many child processes would do that anew."""
    if not sys.dont_write_bytecode or hasattr(config, "workerinput"):
        return
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    plain = ["compileall", "-q", "contract_fixtures", "conformance"]
    as_a_plugin = ["pytest", "--collect-only", "-p", "no:cacheprovider", "--layout-conformance", "examples/downstream"]
    for command in (plain, as_a_plugin):
        subprocess.run(
            [sys.executable, "-m", *command], cwd=Path(__file__).parents[1], env=environment, capture_output=True
        )


@pytest.fixture(autouse=True)
def same_working_folder():
    """Under pytest 7, a test with both `pytester` and `monkeypatch.chdir` would leave the next ones in its project."""
    with contextlib.chdir(Path.cwd()):
        yield


@pytest.fixture(scope="session")
def need():
    """need("cargo") returns a program's path. Without the program the test is skipped, or in CI fails."""

    def find(program):
        path = shutil.which(program)
        if path is None:
            pytest.skip(f"{program} is not on the PATH")
        return path

    return find


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"nothing may be skipped in CI: {report.longrepr[2]}"

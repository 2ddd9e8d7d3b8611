"""Set-up that all tests share."""

import os
import shutil

import pytest
from hypothesis import settings

# The products here are small, and a BLAS thread for each core in each worker only makes the workers wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=20)
settings.load_profile("seeded")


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

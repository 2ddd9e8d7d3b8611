"""What a case costs against the JVM example with one process for the run, and with a process for each case."""

import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

from layout_conformance.config.load import load_config
from layout_conformance.running.runner import Suite

EXAMPLE = Path(__file__).parent.parent / "examples" / "jvm"


def seconds_a_case(config, *, restart):
    """The mean over every third case. It includes starting the JVM, fixtures and verdicts, but not the build."""
    with closing(Suite(config)) as suite:
        suite.subjects["kernel"].start()
        suite.close()
        cases, start = suite.cases[::3], time.perf_counter()
        for case in cases:
            verdict = suite.run(case)
            if verdict.outcome != "passed":
                raise SystemExit(f"{case.id} did not pass: {verdict.message}")
            if restart:
                suite.close()
        return (time.perf_counter() - start) / len(cases), len(cases)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(shutil.copytree(EXAMPLE, Path(folder, "jvm")) / "layout-conformance.toml")
        # Whatever the kit caches between runs favours the peer, which goes second.
        seconds, cases = seconds_a_case(config, restart=False)
        peer_seconds, _ = seconds_a_case(config, restart=True)
    return [(f"one case of the JVM example (mean of {cases})", "a JVM for each case", seconds, peer_seconds)]


if __name__ == "__main__":
    for work, peer, seconds, peer_seconds in rows():
        print(f"{work}: {1000 * seconds:.1f} ms; with {peer}: {1000 * peer_seconds:.1f} ms")

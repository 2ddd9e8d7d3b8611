"""What the kit adds to a pytest run, asked for and not."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from contract_fixtures.suite.revisions import NEWEST_REVISION

ADAPTER = """
import atexit, pathlib, time
import numpy as np

start = time.perf_counter()
import gguf
spent = [time.perf_counter() - start]
atexit.register(lambda: pathlib.Path("spent").write_text(str(sum(spent))))

def timed(function):
    def wrapper(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - start)
        return result
    return wrapper

def sizes(weight):
    kind = gguf.GGMLQuantizationType[weight.format]
    return kind, weight.shape[0], weight.shape[1] // gguf.GGML_QUANT_SIZES[kind][0]

@timed
def pack(weight):
    _, out, blocks = sizes(weight)
    return weight.data.reshape(out, blocks, -1).transpose(1, 0, 2).tobytes()

@timed
def upload(weight):
    kind, out, blocks = sizes(weight)
    return gguf.dequantize(weight.data.reshape(blocks, out, -1).transpose(1, 0, 2).reshape(out, -1), kind)

@timed
def matmul(matrix, x):
    return x @ matrix.T
"""
SHARED = """
formats = ["Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
layout = "INPUT_BLOCK_MAJOR"
"""
CONFIG = f"""
[subjects.packer]
role = "convert"
python = "adapter:pack"
feeds = "kernel"
{SHARED}
[subjects.kernel]
role = "matmul"
python = "adapter:matmul"
prepare = "adapter:upload"
{SHARED}
"""
PLUGIN = ("-p", "layout_conformance.plugin")
NO_NUMPY = "import sys\n\ndef pytest_sessionfinish():\n    print('numpy' in sys.modules)\n"


def pytest(folder: str, *arguments: str) -> tuple[float, str]:
    """Other plugins are kept out: they would slow the empty run, and so flatter the ratio."""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled once
    start = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if result.returncode not in (0, 5):  # 5 is the empty run's "no tests"
        raise SystemExit(result.stdout + result.stderr)
    return time.perf_counter() - start, result.stdout


def rows() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "adapter.py").write_text(ADAPTER)
        Path(folder, "layout-conformance.toml").write_text(CONFIG)
        pairs = [(pytest(folder)[0], pytest(folder, *PLUGIN)[0]) for _ in range(15)]
        empty, idle = (statistics.median(times) for times in zip(*pairs, strict=True))
        runs = []
        for _ in range(5):
            taken, output = pytest(folder, *PLUGIN, "--layout-conformance")
            runs.append(taken - float(Path(folder, "spent").read_text()))
        pinned = []
        for _ in range(3):
            times = []
            for top in ("", f"suite = {NEWEST_REVISION - 1}"):
                Path(folder, "layout-conformance.toml").write_text(top + CONFIG)
                times.append(pytest(folder, *PLUGIN, "--layout-conformance")[0])
            pinned.append(times[0] / times[1])
        Path(folder, "conftest.py").write_text(NO_NUMPY)
        numpy = "imported" if "True" in pytest(folder, *PLUGIN)[1] else "not imported"
    own, cases = statistics.median(runs), output.splitlines()[-1].split()[0]
    work = f"the default suite, {cases} cases: the kit's own time over an empty pytest run"
    yield work, f"{own / empty:.1f}× ({own:.1f} s)"
    yield f"that whole run, over one with `suite = {NEWEST_REVISION - 1}`", f"{statistics.median(pinned):.2f}×"
    noise = statistics.stdev(without for without, _ in pairs) / empty
    figure = f"{idle / empty:.2f}× (runs vary by {noise:.0%}); NumPy {numpy}"
    yield "pytest with the plugin installed but not asked for, over without", figure

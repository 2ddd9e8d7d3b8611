"""Real engines on tiny models, and public reports. `.ci/models` provides the tools, and runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from model_reports import REPORTS, score, verdicts

pytestmark = [pytest.mark.slow, pytest.mark.whole_models]

EXAMPLES = Path(__file__).parents[1] / "examples" / "models"
# What the diagnosis still gets wrong.
NOT_RIGHT = {"huggingface/transformers#31788": "unnamed", "vllm-project/vllm#36297": "wrong"}


def tool(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set; see .ci/models")
    return os.environ[variable]


@pytest.mark.parametrize(
    ("example", "python", "needs"),
    [
        ("llama-cpp", None, "LLAMA_PREFIX"),
        ("candle", None, None),
        ("mlx-lm", "MLX_PYTHON", None),
        ("transformers", "TORCH_PYTHON", None),
        ("pair", "TORCH_PYTHON", "LLAMA_CONVERTER"),
    ],
)
def test_an_engine_passes_but_for_its_known_failures(tmp_path, example, python, needs):
    if needs:
        tool(needs)
    report = tmp_path / "report.json"
    options = ["--layout-conformance", "--layout-report", report, "-q", "-p", "no:cacheprovider"]
    command = [tool(python) if python else sys.executable, "-m", "pytest", *options]
    done = subprocess.run(command, cwd=EXAMPLES / example, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-4000:]
    assert json.loads(report.read_bytes())["outcome"] == "holds"


def test_each_known_failure_of_transformers_shows_without_the_kit():
    script = EXAMPLES / "transformers" / "reproductions.py"
    done = subprocess.run([tool("TORCH_PYTHON"), script], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "contract_fixtures" not in script.read_text() and "layout_conformance" not in script.read_text()


@pytest.mark.parametrize(
    ("name", "python"), [("llama-cpp/tied_nvfp4.py", None), ("mlx-lm/float_experts.py", "MLX_PYTHON")]
)
def test_a_known_failure_shows_without_the_kit(name, python):
    tool("LLAMA_PREFIX")
    script = EXAMPLES / name
    done = subprocess.run(
        [tool(python) if python else sys.executable, script], capture_output=True, text=True, check=True
    )
    page = (EXAMPLES.parents[1] / "docs/reference/engines.md").read_text(encoding="utf-8")
    assert f"{script.name}\n{done.stdout}```" in page


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report.address)
def test_a_reported_fault_is_caught_and_named(report):
    assert score(report)[0] == NOT_RIGHT.get(report.address, "right")


# Without its fault every report's engine is the same, so one serves for all that declare the same.
@pytest.mark.parametrize(
    "report", {(it.format, str(it.keys)): it for it in REPORTS}.values(), ids=lambda it: it.address
)
def test_the_honest_twin_passes(report):
    assert {verdict.outcome for verdict in verdicts(report, False)} == {"passed"}

"""The example engines and their downstream pass, and the incidents fail with the right names."""

import json
import os
import re
import runpy
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from bundle_tools import EXAMPLES, ROOT, built, bundle, copy_example, editing
from contract_fixtures import load_contract

SMALL = ("--layout-level", "quick")


def run_pytest(folder, *arguments, path=None):
    """In a process of its own, as a user would: the examples' modules share names."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    env["OPENBLAS_NUM_THREADS"] = "1"  # idle threads spin
    if path:
        env["PYTHONPATH"] = os.pathsep.join(map(str, path))
    command = [sys.executable, "-m", "pytest", "-p", "layout_conformance.plugin", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace")
    return done.returncode, done.stdout + done.stderr


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("downstream", ()),
        ("engine", SMALL),
        ("planar", SMALL),
        *(pytest.param(name, (), marks=pytest.mark.slow) for name in ("engine", "planar", "skainet")),
    ],
)
def test_an_example_passes(name, options):
    status, output = run_pytest(EXAMPLES / name, "--layout-conformance", *options)
    assert status == 0 and "ok (" in output, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("relabelled", {("converter", "wrong-layout"), ("engine", "wrong-layout")}),
        ("moved-twice", {("converter", "permuted-twice"), ("engine", "wrong-layout")}),
    ],
)
def test_an_incident_passes_both_sides_own_tests_and_fails_the_kit(tmp_path, name, faults):
    status, output = run_pytest(EXAMPLES / "incidents" / name, "-v", *SMALL, f"--layout-report={tmp_path / 'r.json'}")
    own = [line for line in output.splitlines() if line.startswith("test_both_sides.py::")]
    assert all("PASSED" in line for line in own)
    assert {line.split("_")[3] for line in own} == {"engine", "downstream"}
    failed = [case for case in json.loads((tmp_path / "r.json").read_bytes())["cases"] if case["outcome"] != "passed"]
    assert status == 1 and {(case["subject"], case["diagnosis"]["fault"]) for case in failed} == faults


def downstream_by_name(tmp_path):
    downstream = copy_example("downstream", tmp_path / "downstream")
    edit(downstream / "layout-conformance.toml", 'path = "../engine/tinyengine/contract.json"', 'name = "tinyengine"')
    return downstream


def register(engine, site):
    """The metadata that an editable install would write."""
    (info := site / "tinyengine-0.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tinyengine\nVersion: 0.1.0\n")
    [(group, points)] = tomllib.loads((engine / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (info / "entry_points.txt").write_text(
        "\n".join([f"[{group}]", *(f"{key} = {each}" for key, each in points.items())])
    )
    return [site, engine]


@pytest.mark.slow
def test_the_patch_release_incident_is_stopped_at_every_step(tmp_path, monkeypatch):
    engine, downstream = copy_example("engine", tmp_path / "engine"), downstream_by_name(tmp_path)
    installed, contract = register(engine, tmp_path / "site"), engine / "tinyengine/contract.json"
    monkeypatch.chdir(engine)

    # The kernel begins to move the blocks itself, so it reads ROW_MAJOR. The engine's own suite goes red.
    edit(
        engine / "tinyengine/__init__.py", "columns = _blocks(data,", "columns = _blocks(prepack(data, format, shape),"
    )
    status, output = run_pytest(engine, *SMALL, "-k", "narrow or pair")
    assert status == 1 and "wrong-layout" in output and "permuted-twice" in output

    # The contract says so, under a patch bump. The gate refuses.
    edit(engine / "layout-conformance.toml", 'feeds = "matmul"\n', "")
    with editing(contract) as document:
        document["interfaces"]["matmul"]["layout"], document["version"] = "ROW_MAJOR", "1.0.1"
    status, output = bundle("release", "--contract", contract)
    assert status == 1 and "matmul now reads ROW_MAJOR, was INPUT_BLOCK_MAJOR" in output

    # A major bump is let through, and the engine is green.
    edit(contract, "1.0.1", "2.0.0")
    assert bundle("release", "--contract", contract, "goldens.zip")[0] == 0
    assert run_pytest(engine, *SMALL)[0] == 0

    # Downstream's pin stops the upgrade. Moving the pin is not enough; adapting is.
    status, output = run_pytest(downstream, *SMALL, path=installed)
    assert status == 4 and "tinyengine is at 2.0.0, outside '>=1.0,<2'" in output
    edit(downstream / "layout-conformance.toml", 'version = ">=1.0,<2"', 'version = ">=2.0,<3"')
    status, output = run_pytest(downstream, *SMALL, path=installed)
    assert status == 1 and "layout-mismatch" in output
    edit(downstream / "layout-conformance.toml", '"INPUT_BLOCK_MAJOR"', '"ROW_MAJOR"')
    edit(downstream / "converter.py", ".swapaxes(0, 1)", "")
    assert run_pytest(downstream, *SMALL, f"--layout-bundle={engine / 'goldens.zip'}", path=installed)[0] == 0


@pytest.mark.slow
def test_the_engine_installs_and_downstream_finds_its_contract_by_name(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, copy_example("engine", tmp_path / "source")], check=True)
    status, output = run_pytest(downstream_by_name(tmp_path), "--layout-conformance", path=[tmp_path / "site"])
    assert status == 0 and "tinyengine 1.0.0" in output


def doc_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def test_the_documented_contracts_load_and_the_gate_says_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_example("engine", tmp_path / "engine"))
    (first,) = map(json.loads, doc_blocks("how-to/engine-contracts.md", "json"))
    own, _of_tensors = map(json.loads, doc_blocks("reference/descriptions.md", "json"))  # see test_own_families.py
    assert first == json.loads(Path("tinyengine/contract.json").read_bytes())
    Path("own.json").write_text(json.dumps(first | own))
    assert load_contract("own.json").layout("PLANAR").planar
    first["interfaces"]["matmul"]["layout"], first["version"] = "ROW_MAJOR", "1.0.1"
    Path("patch.json").write_text(json.dumps(first))
    assert bundle("check", "--contract", "patch.json") == (1, *doc_blocks("how-to/engine-contracts.md", "text"))


def test_the_documented_reader_passes_a_right_kernel_and_fails_a_wrong_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built(tmp_path / "goldens")
    [reader], engine = (
        doc_blocks("reference/bundles.md", "python"),
        runpy.run_path(EXAMPLES / "engine/tinyengine/__init__.py"),
    )
    exec(reader, {"matmul": engine["matmul"]})
    with pytest.raises(AssertionError, match="Q8_0/"):
        exec(reader, {"matmul": lambda data, *rest: engine["matmul"](engine["prepack"](data, *rest[:2]), *rest)})

"""`layout-conformance init` and `smoke`."""

import sys

import pytest
from click.testing import CliRunner

from child_projects import LINE_ADAPTER, line_subject, outcomes, run_cases, run_pytest, write_config
from layout_conformance.cli import main

TOOLS = {"python": sys.executable, "c": "cc", "java": "javac", "rust": "cargo"}
SLOW = pytest.mark.slow


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lang", ["python", "c", pytest.param("java", marks=SLOW), pytest.param("rust", marks=SLOW)])
def test_what_init_writes_answers_and_is_right(tmp_path, need, lang):
    need(TOOLS[lang])
    config = tmp_path / "my größe project" / "layout-conformance.toml"
    assert invoke("init", config.parent, "--lang", lang).exit_code == 0
    assert invoke("smoke", "--config", config).exit_code == 0
    assert outcomes(run_cases(config, "/4x", "/33x")) == {"passed"}


@SLOW
@pytest.mark.parametrize("lang", TOOLS)
def test_what_init_writes_passes_the_whole_suite(tmp_path, need, lang):
    need(TOOLS[lang])
    invoke("init", tmp_path, "--lang", lang)
    done, cases = run_pytest(tmp_path)
    assert (done.returncode, {case["outcome"] for case in cases}) == (0, {"passed"})


def test_plain_init_writes_python_here_and_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Run `pytest --layout-conformance`" in invoke("init").output
    assert {path.name for path in tmp_path.iterdir()} == {"layout-conformance.toml", "layout_adapter.py"}


@pytest.mark.parametrize(
    ("name", "lang"),
    [
        ("layout-conformance.toml", "python"),
        ("layout_adapter.py", "python"),
        ("pyproject.toml", "python"),
        ("layout-adapter", "rust"),
    ],
)
def test_init_writes_nothing_when_something_is_in_the_way(tmp_path, name, lang):
    (tmp_path / name).write_text("[tool.layout-conformance]\n")
    before = contents(tmp_path)
    result = invoke("init", tmp_path, "--lang", lang)
    assert (result.exit_code, contents(tmp_path)) == (2, before)
    assert name in result.output


def test_smoke_does_not_judge_answers(tmp_path):
    command = [sys.executable, str(LINE_ADAPTER)]
    subjects = {role: line_subject(role=role, command=command) for role in ("matmul", "quantize", "load")}
    config = write_config(tmp_path, wrong=line_subject(layout="INPUT_BLOCK_MAJOR"), **subjects)
    result = invoke("smoke", "--config", config)
    assert result.exit_code == 0
    assert "load: ok: start, load F32" in result.output
    assert outcomes(run_cases(config, "wrong/F32/narrow")) == {"failed"}


def test_smoke_says_which_step_broke_and_goes_on(tmp_path):
    config = write_config(
        tmp_path,
        unbuilt=line_subject(build=[sys.executable, "-S", "-c", "raise SystemExit('no\\x1b[2J compiler')"]),
        absent=line_subject(command=["./absent"]),
        rude=line_subject("exit", "hello"),
        partial=line_subject("unsupported", "decode"),
        brittle=line_subject("exit", "ping"),
        unimportable={"role": "load", "python": "no_such_module:f", "formats": ["F32"]},
        fine=line_subject(),
    )
    result = invoke("smoke", "--config", config)
    assert result.exit_code == 2
    for said in (
        "unbuilt: BROKEN at build: cannot be built",
        "no\\x1b[2J compiler",
        "absent: BROKEN at start: cannot start",
        "rude: BROKEN at start: cannot start: it exited with status 0 during the handshake\n  | last words",
        "partial: BROKEN at decode F32: answered `unsupported`: größe\n  | last words",
        "brittle: BROKEN at decode F32: exited with status 0, after its last reply",
        "unimportable: BROKEN at import",
        "fine: ok: start, decode F32",
    ):
        assert said in result.output
    assert invoke("smoke", "fine", "--config", config).exit_code == 0
    assert "did you mean 'fine'" in invoke("smoke", "fien", "--config", config).output

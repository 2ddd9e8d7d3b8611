"""`max_work`, `without` and `diagnosis_calls` trim a run, and say what they left out."""

import json
import math
from pathlib import Path

import pytest

import subjects
from child_projects import run_pytest
from layout_conformance.config.model import Options
from layout_conformance.errors import ConfigError
from layout_conformance.roles import ROLES
from layout_conformance.running.trial import meter as metered
from own_suites import failing, suite_of


def twice(weight, x):
    return 2 * x @ subjects.decode(weight).T


@pytest.mark.parametrize("role", [role for role in ROLES if role != "model"])  # whose models have their own sizes
def test_no_call_of_any_role_is_larger_than_max_work(role):
    sizes = []

    def note(first, *rest):
        if isinstance(first, str):
            sizes.append(Path(first).stat().st_size // 5)
        else:
            rows = len(rest[0]) if role in ("matmul", "experts") else 1
            sizes.append(rows * math.prod(first.shape))
        raise ValueError("no answer is needed")

    suite = suite_of(role, note, "Q4_0", max_work=300_000)
    for case in suite.cases:
        suite.run(case)
    assert suite.left_out and 0 < max(sizes) <= 300_000


def test_fuzzing_and_a_diagnosis_keep_to_max_work():
    sizes = []

    def wrong_in_long_rows(weight, x):
        sizes.append(len(x) * math.prod(weight.shape))
        return x @ subjects.decode(weight).T * (2 if weight.shape[1] > 256 else 1)

    suite = suite_of("matmul", wrong_in_long_rows, "Q4_0", level="quick", max_work=100_000, options=Options(fuzz=30))
    assert {verdict.outcome for verdict in failing(suite)} == {"failed"} and max(sizes) <= 100_000


def test_without_leaves_out_whole_kinds():
    suite = suite_of("matmul", twice, "Q4_0", precision="f16", without=["stale", "range", "thin"])
    kinds = {each.case.name.partition("/")[0] for each in suite.left_out}
    assert kinds == {"stale", "range-light", "promised-range-light", "thin"}
    assert any(case.name.startswith("half-range") for case in suite.cases)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"without": ["stail"]}, "did you mean 'stale'"),
        ({"without": "stale"}, "write it like"),
        ({"max_work": 100}, "a pass would prove nothing"),
        ({"diagnosis_calls": -1}, "write it like 50"),
    ],
)
def test_a_limit_that_cannot_be_meant_is_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        suite_of("matmul", twice, "Q4_0", **keys)


def test_a_kind_of_a_higher_level_may_be_named():
    assert suite_of("lookup", print, "Q4_0", level="quick", without=["far-rows"]).left_out == []


@pytest.mark.parametrize("most", [0, 7])
def test_a_diagnosis_makes_no_more_calls_than_allowed(most):
    calls = []

    def counted(weight, x):
        calls.append(len(x))
        return twice(weight, x)

    suite = suite_of("matmul", counted, "Q4_0", level="quick", diagnosis_calls=most)
    verdict = suite.run(next(case for case in suite.cases if case.name == "narrow/4x96/b32"))
    assert len(calls) == 96 // 32 + most
    assert verdict.outcome == "failed" and f"`diagnosis_calls = {most}` stopped" in verdict.diagnosis.message


def test_a_long_diagnosis_shows_its_progress(monkeypatch):
    monkeypatch.setattr(metered, "PROGRESS_SECONDS", 0)
    lines = []
    suite = suite_of("matmul", twice, "Q4_0", level="quick", options=Options(progress=lines.append))
    assert suite.run(suite.cases[0]).fault == "constant-factor"
    assert lines[3].startswith("diagnosing it/Q4_0/narrow/4x96/b32: 3 further calls in ")


CONFIG = """
strict = true
level = "quick"

[subjects.it]
role = "decode"
python = "adapter:decode"
formats = ["F32"]
layout = "ROW_MAJOR"
max_work = 50_000
without = ["stale"]
diagnosis_calls = 2
xfail = { "*/stale/*" = "left out, so not stale", "*/wide/*" = "off by two" }
"""
ADAPTER = """
import os
from layout_conformance.running.trial import meter as metered
metered.PROGRESS_SECONDS = 0

def decode(weight):
    return weight.data.view("f4").reshape(weight.shape) * (2 if "/wide/" in os.environ["PYTEST_CURRENT_TEST"] else 1)
"""


def test_every_report_names_what_was_left_out_and_a_strict_run_holds(tmp_path):
    (tmp_path / "layout-conformance.toml").write_text(CONFIG)
    (tmp_path / "adapter.py").write_text(ADAPTER)
    done, _ = run_pytest(tmp_path, "--layout-report=r.html", "--layout-report=r.md")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["outcome"]) == (0, "holds") and "diagnosing it/F32/wide" in done.stderr
    reasons = ["max_work = 50000", "without = ", "diagnosis_calls = 2"]
    assert all(each["why"].startswith(why) for each, why in zip(report["left_out"], reasons, strict=True))
    for text in (done.stdout, (tmp_path / "r.html").read_text(), (tmp_path / "r.md").read_text()):
        assert all(f"left out by `{why}" in text for why in reasons) and "it/F32/stale/10x96" in text

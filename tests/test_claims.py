"""A run claims only what it saw, and uses or refuses all that it was given."""

import json
import re

import pytest

from checkpoint_files import cli
from contract_fixtures.spec.schema import check_schema

ADAPTER = """
import unittest
import pytest

def good(w): return w.data.reshape(w.shape[0], w.shape[1] // 32, -1).swapaxes(0, 1).tobytes()
def wrong(w): return w.data
def tall(w): return wrong(w)[::-1] if w.shape[0] == 1027 else good(w)
def skips(w): pytest.skip("no GPU")
def skips_some(w): return skips(w) if w.shape[0] == 7 else good(w)
def skips_as_unittest(w): raise unittest.SkipTest("no GPU")
def raises_some(w): return 1 / 0 if w.shape[0] == 7 else good(w)
def fails(w): pytest.fail("no")
def loud(w): raise RuntimeError("x\\n  ::error::a ##[error]b ##vso[task.complete]")
def stops(w):
    if w.shape[0] == 7:
        raise KeyboardInterrupt
    return good(w)
"""
CONFIG = "layout-conformance.toml"
STRICT = "strict = true"


def config(function="good", top="", keys="", module="claims"):
    table = f'role = "convert"\npython = "{module}:{function}"\nformats = ["Q8_0"]\nlayout = "INPUT_BLOCK_MAJOR"'
    return f'level = "quick"\n{top}\n[subjects.s]\n{table}\n{keys}\n'


@pytest.fixture
def project(pytester):
    import layout_conformance.collection  # noqa: F401 - pytester unloads what a run imports, and NumPy minds

    def write(*arguments, folder=".", **keywords):
        path = pytester.path / folder
        path.mkdir(exist_ok=True)
        (path / "claims.py").write_text(ADAPTER)
        (path / CONFIG).write_text(config(*arguments, **keywords))

    write()
    return write


def run(pytester, *arguments):
    return pytester.runpytest("-p", "no:hypothesispytest", *arguments, no_reraise_ctrlc=True)


def claims(pytester, *arguments):
    """The exit status, the outcome and why things were not checked, once the summary and both reports agree."""
    result = run(pytester, "--layout-report=r.json", "--layout-report=r.html", *arguments)
    report = json.loads((pytester.path / "r.json").read_bytes())
    check_schema(report, "report", "r.json")
    page, outcome = (pytester.path / "r.html").read_text(encoding="utf-8"), report["outcome"]
    heading = {"holds": "holds", "violation": "is violated", "incomplete": "could not be checked in full"}[outcome]
    assert f">The layout contract {heading}</h1>" in page
    result.stdout.fnmatch_lines([f"config {report['config']}", f"{outcome}: the layout contract {heading}*"])
    assert page.count("not checked: ") == result.stdout.str().count("\nnot checked: ") == len(report["not_checked"])
    return result.ret, outcome, [gap["why"] for gap in report["not_checked"]]


RUNS = {
    "right": ({}, (), (0, "holds", [])),
    "right and strict": ({"top": STRICT}, (), (0, "holds", [])),
    "wrong": ({"function": "wrong"}, (), (1, "violation", [])),
    "known to be wrong": ({"function": "wrong", "keys": 'xfail = {"*" = "known"}'}, (), (0, "holds", [])),
    "stale xfail": ({"keys": 'xfail = {"*" = "known"}'}, (), (1, "incomplete", [])),
    "an error": ({"function": "raises_some"}, (), (1, "incomplete", [])),
    "pytest.fail": ({"function": "fails"}, (), (1, "incomplete", [])),
    "some skipped": ({"function": "skips_some"}, (), (0, "incomplete", ["skipped"])),
    "some skipped, strict": ({"function": "skips_some", "top": STRICT}, (), (1, "incomplete", ["skipped"])),
    "all skipped": ({"function": "skips_as_unittest"}, (), (1, "incomplete", ["skipped"])),
    "skipped in a child": ({"function": "skips_some", "keys": "isolate = true"}, (), (0, "incomplete", ["skipped"])),
    "deselected": ({}, ("-k", "narrow"), (0, "incomplete", ["deselected"])),
    "deselected, strict": ({"top": STRICT}, ("-k", "narrow"), (1, "incomplete", ["deselected"])),
    "none selected": ({}, ("-k", "nothing"), (5, "incomplete", ["deselected"])),
    "only set up": ({}, ("--setup-only",), (1, "incomplete", ["deselected"])),
    "stopped at a failure": ({"function": "wrong"}, ("-x",), (1, "violation", ["interrupted"])),
    "Ctrl-C": ({"function": "stops"}, (), (2, "incomplete", ["interrupted"])),
}


@pytest.mark.parametrize(("keywords", "arguments", "expected"), RUNS.values(), ids=RUNS)
def test_one_outcome_decides_the_status_the_summary_and_the_reports(pytester, project, keywords, arguments, expected):
    project(**keywords)
    assert claims(pytester, *arguments) == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_deselected_cases_are_not_called_interrupted(pytester, project, workers):
    project("stops")
    options = ("-p", "no:hypothesispytest", "--layout-report=r.json", "-k", "not narrow", *workers)
    pytester.runpytest_subprocess(*options)
    gaps = {gap["why"]: gap["what"] for gap in json.loads((pytester.path / "r.json").read_bytes())["not_checked"]}
    assert gaps["deselected"] == ["s/Q8_0/narrow/4x96"]
    assert "s/Q8_0/shape/33x288" in gaps["interrupted"] and "s/Q8_0/narrow/4x96" not in gaps["interrupted"]


def test_cases_that_passed_last_time_are_not_called_interrupted(pytester, project):
    project("wrong")
    run(pytester, "--layout-conformance")
    assert claims(pytester, "--lf", "-x") == (1, "violation", ["deselected", "interrupted"])


def test_ctrl_c_during_collection_deselects_nothing(pytester, project):
    pytester.makeconftest("def pytest_itemcollected(): raise KeyboardInterrupt")
    assert claims(pytester) == (2, "incomplete", ["interrupted"])


@pytest.mark.parametrize(("top", "status"), [("", 0), (STRICT, 1)])
def test_cases_that_the_limits_rule_out_are_named(pytester, project, top, status):
    project(top=top, keys="rows_multiple = 8192")
    assert claims(pytester, "--layout-level=standard", "-k", "narrow")[:2] == (status, "incomplete")
    gaps = json.loads((pytester.path / "r.json").read_bytes())["not_checked"]
    assert [gap["what"] for gap in gaps if gap["why"] == "unfitted"] == [
        ["s/Q8_0/shape/8192x11008", "s/Q8_0/thin/8192x65568"]
    ]


def test_a_declaration_alone_is_not_a_judgement(pytester, project):
    other = config("skips").partition("\n")[2].replace("subjects.s", "subjects.t") + 'source = "INPUT_BLOCK_MAJOR"'
    project("skips", keys=f'feeds = "t"\n{other}')
    assert claims(pytester)[:2] == (1, "incomplete")
    assert '"passed"' in (pytester.path / "r.json").read_text()


@pytest.mark.parametrize(
    ("function", "options", "claimed"),
    [
        ("wrong", "", (0, "holds")),
        ("good", "strict=True", (1, "incomplete")),
        ("wrong", "raises=KeyError", (1, "violation")),
    ],
)
def test_pytests_own_marker_shows_in_the_report(pytester, project, function, options, claimed):
    project(function)
    marker = f"pytest.mark.xfail(reason='bug 7', {options})"
    pytester.makeconftest(f"import pytest\ndef pytest_itemcollected(item): item.add_marker({marker})")
    assert claims(pytester)[:2] == claimed
    cases = json.loads((pytester.path / "r.json").read_text())["cases"]
    assert {case["reason"] for case in cases if case["outcome"] == "xfailed"} == ({"bug 7"} if not options else set())


@pytest.mark.parametrize("keys", ["", "isolate = true"])
def test_an_adapter_may_skip_as_it_is_imported(pytester, project, keys):
    pytester.makepyfile(on_gpu="import pytest\npack = pytest.importorskip('no_such_driver').pack")
    other = config("pack", module="on_gpu").partition("\n")[2].replace("subjects.s", "subjects.gpu")
    project(keys=other + keys)
    assert claims(pytester) == (0, "incomplete", ["skipped"])
    for command in (["smoke"], ["identify", "gpu"], ["replay", "gpu/Q8_0/wide/4x96"]):
        result = cli(*command)
        assert result.exit_code == 2 and "no_such_driver" in result.output


def test_ctrl_c_is_not_a_violation_on_the_command_line(project):
    project("stops")
    assert cli("replay", "s/Q8_0/shape/7x96").exit_code == 130


def test_replay_takes_the_id_of_a_higher_level(pytester):
    pytester.makepyfile(
        quantizer="import gguf\ndef q(values, name): return gguf.quantize(values, gguf.GGMLQuantizationType[name])"
    )
    (pytester.path / CONFIG).write_text('[subjects.s]\nrole = "quantize"\npython = "quantizer:q"\nformats = ["Q8_0"]')
    assert cli("replay", "s/Q8_0/steps/64x96").output == "passed: s/Q8_0/steps/64x96\n"


def test_a_bare_last_failed_runs_the_cases_that_failed_at_their_level(pytester, project):
    pytester.makepyfile("def test_own(): assert 1")
    project("tall")
    assert run(pytester, "--layout-level=thorough", "-k", "1027x").ret == 1
    assert run(pytester, "--lf").parseoutcomes()["failed"] == 1
    project("good")
    assert run(pytester, "--lf").ret == 0
    run(pytester, "--lf").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--layout-fuzz-seed=3"], "needs --layout-fuzz"),
        (["--layout-bundle="], "the path is empty"),
        (["--layout-gguf="], "the path is empty"),
        (["--layout-repro=claims.py/saved"], "must be a folder"),
        (["--layout-report=claims.py/r.json"], "cannot be written"),
        (["--layout-conformance", "a", "b"], "one run takes one config"),
        ([CONFIG, "b"], "one run takes one config"),
    ],
)
def test_what_cannot_be_used_is_refused(pytester, project, arguments, words):
    project(folder="a")
    project(folder="b")
    result = run(pytester, *arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and words in result.stderr.str()


def test_a_named_file_is_run_under_its_own_folders_config(pytester, project):
    project("wrong", folder="b")
    pytester.makepyfile(**{"b/tests/test_own": "def test_own(): assert 1"})
    assert claims(pytester, "b/tests/test_own.py")[:2] == (1, "violation")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Layout-Conformance.TOML", ""),
        (".layout-conformance.toml", ""),
        ("layout-conformence.toml", ""),
        ("layout-conformance.toml.txt", ""),
        ("pyproject.toml", "[tool.layout-conformence]"),
        ("pyproject.toml", "[layout-conformance.subjects]"),
    ],
)
def test_a_misspelt_config_is_not_passed_over(pytester, project, monkeypatch, name, text):
    monkeypatch.chdir(folder := pytester.mkdir("below"))
    (folder / "other.toml").write_text("")
    assert cli("smoke").exit_code == 0
    (folder / name).write_text(text)
    result = cli("smoke")
    assert result.exit_code == 2 and "would be ignored" in result.output


def test_two_configs_in_one_folder_are_refused_unless_one_is_named(pytester, project):
    pytester.makepyprojecttoml("[tool.layout-conformance]")
    assert "both hold a config" in run(pytester, "--layout-conformance").stderr.str()
    assert run(pytester, CONFIG).ret == 0


@pytest.mark.parametrize("breakage", ["no config", "conftest", "another report"])
def test_no_report_outlives_its_run(pytester, project, breakage):
    claims(pytester)
    arguments = ["--layout-report=r.json", "--layout-report=r.html"]
    if breakage == "no config":
        (pytester.path / CONFIG).unlink()
    elif breakage == "conftest":
        pytester.makeconftest("import no_such_module")
    else:
        arguments.insert(0, "--layout-report=r.txt")
    assert run(pytester, *arguments).ret == pytest.ExitCode.USAGE_ERROR
    assert not list(pytester.path.glob("r.*"))


def test_no_reproduction_outlives_its_fault(pytester, project):
    for function, count in (("wrong", 1), ("good", 0)):
        project(function)
        run(pytester, "--layout-repro=saved", "-k", "narrow")
        assert len(list(pytester.path.glob("saved/*"))) == count


def test_a_report_replaces_only_a_report_and_goes_through_a_link(pytester, project):
    (pytester.path / "index.html").write_text("<html>mine")
    assert run(pytester, "--layout-report=index.html").ret == pytest.ExitCode.USAGE_ERROR
    assert (pytester.path / "index.html").read_text() == "<html>mine"
    (pytester.path / "r.json").symlink_to("kept/latest.json")
    assert claims(pytester) == claims(pytester) == (0, "holds", [])
    assert (pytester.path / "r.json").is_symlink()


def test_a_subjects_text_is_never_a_command_to_the_ci(pytester, project):
    project("loud")
    output = run(pytester, "--layout-conformance", "-x").stdout.str() + cli("smoke").output
    assert "task.complete" in output and not re.search(r"^\s*::|##(vso)?\[", output, re.MULTILINE)


def test_a_failure_reads_well_in_a_windows_code_page(pytester, monkeypatch):
    assert cli("init").exit_code == 0
    assert STRICT in (pytester.path / CONFIG).read_text()
    adapter = pytester.path / "layout_adapter.py"
    adapter.write_text(adapter.read_text().replace("return x @", "return x[::-1] @"))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    result = pytester.runpytest_subprocess("--layout-level=quick", "-k", "kernel and Q8_0 and narrow")
    result.stdout.fnmatch_lines(["  rule 5 *W^T*"])
    assert result.stdout.str().isascii()


def test_files_that_only_look_a_little_like_a_config_are_left_alone(pytester, project, monkeypatch):
    monkeypatch.chdir(folder := pytester.mkdir("below"))
    for name in ("conformance.toml", f"{CONFIG}.example"):
        (folder / name).write_text("")
    assert cli("smoke").exit_code == 0


def test_last_failed_keeps_each_configs_failures(pytester, project):
    pytester.makeini("[pytest]")
    for folder in "ab":
        project("wrong", folder=folder)
        assert run(pytester, "--layout-conformance", folder).ret == 1
    assert "one run takes one config" in run(pytester, "--lf").stderr.str()
    project("good", folder="b")
    assert (run(pytester, "--lf", "b").ret, run(pytester, "--lf").ret) == (0, 1)


def test_a_report_that_cannot_be_written_leaves_no_other_that_holds(pytester, project):
    pytester.makeconftest("import os\ndef pytest_runtestloop(): os.mkfifo('late.json')")
    assert claims(pytester, "--layout-report=late.json") == (1, "incomplete", [])

"""The plugin, driven as a downstream project drives it."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from contract_fixtures import load_contract
from contract_fixtures.spec.schema import check_schema
from layout_conformance.cli import main

ADAPTER = """
import gguf

def grid(weight):
    out, in_ = weight.shape
    if in_ % 32:
        raise ValueError("ragged")
    return out, in_ // 32, 18

def pack(weight):
    return weight.data.reshape(grid(weight)).transpose(1, 0, 2).tobytes()

def relabel(weight):
    return weight.data

def rotate(weight):
    return weight.data.reshape(-1, 18)[::-1]

def row_major(weight, x):
    return x @ gguf.dequantize(weight.data.reshape(weight.shape[0], -1), gguf.GGMLQuantizationType.Q4_0).T

def kernel(weight, x):
    out, blocks, size = grid(weight)
    rows = weight.data.reshape(blocks, out, size).transpose(1, 0, 2).reshape(out, -1)
    return x @ gguf.dequantize(rows, gguf.GGMLQuantizationType.Q4_0).T

def halved(weight, x):
    return kernel(weight, x) / 2

def broken(weight):
    raise RuntimeError("no device")
"""
PACKER = """
contract = ">=1.0,<2"
level = "quick"

[subjects.packer]
role = "convert"
python = "adapter:pack"
formats = ["q4_0"]
layout = "input_block_major"
"""
KERNEL = """feeds = "kernel"

[subjects.kernel]
role = "matmul"
python = "adapter:kernel"
formats = ["Q4_0"]
layout = "INPUT_BLOCK_MAJOR"
"""
CASES, MOVING = 18, 17  # of the packer; and those in which the two orders differ
FIRST = "layout-conformance.toml::packer/Q4_0/narrow/4x96"
UNMOVED = PACKER.replace(":pack", ":relabel")


@pytest.fixture
def project(pytester):
    import gguf  # noqa: F401 - pytester unloads what a run imports, and NumPy cannot be imported twice

    import layout_conformance.collection  # noqa: F401

    def write(config=PACKER, name="layout-conformance.toml"):
        pytester.makepyfile(adapter=ADAPTER)
        (pytester.path / name).write_text(config, encoding="utf-8")

    write()
    return write


def run(pytester, *arguments):
    return pytester.runpytest("--layout-conformance", "-p", "no:hypothesispytest", *arguments)


def report_of(pytester, *arguments):
    result = run(pytester, "--layout-report", "out/r.json", *arguments)
    report = json.loads((pytester.path / "out/r.json").read_text())
    check_schema(report, "report", "r.json")
    return result, report


def faults(report, prefix=""):
    cases = [case for case in report["cases"] if case["id"].startswith(prefix)]
    return {case["diagnosis"]["fault"] for case in cases if case["diagnosis"]}


def test_a_project_with_no_test_files_passes_and_gets_a_table(pytester, project):
    project(PACKER + "guards = true\n" + KERNEL)
    result, report = report_of(pytester)
    assert result.ret == 0
    result.stdout.re_match_lines([r" +packer +kernel", r"Q4_0 +ok \(\d+\) +ok \(\d+\)"])
    assert report["contract"] == load_contract().version
    first = {"id": "packer/Q4_0/narrow/4x96", "subject": "packer", "format": "Q4_0", "outcome": "passed"}
    assert report["cases"][0].items() >= {**first, "diagnosis": None}.items()
    assert {"pair", "feeds", "short", "ragged", "stale"} <= {case["id"].split("/")[2] for case in report["cases"]}


@pytest.mark.parametrize("arguments", [(), (".",), ("tests",), ("--ignore-glob=*.toml",), ("-o", "testpaths=tests")])
def test_cases_run_once_beside_the_projects_own_tests(pytester, project, arguments):
    pytester.makepyfile(**{"tests/test_own": "def test_own(): assert 1"})
    run(pytester, *arguments).assert_outcomes(passed=CASES + 1)


def test_nothing_happens_without_the_flag(pytester, project):
    pytester.makepyfile("import sys\ndef test_light(): assert not {'numpy', 'contract_fixtures'} & set(sys.modules)")
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)


def test_selection_options(pytester, project):
    project(UNMOVED)
    run(pytester, "-k", "narrow").assert_outcomes(failed=1, deselected=CASES - 1)
    run(pytester, "-x").assert_outcomes(failed=1)
    run(pytester, "--collect-only", "-q").stdout.fnmatch_lines([FIRST])
    pytester.runpytest(FIRST).assert_outcomes(failed=1)
    run(pytester).assert_outcomes(failed=MOVING, passed=CASES - MOVING)
    assert run(pytester, "--lf").parseoutcomes().keys() - {"deselected"} == {"failed"}
    assert run(pytester, "--lf").parseoutcomes()["failed"] == MOVING


@pytest.mark.parametrize("with_ini", [False, True])
def test_a_run_from_a_subfolder(pytester, project, monkeypatch, with_ini):
    project(UNMOVED)
    if with_ini:
        pytester.makeini("[pytest]")
    pytester.makepyfile(**{"deep/er/test_own": "def test_own(): assert 0"})
    monkeypatch.chdir(pytester.path / "deep/er")
    result = run(pytester)
    result.assert_outcomes(failed=MOVING + 1, passed=CASES - MOVING)
    pytester.runpytest(re.search(r"FAILED (\S+toml\S+)", result.stdout.str())[1]).assert_outcomes(failed=1)
    run(pytester)
    assert run(pytester, "--lf").parseoutcomes()["failed"] == MOVING + 1


def test_a_project_with_its_own_conformance_package(pytester, project):
    pytester.makepyfile(
        **{
            "conformance/__init__": "MINE = 1",
            "conformance/test_it": "from conformance import MINE\ndef test_it(): assert MINE",
        }
    )
    run(pytester).assert_outcomes(passed=CASES + 1)


@pytest.mark.slow
def test_two_workers_give_the_same_reports(pytester, project):
    project(UNMOVED)
    result = pytester.runpytest_subprocess("--layout-conformance", "-n2", "--layout-report=x.json", "--junitxml=j.xml")
    result.assert_outcomes(failed=MOVING, passed=CASES - MOVING)
    result.stdout.fnmatch_lines([f"Q4_0*wrong-layout ({MOVING}/{CASES})"])
    assert json.loads((pytester.path / "x.json").read_text()) == report_of(pytester)[1]
    found = [each.text for each in ElementTree.parse(pytester.path / "j.xml").iter("failure")]
    assert len(found) == MOVING
    assert all("wrong-layout" in text for text in found)


def test_one_fault_is_printed_once_with_a_map_and_a_rule(pytester, project):
    project(UNMOVED)
    text = run(pytester).stdout.str()
    assert text.count("rule 3") == 1
    assert re.search(r"0\.0 1\.0 2\.0 3\.0 +0\.0 0\.1 0\.2 1\.0", text)
    assert f"repeat those above: {MOVING - 1}" in text
    assert "layout_conformance" not in text


def test_a_pair_is_named_for_what_it_does_together(pytester, project):
    project(PACKER + KERNEL.replace(":kernel", ":row_major"))
    report = report_of(pytester)[1]
    assert (faults(report, "packer"), faults(report, "kernel")) == ({"permuted-twice"}, {"wrong-layout"})
    project(PACKER + KERNEL.replace(":kernel", ":row_major").replace("INPUT_BLOCK", "ROW"))
    report = report_of(pytester)[1]
    assert (faults(report, "packer"), faults(report, "kernel")) == ({"layout-mismatch"}, set())


def test_xfail_excuses_a_mismatch_and_nothing_else(pytester, project):
    project(UNMOVED + 'xfail = { "*/Q4_0/*" = "known" }')
    result, report = report_of(pytester)
    result.assert_outcomes(xfailed=MOVING, passed=CASES - MOVING)
    assert (result.ret, report["cases"][0]["outcome"], faults(report)) == (0, "xfailed", {"wrong-layout"})
    project(PACKER.replace(":pack", ":broken") + 'xfail = { "*" = "known" }')
    result, report = report_of(pytester)
    assert {case["outcome"] for case in report["cases"]} == {"error"}
    assert result.stdout.str().count("in broken") == 1


@pytest.mark.parametrize("pattern", ["Q4_0/*", "no/such/case"])
def test_a_stale_xfail_is_an_error_in_a_whole_run_only(pytester, project, pattern):
    project(PACKER + f'xfail = {{ "{pattern}" = "fixed" }}')
    result = run(pytester)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["error: *is stale*"])
    assert run(pytester, "-k", "narrow").ret == 0


def test_config_in_pyproject_with_crlf_and_a_byte_order_mark(pytester, project):
    (pytester.path / "layout-conformance.toml").write_text(PACKER, encoding="utf-8-sig", newline="\r\n")
    run(pytester).assert_outcomes(passed=CASES)
    (pytester.path / "layout-conformance.toml").unlink()
    project(
        "[tool.layout-conformance]" + PACKER.replace("[subjects", "[tool.layout-conformance.subjects"), "pyproject.toml"
    )
    run(pytester).assert_outcomes(passed=CASES)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("formats", "fromats", "subjects.packer.fromats: *did you mean 'formats'"),
        ("q4_0", "Q4K", "subjects.packer.formats: *did you mean 'Q4_K'"),
        ("input_block_major", "INPUT_MAJOR", "subjects.packer.layout: *did you mean 'INPUT_BLOCK_MAJOR'"),
        ("convert", "converter", "subjects.packer.role: *did you mean 'convert'"),
        ("adapter:", "adaptor:", "subjects.packer.python: *did you mean 'adapter'"),
        (":pack", ":pakc", "subjects.packer.python: *did you mean 'pack'"),
        (">=1.0,<2", ">=2", "contract: *is at 1.*, outside '>=2'"),
        (">=1.0,<2", "one", "contract: *not a version range"),
        ('layout = "input_block_major"', "", "subjects.packer.layout: *never guessed"),
        ('["q4_0"]', "[]", "subjects.packer.formats: "),
        ("role =", 'feeds = "packer"\nrole =', "subjects.packer.feeds: *another"),
        ("role =", "timeout = 3\nrole =", "subjects.packer.timeout: *isolate"),
        ("role =", "rows_multiple = 65536\nin_multiple = 65536\nrole =", "subjects.packer: *no case that tells"),
        ("role =", 'level = "quick"\nrole =', "subjects.packer.level: *at the top"),
        ('["q4_0"]', '"Q4_0"', "subjects.packer.formats: 'Q4_0' must be a list"),
        ("role =", "role", "not valid TOML*line 6"),
    ],
)
def test_a_config_mistake_gets_one_message(pytester, project, old, new, message):
    project(PACKER.replace(old, new))
    result = run(pytester)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: *layout-conformance.toml: {message}*"])
    assert len([line for line in result.errlines if line]) == 1


def test_the_flag_without_a_config_is_a_usage_error(pytester):
    result = run(pytester)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*layout-conformance init*"])


@pytest.mark.parametrize(
    ("function", "status", "text"),
    [
        ("pack", 0, "writes INPUT_BLOCK_MAJOR, as declared"),
        ("relabel", 1, "writes ROW_MAJOR (declared: INPUT_BLOCK_MAJOR)"),
        ("rotate", 1, "3.2 3.1 3.0 2.2"),
        ("broken", 2, "no device"),
    ],
)
def test_identify(project, function, status, text):
    project(PACKER.replace(":pack", f":{function}"))
    result = CliRunner().invoke(main, ["identify", "packer"])
    assert (result.exit_code, text in result.output) == (status, True), result.output


def test_explain():
    assert "plane(qh, 1, 32)[i] * 16" in CliRunner().invoke(main, ["explain", "q5_k"]).output
    result = CliRunner().invoke(main, ["explain", "Q5K"])
    assert (result.exit_code, "did you mean 'Q5_K'" in result.output) == (2, True)


def test_a_wrong_consumer_is_blamed_once_and_not_its_converter(pytester, project):
    project(PACKER + KERNEL.replace(":kernel", ":halved"))
    result = run(pytester)
    result.stdout.fnmatch_lines(["Q4_0 *constant-factor in kernel (3/*constant-factor (*"])
    assert result.stdout.str().count("rule 8") == 1


def test_a_run_that_cannot_start_leaves_no_old_report(pytester, project):
    assert report_of(pytester)[0].ret == 0
    project(PACKER.replace("convert", "x"))
    assert run(pytester, "--layout-report", "out/r.json").ret == pytest.ExitCode.USAGE_ERROR
    assert not (pytester.path / "out/r.json").exists()


def test_the_command_line_survives_a_pipe_that_cannot_encode_a_name(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    result = pytester.run(sys.executable, "-m", "layout_conformance", "init", "日本")
    assert (result.ret, "\\u65e5" in result.stdout.str()) == (0, True)


def test_commands_follow_the_configs_engine_from_a_subfolder(pytester, project, monkeypatch):
    interfaces = {"matmul": {"role": "matmul", "formats": ["Q4_0"], "layout": "PAIRS"}}
    contract = {"schema_version": 1, "name": "mine", "version": "1.0.0", "extends": ">=1", "interfaces": interfaces}
    project(PACKER + '[engine]\npath = "c.json"')
    for rows, status in ((2, 0), (4, 1)):
        (pytester.path / "c.json").write_text(json.dumps({**contract, "layouts": {"PAIRS": {"rows": rows}}}))
        assert "PAIRS" in CliRunner().invoke(main, ["explain", "Q4_0"]).output
        assert CliRunner().invoke(main, ["bundle", "release", "--unchecked"]).exit_code == status
        monkeypatch.chdir(pytester.mkdir(f"sub{rows}"))

"""What each release did and wrote still holds. Nothing under `recorded/` is ever written again."""

import hashlib
import json
import re
import shutil
import zipfile

import pytest

import recording
from bundle_tools import ROOT, built, bundle
from checkpoint_files import cli
from child_projects import run_pytest
from recording import FIRST_RELEASE, LATER_FORMATS, LEVELS, SECOND_RELEASE

RECORDED = json.loads((FIRST_RELEASE / "cases.json").read_bytes())
RECORDED_LATER = json.loads((SECOND_RELEASE / "cases.json").read_bytes())
FORMATS = [name.partition("/")[2] for name in RECORDED["quick"] if name.startswith("decode/")]
ENGINE, MODEL = FIRST_RELEASE / "engine-contract.json", FIRST_RELEASE / "model.gguf"
QUICKLY = {"quick": ["F16", "Q4_K", "IQ2_XS"], "standard": ["Q4_0"]}
QUICKLY_LATER = {("quick", "AWQ_B4_G128"), ("standard", "Q4_0")}


@pytest.mark.parametrize(
    ("level", "formats"),
    [
        *(pytest.param(level, formats, id=f"{level}-some") for level, formats in QUICKLY.items()),
        *(
            pytest.param(level, FORMATS[part::3], id=f"{level}-third{part}", marks=pytest.mark.slow)
            for level in LEVELS
            for part in range(3)
        ),
    ],
)
def test_every_role_has_the_recorded_case_ids_and_inputs(tmp_path, level, formats):
    recorded = {name: line for name, line in RECORDED[level].items() if name.partition("/")[2] in formats}
    assert recording.observe_cases(tmp_path, level, formats, suite=1) == recorded


@pytest.mark.parametrize(
    ("level", "format"),
    [
        pytest.param(level, format, marks=() if (level, format) in QUICKLY_LATER else pytest.mark.slow)
        for level, formats in LATER_FORMATS.items()
        for format in formats.split()
    ],
)
def test_the_second_revision_has_the_recorded_case_ids_and_inputs(tmp_path, level, format):
    recorded = {name: line for name, line in RECORDED_LATER[level].items() if name.partition("/")[2] == format}
    assert recording.observe_every_role(tmp_path, level, format, suite=2) == recorded


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "recorded"), [(1, RECORDED), (2, RECORDED_LATER)], ids=["0.1.0", "0.2.0"])
def test_an_engines_formats_and_a_models_tensors_have_the_recorded_cases(tmp_path, suite, recorded):
    assert recording.observe_engine(tmp_path, suite=suite) == recorded["engine"]


def as_of_contract(version, transcript):
    """The handshake names the installed contract, of which adapters may rely on the major version only."""
    return re.sub(r"contract=1\.\d+\.\d+", f"contract={version}", transcript)


@pytest.mark.slow
def test_an_adapter_gets_the_recorded_requests(tmp_path):
    transcript = recording.observe_wire(tmp_path, suite=1)
    assert as_of_contract("1.0.0", transcript) == (FIRST_RELEASE / "wire.txt").read_text()


@pytest.mark.slow
def test_an_adapter_of_any_role_gets_the_recorded_requests_of_the_second_revision(tmp_path_factory):
    observers = (recording.observe_wire, recording.observe_wire_of_every_role)
    transcript = "".join(observe(tmp_path_factory.mktemp("wire"), suite=2) for observe in observers)
    assert as_of_contract("1.2.0", transcript) == (SECOND_RELEASE / "wire.txt").read_text()


@pytest.mark.slow
def test_a_project_keeps_its_verdicts_and_its_reports_are_still_taken_for_reports(tmp_path):
    project = shutil.copytree(SECOND_RELEASE / "project", tmp_path / "project")
    before = json.loads((project / "report.json").read_bytes())["cases"]
    assert cli("xfail", project / "report.json").output == (project / "xfail.toml").read_text()
    config = project / "layout-conformance.toml"
    config.write_text("suite = 2\n" + config.read_text() + (project / "xfail.toml").read_text())
    done, cases = run_pytest(project, "--layout-report=report.html", "--layout-report=report.md")
    assert done.returncode == 0, done.stdout
    excused = [(case["id"], case["outcome"].replace("failed", "xfailed")) for case in before]
    assert [(case["id"], case["outcome"]) for case in cases] == excused


def test_the_c_project_that_init_wrote_passes(tmp_path, need):
    need("cc")
    with zipfile.ZipFile(FIRST_RELEASE / "c-project.zip") as archive:
        archive.extractall(tmp_path)
    done, cases = run_pytest(tmp_path, "--layout-level", "quick")
    assert done.returncode == 0 and len(cases) > 30


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE], ids=lambda release: release.name)
@pytest.mark.parametrize("name", ["bundle.zip", "engine-bundle.zip"])
def test_a_bundle_verifies_whole(release, name):
    status, output = bundle("verify", release / name)
    assert status == 0 and "what the installed contract generates" in output


def test_a_bundle_of_the_same_formats_from_today_needs_no_major_bump(tmp_path):
    status, output = bundle("diff", FIRST_RELEASE / "bundle.zip", built(tmp_path / "today.zip"))
    assert status == 0 and "no bump is required" in output


@pytest.mark.parametrize(
    ("contract", "releases"),
    [
        (ENGINE, FIRST_RELEASE / "engine-releases"),
        (SECOND_RELEASE / "engine-contract.json", SECOND_RELEASE / "engine-releases"),
        (ROOT / "examples/engine/tinyengine/contract.json", ROOT / "examples/engine/releases"),
    ],
)
def test_an_engines_release_record_needs_no_bump(contract, releases):
    status, output = bundle("check", "--contract", contract, "--releases", releases)
    assert status == 0 and "nothing changed" in output


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [("relayout.gguf", "INPUT_BLOCK_MAJOR", []), ("relayout-engine.safetensors", "PLANAR", ["--contract", ENGINE])],
)
def test_a_converted_model_opens_whole(tmp_path, name, layout, options):
    assert cli("audit", MODEL, FIRST_RELEASE / name, "--layout", layout, *options).exit_code == 0
    restored = tmp_path / "restored.gguf"
    assert cli("relayout", FIRST_RELEASE / name, restored, "--layout", "ROW_MAJOR", *options).exit_code == 0
    assert "holds: 3 as-declared" in cli("audit", MODEL, restored, "--layout", "ROW_MAJOR").output


@pytest.mark.parametrize(
    ("version", "digest"),
    [
        ("1.0.0", "3b93cfd102c6338ce984b4bdbceb2c1a"),
        ("1.1.0", "11bcfc857f52e41835c64df4d14f261d"),
        ("1.2.0", "38b9962c08070b522024356c002a2581"),
    ],
)
def test_the_record_of_a_released_contract_is_never_rewritten(version, digest):
    record = (ROOT / "releases" / f"{version}.json").read_bytes()
    assert hashlib.sha256(record).hexdigest()[:32] == digest

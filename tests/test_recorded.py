"""What release 0.1.0 did and wrote still holds. Nothing under `recorded/0.1.0` is ever written again."""

import hashlib
import json
import re
import zipfile

import pytest

import recording
from bundle_tools import ROOT, built, bundle
from checkpoint_files import cli
from child_projects import run_pytest
from recording import FIRST_RELEASE, LEVELS

RECORDED = json.loads((FIRST_RELEASE / "cases.json").read_bytes())
FORMATS = [name.partition("/")[2] for name in RECORDED["quick"] if name.startswith("decode/")]
ENGINE, MODEL = FIRST_RELEASE / "engine-contract.json", FIRST_RELEASE / "model.gguf"
QUICKLY = {"quick": ["F16", "Q4_K", "IQ2_XS"], "standard": ["Q4_0"]}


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


def test_an_engines_formats_and_a_models_tensors_have_the_recorded_cases(tmp_path):
    assert recording.observe_engine(tmp_path, suite=1) == RECORDED["engine"]


def test_an_adapter_gets_the_recorded_requests(tmp_path):
    # The handshake names the installed contract, of which adapters may rely on the major version only.
    transcript = re.sub(r"contract=1\.\d+\.\d+", "contract=1.0.0", recording.observe_wire(tmp_path, suite=1))
    assert transcript == (FIRST_RELEASE / "wire.txt").read_text()


def test_the_c_project_that_init_wrote_passes(tmp_path, need):
    need("cc")
    with zipfile.ZipFile(FIRST_RELEASE / "c-project.zip") as archive:
        archive.extractall(tmp_path)
    done, cases = run_pytest(tmp_path, "--layout-level", "quick")
    assert done.returncode == 0 and len(cases) > 30


@pytest.mark.parametrize("name", ["bundle.zip", "engine-bundle.zip"])
def test_a_bundle_verifies_whole(name):
    status, output = bundle("verify", FIRST_RELEASE / name)
    assert status == 0 and "what the installed contract generates" in output


def test_a_bundle_of_the_same_formats_from_today_needs_no_major_bump(tmp_path):
    status, output = bundle("diff", FIRST_RELEASE / "bundle.zip", built(tmp_path / "today.zip"))
    assert status == 0 and "no bump is required" in output


@pytest.mark.parametrize(
    ("contract", "releases"),
    [
        (ENGINE, FIRST_RELEASE / "engine-releases"),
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


def test_the_record_of_contract_1_0_0_is_never_rewritten():
    record = (ROOT / "releases/1.0.0.json").read_bytes()
    assert hashlib.sha256(record).hexdigest()[:32] == "3b93cfd102c6338ce984b4bdbceb2c1a"

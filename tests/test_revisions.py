"""Suite revisions: a later release adds cases and tightens tolerances, and nothing that is pinned notices."""

import json
import shutil
import zipfile

import pytest

from bundle_tools import built, git
from checkpoint_files import run_subject
from contract_fixtures.suite.revisions import NEWEST_REVISION
from kit_copy import KitCopy
from layout_conformance.errors import ConfigError
from recording import FIRST_RELEASE
from subjects import decode

NEXT = NEWEST_REVISION + 1
PLAN, TOLERANCE = "contract_fixtures/suite/plan.py", "contract_fixtures/suite/tolerance.py"
A_SHAPE = '    yield Probe("dense", name, (2 * unit, 3 * unit), 3)\n'
QUANTIZER_PLAN = ("contract_fixtures/suite/quantizer_inputs.py", "    return scope.select(wanted)")

ADAPTER = """
import gguf

KIND = gguf.GGMLQuantizationType.Q8_0

def matmul(weight, x):
    y = x @ gguf.dequantize(weight.data, KIND).reshape(weight.shape).T
    return -y if weight.shape[0] == 77 else y

def quantize(values, format):
    return gguf.quantize(values, KIND)
"""
SUBJECTS = """
[subjects]
kernel = {role = "matmul", python = "adapter:matmul", formats = ["Q8_0"], layout = "ROW_MAJOR"}
quantizer = {role = "quantize", python = "adapter:quantize", formats = ["Q8_0"]}
"""


def add_case(kit, since=NEXT, probe='"dense", name, (77, unit), 2'):
    kit.replace(PLAN, A_SHAPE, f"{A_SHAPE}    yield Probe({probe}, since={since})\n")


def add_revision(kit):
    add_case(kit)
    kit.replace("contract_fixtures/suite/revisions.py", f"REVISION = {NEWEST_REVISION}", f"REVISION = {NEXT}")
    kit.replace(TOLERANCE, "STEPS_ALLOWED = {", f"STEPS_ALLOWED = {{{NEXT}: 0.3, ")
    kit.replace(TOLERANCE, '    "dense": {1: ', f'    "dense": {{{NEXT}: (-20, -5), 1: ')
    name, line = QUANTIZER_PLAN
    kit.replace(name, line, f'    wanted.append(QuantizerProbe("steps", (77, unit), since={NEXT}))\n{line}')


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    kit = KitCopy(tmp_path_factory.mktemp("later"))
    add_revision(kit)
    return kit


def project(folder, top=""):
    (folder / "adapter.py").write_text(ADAPTER)
    (folder / "layout-conformance.toml").write_text(top + SUBJECTS)
    return folder


def test_an_unpinned_run_gets_the_new_case_and_the_tighter_tolerance(later, tmp_path):
    status, output, report = later.pytest(project(tmp_path))
    failed = {case["id"] for case in report["cases"] if case["outcome"] == "failed"}
    assert (status, report["suite"], report["newer_cases"]) == (1, NEXT, None)
    assert {"kernel/Q8_0/dense/77x32/b2", "quantizer/Q8_0/steps/4x96"} <= failed
    assert f"suite revision {NEXT}, the newest" in output


@pytest.mark.parametrize("pin", ["suite = 1", f"bundle = '{FIRST_RELEASE / 'bundle.zip'}'"], ids=["key", "bundle"])
def test_a_pinned_run_notices_nothing_but_says_how_many_cases_are_newer(later, tmp_path, pin):
    _, _, today = KitCopy(tmp_path / "today").pytest(project(tmp_path, pin))
    status, output, report = later.pytest(tmp_path)
    assert (status, report["suite"], report["cases"]) == (0, 1, today["cases"])
    assert report["newer_cases"] == today["newer_cases"] + 2
    assert f"suite revision 1, pinned: {report['newer_cases']} newer cases" in output


def test_an_engines_gate_and_bundle_notice_nothing(later, tmp_path):
    releases = shutil.copytree(FIRST_RELEASE / "engine-releases", tmp_path / "releases")
    engine = ("--contract", FIRST_RELEASE / "engine-contract.json")
    status, output = later.cli("bundle", "check", *engine, "--releases", releases)
    assert status == 0 and "nothing changed" in output
    status, output = later.cli("bundle", "verify", FIRST_RELEASE / "engine-bundle.zip")
    assert status == 0 and "what the installed contract generates" in output
    assert later.cli("bundle", "build", tmp_path / "new.zip", *engine)[0] == 0
    status, output = later.cli("bundle", "diff", FIRST_RELEASE / "engine-bundle.zip", tmp_path / "new.zip")
    assert status == 0 and f"suite revision {NEXT}" in output and "no bump is required" in output


def test_an_old_c_adapter_notices_nothing(later, tmp_path, need):
    need("cc")
    with zipfile.ZipFile(FIRST_RELEASE / "c-project.zip") as archive:
        archive.extractall(tmp_path)
    status, _, report = later.pytest(tmp_path)
    assert status == 0 and any("77x32" in case["id"] for case in report["cases"])


def test_a_key_and_a_bundle_that_pin_different_revisions_are_refused(later, tmp_path):
    project(tmp_path, f"suite = {NEXT}\nbundle = '{built(tmp_path / 'b.zip')}'")
    status, output = later.python(tmp_path, "-m", "pytest", "layout-conformance.toml")
    assert status == 4 and f"asks for revision {NEXT}, but the bundle" in output


@pytest.mark.parametrize(("value", "words"), [(NEXT, "upgrade the package"), (0, "like 1"), ('"1"', "like 1")])
def test_a_revision_that_does_not_exist_is_refused(tmp_path, value, words):
    with pytest.raises(ConfigError, match=f"suite: .*{words}"):
        run_subject(tmp_path, "decode", decode, ["Q8_0"], keys='layout = "ROW_MAJOR"', top=f"suite = {value}")


ONE_FORMAT = ("layout_conformance/revisions/gate.py", "released_formats(contract)", '["Q8_0"]')


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A kit that surveys one format, so that its gate is quick, with its records."""
    kit = KitCopy(tmp_path_factory.mktemp("released"))
    with kit.editing_contract() as contract:
        contract["formats"] = {name: contract["formats"][name] for name in ("F32", "Q8_0")}
        contract["layouts"] = {name: each for name, each in contract["layouts"].items() if "formats" not in each}
        del contract["families"], contract["tensor_layouts"]
    kit.replace(*ONE_FORMAT)
    status, output = kit.cli("bundle", "release")
    assert status == 0 and "suite-1.json" in output
    return kit


@pytest.fixture
def kit(released, tmp_path):
    copy = KitCopy(tmp_path)
    copy.replace(*ONE_FORMAT)
    shutil.copy(released.root / "contract_fixtures/contract.json", tmp_path / "contract_fixtures")
    shutil.copytree(released.root / "releases", tmp_path / "releases")
    return copy


SUITE = "contract_fixtures/suite"
CHANGES = {
    "quantizer bound": (TOLERANCE, "{1: 1.25", "{1: 0.3", "Q8_0/quantizer for f32 is tighter: 0.24 times"),
    "long rows": (TOLERANCE, "in_ / LONG_ROW", "in_ / LONG_ROW / 2", "Q8_0/long for f32 is tighter"),
    "thorough shape": (PLAN, "(1027, 4096)", "(1028, 4096)", "plain-matmul/Q8_0 changed (thorough)"),
    "stale": (f"{SUITE}/series.py", "grids[:, out // 2,", "grids[:, 0,", "plain-convert/Q8_0 changed"),
    "guard": (f"{SUITE}/bad_inputs.py", "size - 1,", "size - 2,", "plain-convert/Q8_0 changed"),
    "loader": (f"{SUITE}/loader_files.py", "seed=2", "seed=5", "plain-load/Q8_0 changed"),
    "quantizer input": (f"{SUITE}/quantizer_inputs.py", "[1::4]", "[2::4]", "plain-quantize/Q8_0 changed"),
    "model": (f"{SUITE}/real_weights.py", "REAL_BATCH = 16", "REAL_BATCH = 8", "drawn/Q8_0 changed (model)"),
}


@pytest.mark.parametrize(("name", "old", "new", "words"), CHANGES.values(), ids=CHANGES)
def test_the_kits_gate_refuses_a_change_to_a_recorded_revision(kit, name, old, new, words):
    kit.replace(name, old, new)
    status, output = kit.cli("bundle", "check")
    assert status == 1 and words in output and "in a new suite revision" in output


def test_a_new_revision_is_recorded_with_no_bump_and_no_other_change(kit):
    before = {path.name: path.read_bytes() for path in kit.root.glob("releases/*")}
    add_revision(kit)
    status, output = kit.cli("bundle", "check")
    assert status == 1 and f"suite-{NEXT}.json is missing" in output
    assert kit.cli("bundle", "release")[0] == kit.cli("bundle", "check")[0] == 0
    after = {path.name: path.read_bytes() for path in kit.root.glob("releases/*")}
    assert json.loads(after.pop(f"suite-{NEXT}.json"))["suite_revision"] == NEXT and after == before


def test_a_new_revision_cannot_move_a_case_to_another_level(kit):
    add_revision(kit)
    add_case(kit, probe='"dense", name, (1027, 4096), 129')
    status, output = kit.cli("bundle", "release")
    assert status == 1 and "dense/1027x4096/b129 is no longer at the level thorough" in output


def test_a_looser_bound_must_be_recorded_and_a_tag_catches_a_rewritten_record(kit, need):
    need("git")
    for arguments in (["init"], ["add", "releases"], ["commit", "-m", "Release"]):
        git(kit.root, *arguments)
    kit.replace(TOLERANCE, "{1: 1.25", "{1: 1.5")
    assert "out of date" in kit.cli("bundle", "check")[1]
    assert kit.cli("bundle", "release", "--against", "HEAD")[0] == 0
    kit.replace(TOLERANCE, "{1: 1.5", "{1: 0.3")
    shutil.rmtree(kit.root / "releases")
    assert kit.cli("bundle", "release")[0] == 0
    status, output = kit.cli("bundle", "check", "--against", "HEAD")
    assert status == 1 and "suite revision 1 at HEAD" in output

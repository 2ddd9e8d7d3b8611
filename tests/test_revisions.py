"""Suite revisions: a later release adds cases and tightens tolerances, and nothing that is pinned notices."""

import json
import shutil
import zipfile

import pytest

from bundle_tools import built, contents, git
from checkpoint_files import run_subject
from contract_fixtures.suite.revisions import NEWEST_REVISION
from kit_copy import KitCopy
from layout_conformance.errors import ConfigError
from recording import FIRST_RELEASE
from subjects import decode

NEXT = NEWEST_REVISION + 1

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


# What the copies of the kit run at startup.
NEXT_REVISION = f"""
from contract_fixtures.suite import revisions
revisions.NEWEST_REVISION = {NEXT}
"""
TOOLS = """
from dataclasses import replace
import numpy as np
from contract_fixtures.bundles import catalogue
from contract_fixtures.suite import bad_inputs, plan, real_weights, series, tolerance
from contract_fixtures.suite.plans import loader_files, quantize
from contract_fixtures.suite.probes import Probe

def alter(module, name, change):
    function = getattr(module, name)
    setattr(module, name, lambda *arguments, **keywords: change(function(*arguments, **keywords)))

def add_probe(rows, units, batch, since):
    shapes = plan._shapes
    plan._shapes = lambda format, level: [
        *shapes(format, level), Probe("dense", format.name, (rows, units * format.unit), batch, since=since)
    ]
"""
NEW_CASES_AND_TOLERANCES = f"""
add_probe(77, 1, 2, since={NEXT})
alter(quantize, "_of_blocks", lambda wanted: [*wanted, ("steps", (77, 32), {NEXT})])
tolerance.STEPS_ALLOWED[{NEXT}] = 0.3
tolerance.EXPONENTS["dense"][{NEXT}] = (-20, -5)
"""
LATER_RELEASE = (NEXT_REVISION, TOOLS, NEW_CASES_AND_TOLERANCES)
ONE_FORMAT = 'catalogue.released_formats = lambda contract: ["Q8_0"]'  # so that a record is quickly made
IN_COPY = ("--releases", "releases")


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    kit = KitCopy(tmp_path_factory.mktemp("later"))
    kit.at_startup(*LATER_RELEASE)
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


@pytest.mark.slow
@pytest.mark.parametrize("pin", ["suite = 1", f"bundle = '{FIRST_RELEASE / 'bundle.zip'}'"], ids=["key", "bundle"])
def test_a_pinned_run_notices_nothing_but_says_how_many_cases_are_newer(later, tmp_path, pin):
    _, _, today = KitCopy(tmp_path / "today").pytest(project(tmp_path, pin))
    status, output, report = later.pytest(tmp_path)
    assert (status, report["suite"], report["cases"]) == (0, 1, today["cases"])
    assert report["newer_cases"] == today["newer_cases"] + 2
    assert f"suite revision 1, pinned: {report['newer_cases']} newer cases" in output


@pytest.mark.slow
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


@pytest.fixture
def kit(tmp_path):
    return KitCopy(tmp_path)


def test_some_formats_cases_are_those_of_the_records(kit):
    status, output = kit.suite_gate("check", "--formats", "F16,Q4_1,Q6_K,NBITS_B4_G32_ZP")
    assert status == 0 and f"suite revision {NEWEST_REVISION} as recorded is kept" in output, output


CHANGES = {
    "quantizer bound": ("tolerance.STEPS_ALLOWED[1] = 0.3", "Q8_0/quantizer for f32 is tighter: 0.24 times"),
    "long rows": (
        "share = tolerance._base_share\n"
        "tolerance._base_share = lambda grade, accuracy, in_: share(grade, accuracy, in_ // 2)",
        "Q8_0/long for f32 is tighter",
    ),
    "thorough shape": (
        "alter(plan, '_shapes', lambda probes: [probe for probe in probes if probe.shape != (1027, 4096)])",
        "plain-matmul/Q8_0 changed (thorough)",
    ),
    "stale": ("alter(series, '_block_series', lambda grids: grids[::-1].copy())", "plain-convert/Q8_0 changed"),
    "guard": (
        "alter(bad_inputs, 'bad_weights', lambda bad: [replace(one, sizes=one.sizes[:1]) for one in bad])",
        "plain-convert/Q8_0 changed",
    ),
    "loader": ("loader_files._FILLER_KEY = 'general.license.url'", "plain-load/Q8_0 changed"),
    "quantizer input": ("alter(quantize, 'quantizer_values', np.negative)", "plain-quantize/Q8_0 changed"),
    "model": ("real_weights.REAL_BATCH = 8", "drawn/Q8_0 changed (model)"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "words"), CHANGES.values(), ids=CHANGES)
def test_the_kits_gate_refuses_a_change_to_a_recorded_revision(kit, change, words):
    kit.at_startup(TOOLS, change)
    status, output = kit.suite_gate("check", "--formats", "Q8_0")
    assert status == 1 and words in output and "in a new suite revision" in output


@pytest.fixture(scope="module")
def todays_records(tmp_path_factory):
    kit = KitCopy(tmp_path_factory.mktemp("released"))
    kit.at_startup(TOOLS, ONE_FORMAT)
    status, output = kit.suite_gate("record", *IN_COPY)
    assert status == 0 and "suite-1.json" in output
    return kit.root / "releases"


@pytest.fixture
def released(kit, todays_records):
    shutil.copytree(todays_records, kit.root / "releases")
    return kit


@pytest.mark.slow
def test_a_new_revision_is_recorded_with_no_other_change(released):
    before = contents(released.root / "releases")
    released.at_startup(*LATER_RELEASE, ONE_FORMAT)
    status, output = released.suite_gate("check", *IN_COPY)
    assert status == 1 and f"suite-{NEXT}.json is missing" in output
    assert released.suite_gate("record", *IN_COPY)[0] == released.suite_gate("check", *IN_COPY)[0] == 0
    after = contents(released.root / "releases")
    assert json.loads(after.pop(f"suite-{NEXT}.json"))["suite_revision"] == NEXT and after == before


@pytest.mark.slow
def test_a_new_revision_asks_no_bump_of_the_contract(kit):
    with kit.editing_contract() as contract:  # two formats, so that its bundle is quickly made
        contract["formats"] = {name: contract["formats"][name] for name in ("F32", "Q8_0")}
        contract["layouts"] = {name: each for name, each in contract["layouts"].items() if "formats" not in each}
        del contract["families"], contract["tensor_layouts"]
    assert kit.cli("bundle", "release")[0] == 0
    before = contents(kit.root / "releases")
    kit.at_startup(*LATER_RELEASE)
    assert kit.cli("bundle", "check")[0] == kit.cli("bundle", "release")[0] == 0
    assert len(before) == 1 and contents(kit.root / "releases") == before


@pytest.mark.slow
def test_a_new_revision_cannot_move_a_case_to_another_level(released):
    released.at_startup(*LATER_RELEASE, ONE_FORMAT, f"add_probe(1027, 128, 129, since={NEXT})")
    status, output = released.suite_gate("record", *IN_COPY)
    assert status == 1 and "dense/1027x4096/b129 is no longer at the level thorough" in output


@pytest.mark.slow
def test_a_looser_bound_must_be_recorded_and_a_tag_catches_a_rewritten_record(released, need):
    need("git")
    for arguments in (["init"], ["add", "releases"], ["commit", "-m", "Release"]):
        git(released.root, *arguments)
    released.at_startup(TOOLS, ONE_FORMAT, "tolerance.STEPS_ALLOWED[1] = 1.5")
    assert "out of date" in released.suite_gate("check", *IN_COPY)[1]
    assert released.suite_gate("record", *IN_COPY, "--against", "HEAD")[0] == 0
    released.at_startup(TOOLS, ONE_FORMAT, "tolerance.STEPS_ALLOWED[1] = 0.3")
    shutil.rmtree(released.root / "releases")
    assert released.suite_gate("record", *IN_COPY)[0] == 0
    status, output = released.suite_gate("check", *IN_COPY, "--against", "HEAD")
    assert status == 1 and "suite revision 1 at HEAD" in output


def test_a_record_of_some_formats_only_is_refused(kit):
    status, output = kit.suite_gate("record", *IN_COPY, "--formats", "Q8_0")
    assert status == 2 and "only for `check`" in output

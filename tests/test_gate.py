"""The release gate: records, bumps and git tags."""

import copy
import shutil

import pytest

from bundle_tools import (
    PLANAR,
    ROOT,
    bundle,
    contents,
    editing,
    generated,
    git,
)
from contract_fixtures import load_contract
from contract_fixtures.bundles import gate
from contract_fixtures.bundles.bundle import open_bundle
from contract_fixtures.bundles.releases import release_of
from contract_fixtures.suite import tolerance


@pytest.mark.slow
def test_todays_bytes_are_the_release_that_they_claim_to_be():
    status, output = bundle("check", "--releases", ROOT / "releases")
    assert status == 0, output


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """An engine's folder, with 1.0.0 released."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(PLANAR, tmp_path)
    gate.record(release_of(copy.deepcopy(generated(PLANAR, ())[0]), load_contract(PLANAR)), tmp_path / "releases")
    return tmp_path


def run(verb, *arguments):
    return bundle(verb, "--contract", "contract.json", *arguments)


def change_layout(engine, version):
    with editing(engine / "contract.json") as contract:
        contract["version"] = version
        contract["layouts"]["PLANAR"]["formats"]["Q3_P"] = [{"field": name} for name in ("d", "low", "high")]


def test_a_release_needs_its_bump_and_is_never_rewritten(engine):
    released = contents(engine / "releases")
    status, output = run("release", "goldens")
    assert status == 0 and "already recorded" in output
    goldens = contents(engine / "goldens")
    for version in ("1.0.0", "1.1.0"):
        change_layout(engine, version)
        status, output = run("release", "goldens")
        assert status == 1 and "the PLANAR bytes changed" in output
        assert (contents(engine / "releases"), contents(engine / "goldens")) == (released, goldens)
    change_layout(engine, "2.0.0")
    status, output = run("check")
    assert status == 1 and "no record of planar-engine 2.0.0" in output
    assert run("release", "goldens")[0] == run("check")[0] == 0
    assert (engine / "releases/1.0.0.json").read_bytes() == released["1.0.0.json"]
    assert open_bundle(engine / "goldens").contract.version == "2.0.0"


def test_a_corrected_tolerance_asks_no_bump_of_an_engine(engine, monkeypatch):
    monkeypatch.setitem(tolerance.EXPONENTS, "dense", {1: (-18, -4)})
    status, output = run("check")
    assert status == 0 and "none   the tolerance is looser" in output


@pytest.mark.slow
def test_a_built_in_format_that_joins_or_leaves_an_engines_layout_needs_a_bump(engine):
    with editing(engine / "contract.json") as contract:
        contract["layouts"]["PLANAR"]["formats"]["Q4_0"] = [{"field": "qs"}, {"field": "d"}]
    status, output = run("check")
    assert status == 1 and "minor  the layout PLANAR was added for Q4_0" in output
    with editing(engine / "contract.json") as contract:
        contract["version"] = "1.1.0"
    assert run("release")[0] == 0
    with editing(engine / "contract.json") as contract:
        del contract["layouts"]["PLANAR"]["formats"]["Q4_0"]
    status, output = run("check")
    assert status == 1 and "major  the layout PLANAR was removed for Q4_0" in output


def test_a_record_made_apart_from_its_history_is_still_judged(engine):
    change_layout(engine, "1.0.1")
    assert run("release", "--releases", "elsewhere")[0] == 0
    shutil.copy("elsewhere/1.0.1.json", "releases")
    status, output = run("check")
    assert status == 1 and "1.0.1 is not one" in output


@pytest.mark.slow
def test_a_git_tag_catches_a_hotfix_that_regenerates_the_records(engine, need, monkeypatch):
    need("git")
    project = engine / "größe dir"
    project.mkdir()
    for name in ("contract.json", "releases"):
        (engine / name).rename(project / name)
    git(engine, "init")
    git(engine, "commit", "--allow-empty", "-m", "Start")
    git(engine, "add", ".")
    git(engine, "commit", "-m", "Release")
    git(engine, "tag", "v1")
    monkeypatch.chdir(project)
    assert run("check", "--against", "v1")[0] == 0
    for ref, words in (("v9", "fetch it first"), ("--all", "not a commit"), ("v1~", "no release record")):
        status, output = run("check", f"--against={ref}")
        assert status == 2 and words in output
    change_layout(project, "1.0.0")
    shutil.rmtree("releases")
    status, output = run("release", "--against", "v1")
    assert status == 1 and "has been deleted" in output
    assert run("release")[0] == run("check")[0] == 0
    status, output = run("check", "--against", "v1")
    assert status == 1 and "requires a major bump" in output and "has been rewritten" in output


@pytest.mark.parametrize(("name", "text", "words"), [("1.0.0", "{", "not valid JSON"), ("3.0.0", None, "another name")])
def test_a_bad_record_is_refused(engine, name, text, words):
    (engine / f"releases/{name}.json").write_text(text or (engine / "releases/1.0.0.json").read_text())
    status, output = run("check")
    assert status == 2 and words in output

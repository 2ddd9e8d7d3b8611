"""The rules of `bundle diff`: each has a pair of bundles that fires it, and pairs that do not."""

import json
import shutil

import pytest

from bundle_tools import (
    PLANAR,
    built,
    bundle,
    case_of,
    editing,
    forge,
    prune,
    set_version,
)
from contract_fixtures.bundles import changes, gate
from contract_fixtures.bundles.bundle import open_bundle
from contract_fixtures.bundles.releases import release_of

STANDARD = "Q3_P/dense/4x96/b1"


def own(manifest, section):
    return manifest["contract"][section]


def standard(manifest):
    return case_of(manifest, STANDARD)


def forging(file):
    return lambda manifest, folder: forge(folder, manifest, file(standard(manifest)))


def altering(edit):
    return lambda manifest, _folder: edit(manifest)


def rename_fields(manifest):
    manifest["contract"] = json.loads(json.dumps(manifest["contract"]).replace('"low"', '"lo"'))


def move_files(manifest, folder):
    (folder / "Q3_P").rename(folder / "moved")
    for key in ("files", "cases"):
        manifest[key] = json.loads(
            json.dumps(manifest[key]).replace('"Q3_P/', '"moved/').replace('"id": "moved', '"id": "Q3_P')
        )


SPARE = {"role": "decode", "formats": ["Q8_0"], "layout": "ROW_MAJOR"}
# rule, the rule that the same pair fires the other way round, the edit, and words of the first's message
EDITS = [
    (
        "format-added",
        "format-removed",
        altering(lambda m: own(m, "formats").update(NEW=own(m, "formats")["Q3_P"])),
        "NEW was added",
    ),
    (
        "format-changed",
        "format-changed",
        altering(lambda m: own(m, "formats")["Q3_P"]["codes"].update(bias=-3)),
        "its codes changed",
    ),
    (
        "layout-added",
        "layout-removed",
        altering(lambda m: own(m, "layouts").update(PAIRS={"rows": 2})),
        "PAIRS was added",
    ),
    (
        "layout-changed",
        "layout-changed",
        altering(lambda m: own(m, "layouts")["PLANAR"]["formats"]["Q8_0"].reverse()),
        "bytes of Q8_0 in",
    ),
    (
        "interface-added",
        "interface-removed",
        altering(lambda m: own(m, "interfaces").update(spare=SPARE)),
        "spare was added",
    ),
    (
        "interface-role",
        "interface-role",
        altering(lambda m: own(m, "interfaces")["matmul"].update(role="decode")),
        "role decode, was matmul",
    ),
    (
        "interface-reads",
        "interface-reads",
        altering(lambda m: own(m, "interfaces")["matmul"].update(layout="ROW_MAJOR")),
        "matmul now reads ROW_MAJOR, was PLANAR",
    ),
    (
        "interface-operand",
        "interface-operand",
        altering(lambda m: own(m, "interfaces")["matmul"].update(bias=True)),
        "matmul now has bias = true, was none",
    ),
    (
        "interface-writes",
        "interface-writes",
        altering(lambda m: own(m, "interfaces")["upload"].update(layout="ROW_MAJOR")),
        "upload now writes ROW_MAJOR",
    ),
    (
        "interface-narrowed",
        "interface-widened",
        altering(lambda m: own(m, "interfaces")["matmul"]["formats"].pop()),
        "no longer takes Q3_P",
    ),
    ("revision-changed", "revision-changed", altering(lambda m: m.update(suite_revision=99)), "suite revision 99"),
    ("case-removed", "case-added", altering(lambda m: m["large_cases"].popitem()), "removed the case Q3_P/"),
    ("inputs-changed", "inputs-changed", forging(lambda case: case["layouts"]["ROW_MAJOR"]), "cases of Q3_P"),
    ("inputs-changed", "inputs-changed", forging(lambda case: case["activations"]), STANDARD),
    (
        "inputs-changed",
        "inputs-changed",
        altering(lambda m: m["large_cases"].update({"Q3_P/shape/1x32": "0" * 64})),
        "1x32",
    ),
    ("bytes-changed", "bytes-changed", forging(lambda case: case["layouts"]["PLANAR"]), "the PLANAR bytes changed"),
    ("values-changed", "values-changed", forging(lambda case: case["expected"]), STANDARD),
    ("values-changed", "values-changed", forging(lambda case: case["decoded"]), "expected values"),
    ("values-changed", "values-changed", altering(lambda m: standard(m).update(shape=[3, 128])), STANDARD),
    ("bounds-changed", "bounds-changed", forging(lambda case: case["bounds"]["bf16"]), STANDARD),
    ("files-removed", "files-added", altering(lambda m: standard(m)["layouts"].pop("PLANAR")), "the PLANAR files"),
    (
        "tolerance-loosened",
        "tolerance-tightened",
        altering(lambda m: standard(m)["tolerance"].update(f32=0.5)),
        STANDARD,
    ),
    (
        "tolerance-loosened",
        "tolerance-tightened",
        altering(lambda m: m["tolerances"].update({"wide/f16": 0.5})),
        "wide/f16",
    ),
]
MINOR = {"format-added", "layout-added", "interface-added", "interface-widened"}
NO_BUMP = {
    "revision-changed",
    "case-added",
    "files-added",
    "bounds-changed",
    "tolerance-loosened",
    "tolerance-tightened",
}


def release(folder):
    opened = open_bundle(folder)
    return release_of(opened.manifest, opened.contract)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = built(tmp_path_factory.mktemp("gate") / "old", PLANAR, ("Q3_P",))
    return folder, release(folder)


def edited(old, tmp_path, edit, version="1.0.0"):
    folder = shutil.copytree(old[0], tmp_path / "new")
    with editing(folder) as manifest:
        edit(manifest, folder)
        prune(folder, manifest)
        set_version(manifest, version)
    return folder


def numbered(release, version):
    return type(release)(version, release.contract, release.tolerances, release.cases, release.revision)


def test_every_rule_has_a_pair():
    assert {rule for edit in EDITS for rule in edit[:2]} == set(changes.RULES)


@pytest.mark.parametrize(("rule", "reverse", "edit", "words"), EDITS, ids=[edit[0] for edit in EDITS])
def test_a_pair_fires_its_rule_and_no_other(old, tmp_path, rule, reverse, edit, words):
    before, after = old[1], release(edited(old, tmp_path, edit))
    assert words in gate.judge(before, after).text
    for expected, first, second in ((rule, before, after), (reverse, after, before)):
        assert {change.rule for change in changes.changes(first, second)} == {expected}
        allowed = [gate.judge(first, numbered(second, each)).holds for each in ("1.0.0", "1.0.1", "1.1.0", "2.0.0")]
        assert allowed == [expected in NO_BUMP, expected in NO_BUMP, expected in MINOR | NO_BUMP, True]


def test_the_cases_that_an_older_revision_lacks_were_not_removed(old, tmp_path):
    def grow(manifest, _folder):
        manifest["suite_revision"] = 99
        manifest["large_cases"]["Q3_P/dense/9x64/b1"] = "0" * 64

    newer = edited(old, tmp_path, grow)
    assert bundle("diff", old[0], newer)[0] == bundle("diff", newer, old[0])[0] == 0


HARMLESS = {
    "purpose": altering(lambda m: standard(m).update(purpose="other words")),
    "description": altering(lambda m: own(m, "formats")["Q3_P"].update(description="other words")),
    "field names": altering(rename_fields),
    "order": altering(lambda m: [m["cases"].reverse(), own(m, "interfaces")["matmul"]["formats"].reverse()]),
    "extends": altering(lambda m: m["contract"].update(extends=">=1")),
    "paths": move_files,
    "unused built-in format": altering(lambda m: m["base_contract"]["formats"].update(Q4_0=own(m, "formats")["Q3_P"])),
}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_what_changes_no_byte_fires_no_rule(old, tmp_path, edit):
    status, output = bundle("diff", old[0], edited(old, tmp_path, edit, "1.0.1"))
    assert status == 0 and "nothing changed" in output


def test_what_the_built_in_contract_adds_costs_an_engine_nothing_but_what_it_changes_does(old, tmp_path):
    def grow(manifest, _folder):
        base = manifest["base_contract"]
        base["version"], base["formats"]["NEW"], base["layouts"]["PAIRS"] = (
            "1.99.0",
            base["formats"]["Q8_0"],
            {"rows": 2},
        )
        manifest["large_cases"]["Q3_P/dense/9x64/b1"] = "0" * 64

    new = edited(old, tmp_path, grow)
    status, output = bundle("diff", old[0], new)
    assert status == 0 and "none   added the case Q3_P/dense/9x64/b1" in output
    with editing(new) as manifest:
        manifest["base_contract"]["formats"]["Q8_0"]["codes"]["signed"] = False
    status, output = bundle("diff", old[0], new)
    assert status == 1 and "the format Q8_0 means something else" in output


@pytest.mark.parametrize(
    ("before", "after", "changed", "status", "words"),
    [
        ("0.40.0", "0.40.1", True, 1, "requires a major bump (rule 6), to 1.0.0"),
        ("0.40.0", "0.41.0", True, 1, "0.41.0 is not one"),
        ("0.40.0", "1.0.0", True, 0, "1.0.0 makes it"),
        ("0.9.0", "0.10.0", False, 0, "no bump is required"),
        ("0.10.0", "0.9.0", False, 1, "goes backwards"),
    ],
)
def test_diff_reads_versions_by_position_and_needs_no_installed_contract(
    tmp_path, before, after, changed, status, words
):
    with editing(built(tmp_path / "old")) as manifest:
        set_version(manifest, before)
    with editing(built(tmp_path / "new")) as manifest:
        set_version(manifest, after)
        if changed:
            forge(tmp_path / "new", manifest, case_of(manifest)["layouts"]["INPUT_BLOCK_MAJOR"])
    found, output = bundle("diff", tmp_path / "old", tmp_path / "new")
    assert found == status and words in output


def test_diff_looks_at_the_files_and_not_only_the_manifest(old, tmp_path):
    new = shutil.copytree(old[0], tmp_path / "new")
    next(new.glob("Q3_P/*.PLANAR.bin")).write_bytes(b"")
    status, output = bundle("diff", old[0], new)
    assert status == 1 and "cut short" in output


def test_diff_refuses_two_different_contracts(old, tmp_path):
    status, output = bundle("diff", old[0], built(tmp_path / "b.zip"))
    assert status == 2 and "different contracts" in output

"""Running subjects on a vendored bundle, and saving failures in bundle form."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bundle_tools import CASE, PLANAR, built, bundle, case_of, editing, forge, set_version
from contract_fixtures import ContractError, fixture, load_contract
from contract_fixtures.bundles import building
from contract_fixtures.bundles.bundle import write_bundle
from contract_fixtures.suite import calls
from contract_fixtures.suite.probes import Probe
from layout_conformance.config.load import load_config
from layout_conformance.reports.reproduction import write_reproduction
from layout_conformance.running.pinning import pin_bundle
from layout_conformance.running.runner import Suite

ADAPTER = """
import gguf
import numpy as np

def decode(weight):
    return gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]).reshape(weight.shape)

def matmul(weight, x):
    return x @ decode(weight).T

def short(weight):
    return weight.data[:-1]

def load(path, name):
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.name == name)
    return -gguf.dequantize(tensor.data, tensor.tensor_type)
"""
STORED, LARGE, UNLISTED = (Probe("dense", "Q8_0", shape, 1) for shape in ((4, 96), (32771, 64), (20, 96)))


def project(folder, role="matmul", function="matmul", layout="ROW_MAJOR", extra=""):
    (folder / "pinned_adapter.py").write_text(ADAPTER)
    (folder / "layout-conformance.toml").write_text(
        f'[subjects.s]\nrole = "{role}"\npython = "pinned_adapter:{function}"\nformats = ["Q8_0"]\n'
        f'layout = "{layout}"\n{extra}'
    )
    return folder / "layout-conformance.toml"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)


def reseed(monkeypatch):
    """Stand in for a later release whose generator gives other bytes."""
    monkeypatch.setattr(calls, "fixture", lambda *args, seed, **keywords: fixture(*args, seed=7, **keywords))


@pytest.mark.parametrize("limits", ["", "rows_multiple = 5\nmax_batch = 7"])
def test_a_pinned_run_has_every_case_of_a_plain_one(tmp_path, limits):
    config = load_config(project(tmp_path, extra=limits))
    pinned = Suite(replace(config, bundle=built(tmp_path / "b.zip")))
    assert [case.id for case in pinned.cases] == [case.id for case in Suite(config).cases]
    assert {pinned.run(case).outcome for case in pinned.cases} == {"passed"}


def test_the_option_pins_and_a_wrong_subject_still_fails(pytester):
    project(pytester.path, layout="INPUT_BLOCK_MAJOR")
    built(pytester.path / "vendored")
    result = pytester.runpytest("--layout-bundle", "vendored", "-k", "narrow")
    assert result.ret == 1 and "wrong-layout" in result.stdout.str()
    next(pytester.path.glob("vendored/Q8_0/*.bin")).unlink()
    result = pytester.runpytest("--layout-bundle", "vendored")
    assert result.ret == 4 and "is missing" in result.stderr.str()


def test_stored_cases_use_the_bundles_bytes_and_the_others_notice_a_changed_generator(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        reseed(patch)
        manifest, files = building.generate(load_contract(), ["Q8_0"])
    write_bundle(tmp_path / "b", manifest, files.data)
    inputs = pin_bundle(tmp_path / "b", load_contract()).inputs
    assert inputs(STORED, load_contract()).weight == fixture("Q8_0", seed=7).canonical
    with pytest.raises(ContractError, match="does not generate the pinned Q8_0/dense/32771x64/b1"):
        inputs(LARGE, load_contract())
    with pytest.raises(ContractError, match="cannot stand in"):
        inputs(UNLISTED, load_contract())


def test_a_format_that_the_bundle_lacks_or_wrong_values_in_it_are_errors(tmp_path):
    with editing(built(tmp_path / "b")) as manifest:
        forge(tmp_path / "b", manifest, case_of(manifest)["layouts"]["INPUT_BLOCK_MAJOR"])
    inputs = pin_bundle(tmp_path / "b", load_contract()).inputs
    with pytest.raises(ContractError, match="holds no Q4_0"):
        inputs(Probe("wide", "Q4_0", (4, 96)), load_contract())
    with pytest.raises(ContractError, match=f"disagrees with {CASE}"):
        inputs(STORED, load_contract())


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (
            lambda m: m["contract"]["interfaces"]["matmul"].update(layout="ROW_MAJOR"),
            "matmul now reads PLANAR, was ROW",
        ),
        (lambda m: m["tolerances"].update({"dense/f32": 0.5}), "tighter"),
        (lambda m: m["large_cases"].update({"Q8_0/dense/9x64/b1": "0" * 64}), "9x64/b1 would not be run"),
        (lambda m: m["contract"].update(name="other"), "a bundle of other"),
        (lambda m: m.update(suite_revision=999), "suite revision 999 is newer than this release"),
    ],
)
def test_a_contract_that_breaks_the_pinned_one_stops_the_run(tmp_path, edit, words):
    with editing(built(tmp_path / "b", PLANAR, ())) as manifest:
        edit(manifest)
    with pytest.raises(ContractError, match=words):
        pin_bundle(tmp_path / "b", load_contract(PLANAR))


@pytest.mark.parametrize(("pinned", "current"), [(PLANAR, PLANAR), (PLANAR, None), (None, PLANAR), (None, None)])
def test_an_older_and_smaller_bundle_still_pins(tmp_path, pinned, current):
    with editing(built(tmp_path / "b", pinned, ("Q8_0",))) as manifest:
        set_version(manifest, "0.3.0")
        del manifest["large_cases"][LARGE.id]
    contract = load_contract(current)
    inputs = pin_bundle(tmp_path / "b", contract).inputs
    for probe in (STORED, LARGE):
        assert inputs(probe, contract).weight == fixture("Q8_0", probe.shape).canonical


def first_failure(config):
    suite = Suite(load_config(config))
    verdicts = ((case, suite.run(case)) for case in suite.cases)
    return *next((case, verdict) for case, verdict in verdicts if verdict.trial), suite.config.contract


@pytest.mark.parametrize(
    ("role", "function", "layout"),
    [
        ("matmul", "matmul", "INPUT_BLOCK_MAJOR"),
        ("decode", "decode", "INPUT_BLOCK_MAJOR"),
        ("convert", "short", "INPUT_BLOCK_MAJOR"),
        ("load", "load", "ROW_MAJOR"),
    ],
)
def test_a_reproduction_is_a_bundle_that_holds_the_trial(tmp_path, role, function, layout):
    case, verdict, contract = first_failure(project(tmp_path, role, function, layout))
    folder = write_reproduction(tmp_path / "repro", case, verdict, contract, 1)
    assert bundle("verify", folder)[0] == 0
    failure, trial = json.loads((folder / "manifest.json").read_bytes())["failure"], verdict.trial
    assert (failure["case"], failure["layout"]) == (case.id, "ROW_MAJOR" if role == "convert" else layout)
    arrays = {
        name: np.fromfile(folder / each["path"], each["dtype"]).reshape(each["shape"])
        for name, each in failure["arrays"].items()
    }
    for name, array in {"given": trial.given.data, "expected": trial.answer.expected, "actual": trial.found}.items():
        assert np.array_equal(arrays[name], array)
    status, output = bundle("diff", folder, folder)
    assert status == 2 and "reproduction" in output


def test_any_case_id_gets_one_folder_of_its_own(tmp_path):
    case, verdict, contract = first_failure(project(tmp_path, "convert", "short"))
    names = ["../../up", "a/b", "a\\b", "A/B", "\x1b[2J\0", "größe", "\udc80", "x" * 5000, "a/b"]
    folders = {write_reproduction(tmp_path / "repro", replace(case, name=name), verdict, contract, 1) for name in names}
    assert len({folder.name.lower() for folder in folders}) == len(names) - 1
    assert folders == set((tmp_path / "repro").iterdir())


@pytest.mark.slow
def test_workers_save_every_failure(pytester):
    project(pytester.path, layout="INPUT_BLOCK_MAJOR")
    result = pytester.runpytest_subprocess("--layout-repro", "repro", "--layout-level", "quick", "-n", "2")
    assert len(list(pytester.path.glob("repro/*/manifest.json"))) == result.parseoutcomes()["failed"] > 5


def test_a_reproduction_that_cannot_be_saved_does_not_hide_the_failure(pytester):
    project(pytester.path, layout="INPUT_BLOCK_MAJOR")
    options = ("--layout-repro", "repro", "-k", "narrow", "-x")
    pytester.runpytest(*options)
    (next(pytester.path.glob("repro/*")) / "notes.txt").write_text("mine")
    output = pytester.runpytest(*options).stdout.str()
    assert "wrong-layout: s " in output and "saved   nothing:" in output and "write_bundle" not in output

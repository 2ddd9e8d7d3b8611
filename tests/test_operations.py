"""Experts, lookups, shards and fusions in every transport, in interfaces and in bundles; and native calls."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import operation_subjects
from bundle_tools import built, bundle, editing, forge
from child_projects import faults, outcomes, run_cases, run_pytest, write_config
from contract_fixtures import PackedWeight, load_contract
from contract_fixtures.suite.operands import pack_x
from layout_conformance.cli import main
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from layout_conformance.running.runner import Suite
from layout_conformance.subjects.c_signature import symbol_for
from layout_conformance.subjects.spec import SubjectSpec

HERE = Path(__file__).parent
FAULTS = {"experts": "wrong-expert", "lookup": "misplaced-rows", "shard": "wrong-part", "fuse": "part-order"}
OWN_CASES = ("/routed/", "/twice/", "/rows/", "/shard-", "/parts/")
ARGUMENTS = {
    "experts": ["w", "x", "ids", "y", "out", "in", "batch", "k"],
    "lookup": ["w", "rows", "y", "in", "batch"],
    "shard": ["w", "y", "out", "in", "axis", "rank", "world"],
    "fuse": ["w", "y", "heights", "count", "in"],
}
STRIDED = ["w", "w_byte_stride", "x", "x_stride", "y", "y_stride", "out", "in", "batch"]


@pytest.fixture(scope="module")
def native(need, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "kernels.so"
    subprocess.run([need("cc"), "-O1", "-shared", "-fPIC", "-o", path, HERE / "operation_kernels.c"], check=True)
    return {"library": str(path), "formats": ["F32"], "layout": "ROW_MAJOR"}


def subject(role, function, format="F32", way="python", **keys):
    reach = {
        "python": {"python": f"operation_subjects:{function}"},
        "isolate": {"python": f"operation_subjects:{function}", "isolate": True},
        "command": {"command": [sys.executable, str(HERE / "operation_subjects.py"), function]},
    }
    layout = "ROW_MAJOR" if format == "F32" else "CHECKPOINT"
    return {"role": role, "formats": [format], "layout": layout, **reach[way], **keys}


def run(folder, *parts, **subjects):
    return run_cases(write_config(folder, **subjects), *parts)


def messages(verdicts):
    return "\n".join(f"{each.message} {each.diagnosis and each.diagnosis.message}" for each in verdicts.values())


@pytest.mark.parametrize("way", ["python", "isolate", "command"])
@pytest.mark.parametrize("format", ["F32", "MLX_B4_G32"])
@pytest.mark.parametrize("role", FAULTS)
def test_a_right_subject_passes_and_its_twin_is_named(tmp_path, role, format, way):
    assert outcomes(run(tmp_path, s=subject(role, role, format, way))) == {"passed"}
    assert faults(run(tmp_path, *OWN_CASES, s=subject(role, f"wrong_{role}", format, way))) == {FAULTS[role]}


@pytest.mark.parametrize("role", FAULTS)
def test_c_functions_have_every_role(tmp_path, native, role):
    def table(wrong):
        return {"role": role, "symbol": role, "arguments": [*ARGUMENTS[role], wrong], **native}

    assert outcomes(run(tmp_path, s=table("0"))) == {"passed"}
    assert faults(run(tmp_path, *OWN_CASES, s=table("1"))) == {FAULTS[role].replace("part-order", "wrong-part")}


@pytest.mark.parametrize("way", ["python", "isolate", "command"])
def test_scales_that_are_not_cut_are_named(tmp_path, way):
    verdicts = run(tmp_path, s=subject("shard", "uncut_scales", "MLX_B4_G32", way))
    assert faults(verdicts) == {"mismatched-tensors"} and "leaves `scales` as large as before" in messages(verdicts)


def test_experts_can_read_a_private_layout(tmp_path):
    packer = subject("convert", "reverse", layout="OPAQUE", feeds="kernel")
    assert outcomes(
        run(tmp_path, packer=packer, kernel=subject("experts", "experts_of_reversed", layout="OPAQUE"))
    ) == {"passed"}
    assert "failed" in outcomes(
        run(tmp_path, "/routed/", packer=packer, kernel=subject("experts", "experts", layout="OPAQUE"))
    )


def test_a_lookup_is_never_asked_for_more_than_max_batch(tmp_path, monkeypatch):
    counts, right = [], operation_subjects.lookup
    monkeypatch.setattr(
        operation_subjects, "lookup", lambda weight, rows: counts.append(len(rows)) or right(weight, rows)
    )
    assert outcomes(run(tmp_path, s=subject("lookup", "lookup", max_batch=3))) == {"passed"}
    assert max(counts) == 3


@pytest.mark.parametrize("role", FAULTS)
def test_the_first_revision_has_none_of_these_roles(tmp_path, role):
    config = write_config(tmp_path, s=subject(role, role))
    config.write_text(f"suite = 1\n{config.read_text()}")
    with pytest.raises(ConfigError, match=f"suite revision 1 has no {role} case"):
        run_cases(config)


def test_cases_that_limits_make_too_large_are_listed(tmp_path):
    config = write_config(tmp_path, "standard", s=subject("shard", "shard", rows_multiple=256, in_multiple=2048))
    assert any("/w8" in name for name in Suite(load_config(config)).unfitted["s"])
    with pytest.raises(ConfigError, match="make every case of F32 too large"):
        run(tmp_path, s=subject("shard", "shard", rows_multiple=4096, in_multiple=4096))


@pytest.mark.slow
def test_smoke_reports_and_reproductions_take_them(tmp_path, monkeypatch):
    write_config(tmp_path, **{role: subject(role, f"wrong_{role}") for role in FAULTS})
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(main, ["smoke"]).exit_code == 0
    done, cases = run_pytest(tmp_path, "--layout-repro", "saved", "--layout-report", "r.html", PYTHONPATH=str(HERE))
    assert done.returncode == 1 and "takes the part of rank 0, for rank 1 of 2" in done.stdout
    assert {case["diagnosis"]["fault"] for case in cases if case["diagnosis"]} == set(FAULTS.values())
    saved = next((tmp_path / "saved").glob("experts-F32-routed*"))
    assert {"given", "x", "ids", "expected", "actual"} <= json.loads((saved / "manifest.json").read_bytes())["failure"][
        "arrays"
    ].keys()
    assert bundle("verify", saved)[0] == 0


def answers_of(root, case):
    """What the subjects here give for a bundle's case, read as docs/reference/bundles.md says, beside the call."""

    def array(entry):
        return np.fromfile(root / entry["path"], entry["dtype"]).reshape(entry["shape"])

    weights = [
        PackedWeight("F32", "ROW_MAJOR", each["shape"], (root / each["layouts"]["ROW_MAJOR"]).read_bytes())
        for each in case["weights"]
    ]
    for call in filter(lambda call: "expected" in call, case["calls"]):
        given = {name: array(each) for name, each in call["arrays"].items() if name != "heights"}
        if case["role"] == "shard":
            given = call["settings"] | {"axis": ("out", "in")[call["settings"]["axis"]]}
        first = weights if case["role"] in ("experts", "fuse") else weights[0]
        yield getattr(operation_subjects, case["role"])(first, **given), array(call["expected"]), call


def test_a_bundle_carries_their_cases(tmp_path):
    built(tmp_path / "b", formats=("F32",))
    cases = json.loads((tmp_path / "b/manifest.json").read_bytes())["operation_cases"]
    assert {case["role"] for case in cases} == set(FAULTS)
    for found, expected, call in (each for case in cases for each in answers_of(tmp_path / "b", case)):
        allowed = np.fromfile(tmp_path / "b" / call["bounds"]["f32"]).reshape(found.shape) if "bounds" in call else 0
        assert (abs(found - expected) <= allowed).all()
        if "weight" in call:
            assert found.tobytes() == (tmp_path / "b" / call["weight"]["layouts"]["ROW_MAJOR"]).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["ids", "bounds", "settings"])
def test_verify_sees_a_changed_case(tmp_path, change):
    folder = tmp_path / "b"
    built(folder, formats=("F32",))
    assert bundle("verify", folder)[0] == 0
    with editing(folder / "manifest.json") as manifest:
        call = manifest["operation_cases"][0]["calls"][0]
        if change == "settings":
            call["settings"]["k"] += 1
        else:
            path = call["bounds"]["f32"] if change == "bounds" else call["arrays"]["ids"]["path"]
            forge(
                folder,
                manifest,
                path,
                (2 * np.fromfile(folder / path, "<f8" if change == "bounds" else "<i4")).tobytes(),
            )
    status, output = bundle("verify", folder)
    assert status == 1 and "F32/routed/" in output


@pytest.mark.slow
def test_an_engines_interfaces_name_them_and_its_bundle_has_just_those(tmp_path, monkeypatch):
    interfaces = {role: {"role": role, "formats": ["F32"], "layout": "ROW_MAJOR"} for role in ("lookup", "shard")}
    contract = {"schema_version": 1, "name": "e", "version": "1.0.0", "extends": ">=1.2,<2", "interfaces": interfaces}
    (tmp_path / "contract.json").write_text(json.dumps(contract))
    monkeypatch.chdir(tmp_path)

    def release(shard):
        functions = {"lookup": "lookup", "shard": shard}
        config = write_config(
            tmp_path,
            **{
                role: {"implements": role, "python": f"operation_subjects:{name}", "xfail": {"*": "known"}}
                for role, name in functions.items()
            },
        )
        config.write_text(config.read_text() + '[engine]\npath = "contract.json"\n')
        return bundle("release", "goldens")

    status, output = release("wrong_shard")
    assert status == 1 and "wrong-part" in output
    assert release("shard")[0] == 0
    cases = json.loads((tmp_path / "goldens/manifest.json").read_bytes())["operation_cases"]
    assert {case["role"] for case in cases} == {"lookup", "shard"}


@pytest.mark.parametrize(
    ("ignored", "said"),
    [("0", None), ("1", "ignores `w_byte_stride`"), ("2", "ignores `x_stride`"), ("3", "between the rows of `y`")],
)
def test_rows_have_poison_between_them(tmp_path, native, ignored, said):
    verdicts = run(tmp_path, s={"role": "matmul", "symbol": "strided", "arguments": [*STRIDED, ignored], **native})
    assert faults(verdicts) == ({"out-of-bounds"} if said else set())
    assert said in messages(verdicts) if said else outcomes(verdicts) == {"passed"}


@pytest.mark.parametrize(("x", "outcome"), [("x:bf16", "passed"), ("x:f16", "failed")])
def test_a_dot_product_gets_one_row_and_activations_of_its_type(tmp_path, native, x, outcome):
    table = {"role": "matmul", "symbol": "dot_bf16", "arguments": ["w", x, "y", "in"], **native}
    assert outcomes(run(tmp_path, "/dense/", s=table)) == {outcome}


def test_q8_0_activations_are_ggufs():
    x = np.random.default_rng(0).standard_normal((3, 96), np.float32)
    contract = load_contract()
    packed = pack_x({"x": x}, contract.format("Q8_0"), contract.layout("ROW_MAJOR"), contract)
    np.testing.assert_array_equal(packed.data, gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0).reshape(-1))


@pytest.mark.slow
def test_a_missing_symbol_costs_only_its_format_and_setup_runs_first(tmp_path, native):
    table = {
        "role": "decode",
        "symbol": "row_{ggml}",
        "arguments": ["w", "y", "in"],
        **native,
        "formats": ["F16", "F32"],
    }
    verdicts = run(tmp_path, s={**table, "setup": "set_up"})
    assert {(name.split("/")[1], each.outcome) for name, each in verdicts.items()} == {
        ("F16", "error"),
        ("F32", "passed"),
    }
    assert "does not export 'row_f16'" in messages(verdicts)
    assert faults(run(tmp_path, "F32/wide", s=table)) == {"unwritten-rows"}
    assert "does not export 'set_upp'" in messages(run(tmp_path, "F32/wide", s={**table, "setup": "set_upp"}))


def test_ggmls_spelling():
    spec = SubjectSpec("s", "decode", (), symbol="{ggml}")
    assert [symbol_for(spec, name) for name in ("Q4_K", "IQ2_XXS", "Q4_0")] == ["q4_K", "iq2_xxs", "q4_0"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"arguments": ["w", "x:q8", "y", "in"]}, "unknown type of activations 'q8'"),
        ({"arguments": ["w", "x:f16", "y", "in"], "role": "quantize"}, "unknown quantize argument 'w'"),
        ({"arguments": ["x:f16", "y", "elements"], "role": "quantize"}, "only an integer takes a width"),
        ({"arguments": ["w", "x", "y", "in"], "layout": "INPUT_BLOCK_MAJOR"}, "only ROW_MAJOR has rows"),
        ({"arguments": STRIDED, "layout": "INPUT_BLOCK_MAJOR"}, "only blocks in ROW_MAJOR have rows"),
        ({"arguments": [*STRIDED, "x_byte_stride"]}, "give x_stride or x_byte_stride, not both"),
        ({"arguments": ["w", "y", "in", "batch"], "role": "lookup"}, "'rows' is missing"),
    ],
)
def test_arguments_that_cannot_work_are_refused(tmp_path, native, keys, said):
    with pytest.raises(ConfigError, match=said):
        run(tmp_path, s={"role": "matmul", "symbol": "strided", **native, **keys})

"""An engine's own formats of several tensors: their descriptions, bundles, pins and the gate."""

import json
import re
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from bundle_tools import ROOT, bundle, editing
from child_projects import faults, outcomes, run_cases, write_config
from contract_fixtures import ContractError, fixture, load_contract
from contract_fixtures.spec.families import merged
from layout_conformance.cli import main

PAGE = (
    (ROOT / "docs/reference/descriptions.md").read_text(encoding="utf-8").partition("## Your own formats of several")[2]
)
DOCUMENTED = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])


def contract_file(folder, patch=None):
    path = folder / "contract.json"
    path.write_text(json.dumps(merged(DOCUMENTED, patch) if patch else DOCUMENTED))
    return path


def of_row4(**patch):
    return {"families": {"ROW4": patch}}


def decode_row4(weight):
    codes = weight.tensors["codes"]
    nibbles = np.stack([codes >> 4, codes & 15], axis=2).reshape(len(codes), -1)[:, : weight.shape[1]]
    return (nibbles.astype(np.float32) - 8) * weight.tensors["scales"].astype(np.float32)[:, None]


def decode_row4_low_nibble_first(weight):
    weight.tensors["codes"] = weight.tensors["codes"] << 4 | weight.tensors["codes"] >> 4
    return decode_row4(weight)


def project(folder, function, top):
    config = write_config(folder, it={"role": "decode", "python": f"{__name__}:{function}", "formats": ["ROW4_BF16"]})
    config.write_text(top + config.read_text())
    return config


@pytest.mark.parametrize(
    ("function", "found"), [("decode_row4", set()), ("decode_row4_low_nibble_first", {"code-order"})]
)
def test_the_documented_family_is_checked_as_a_built_in_one_is(tmp_path, function, found):
    contract_file(tmp_path)
    verdicts = run_cases(project(tmp_path, function, 'engine = { path = "contract.json" }\n'))
    assert faults(verdicts) == found
    assert "error" not in outcomes(verdicts)


def test_explain_describes_it_and_its_layout(tmp_path):
    output = CliRunner().invoke(main, ["explain", "row4", "--contract", str(contract_file(tmp_path))]).output
    assert "`weight = (code - zero) * scale`" in output
    assert "ROW4 in `ROW4_BY_8`" in output


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        (
            of_row4(operands={"code": {"tensor": "code"}}),
            "operands.code: tensor: unknown tensor 'code'; did you mean 'codes'",
        ),
        (of_row4(operands={"scael": {"tensor": "scales"}}), "unknown key 'scael'; did you mean 'scale'"),
        (of_row4(operands={"code": {"order": "r | c/4 c%2"}}), "no gap or overlap"),
        (of_row4(operands={"code": {"order": "r | k"}}), "'k' is not a digit"),
        (of_row4(operands={"code": {"bits": 9}}), "cannot have 9 bits"),
        (of_row4(operands={"code": {"table": [1, 2]}}), r"table must hold 2 \*\* 4 numbers"),
        (of_row4(operands={"scale": {"per": [1, "G"]}}), "unknown variable 'G'"),
        (of_row4(operands={"scale": {"per": [1, 0]}}), "must be from 1 to"),
        (
            of_row4(tensors={"codes": {"shape": ["O", "I // 2"]}}),
            "takes 17 bytes, but the tensor `codes` uint8 .1, 16. has",
        ),
        (of_row4(tensors={"codes": {"shape": ["O", "__import__('os').getpid()"]}}), "has no value"),
        (of_row4(tensors={"codes": {"shape": ["O", "9 ** 9 ** 9"]}}), "has no value"),
        (of_row4(tensors={"codes": {"shape": ["O", "I // 0"]}}), "has no value"),
        (of_row4(tensors={"scales": {"dtype": "half"}}), "unknown value 'half'"),
        (of_row4(tensors={"scales": {"dtype": "int8"}}), "operands.scale: it must be one of float32"),
        (of_row4(tensors={"spare": {"dtype": "int8", "shape": [1]}}), "'spare' must hold one operand"),
        (of_row4(tensors={"spare": {"dtype": "int8", "shape": [1], "holds": [1000]}}), "`spare` int8 .1. cannot hold"),
        (of_row4(like="GPTQ_V3"), "did you mean 'GPTQ_V2'"),
        ({"families": {"Q4_0": {"like": "AWQ"}}}, "already defined"),
        ({"families": {"MY_AWQ": {"examples": ["B4_G48"]}}}, "did you mean 'MY_AWQ_B4_G32'"),
        ({"tensor_layouts": {"ROW4_BY_8": {"families": ["ROW5"]}}}, "did you mean 'ROW4'"),
        ({"tensor_layouts": {"ROW4_BY_8": {"out_multiple": 4}}}, "tensor_layouts.ROW4_BY_8: "),
    ],
)
def test_a_bad_description_is_refused_with_its_place(tmp_path, patch, said):
    with pytest.raises(ContractError, match=said):
        load_contract(contract_file(tmp_path, patch))


def test_an_engines_names_win_over_the_built_in_families_and_layouts(tmp_path):
    block = load_contract().document["formats"]["Q8_0"] | {"ggml_type": 900}
    own = {"formats": {"FP8_TENSOR": block}, "layouts": {"MARLIN": {"rows": 2}, "OPAQUE": {"rows": 4}}}
    contract = load_contract(contract_file(tmp_path, own))
    weight = fixture("FP8_TENSOR", contract=contract).canonical
    assert weight.to_layout("MARLIN").data.size == weight.to_layout("OPAQUE").data.size == 4 * 3 * 34
    assert not contract.is_opaque("OPAQUE")


@pytest.mark.slow
def test_a_bundle_can_be_read_with_its_manifest_alone(tmp_path):
    assert bundle("build", tmp_path, "--formats", "awq_b4_g32,Q8_0")[0] == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (list(manifest["contract"]["families"]), list(manifest["contract"]["tensor_layouts"])) == (
        ["AWQ"],
        ["MARLIN"],
    )
    case = next(case for case in manifest["cases"] if "MARLIN" in case["layouts"] and "/wide/" in case["id"])
    for layout, listing in case["tensors"].items():
        data = (tmp_path / case["layouts"][layout]).read_bytes()
        weight = fixture(case["format"], case["shape"]).canonical.to_layout(layout)
        for each in listing:
            array = np.frombuffer(data, each["dtype"], np.prod(each["shape"]), each["offset"]).reshape(each["shape"])
            assert np.array_equal(array, weight.tensors[each["name"]])
    assert "are what the installed contract generates" in bundle("verify", tmp_path)[1]
    with editing(tmp_path) as manifest:
        next(each for each in manifest["cases"] if "tensors" in each)["tensors"]["CHECKPOINT"][1]["offset"] += 4
    assert "`tensors` does not list" in bundle("verify", tmp_path)[1]


def test_a_bundle_of_blocks_has_nothing_that_an_older_release_does_not_know(tmp_path):
    bundle("build", tmp_path, "--formats", "Q8_0")
    assert not {"families", "tensor_layouts"} & set(json.loads((tmp_path / "manifest.json").read_text())["contract"])


@pytest.mark.slow
def test_a_pinned_bundle_brings_the_family_with_it(tmp_path):
    path = contract_file(tmp_path)
    assert bundle("build", tmp_path / "pinned", "--contract", path, "--formats", "ROW4_BF16")[0] == 0
    path.unlink()
    assert bundle("verify", tmp_path / "pinned")[0] == 0
    assert outcomes(run_cases(project(tmp_path, "decode_row4", 'bundle = "pinned"\n'))) == {"passed"}


def test_an_export_compiles_with_such_a_format(tmp_path, need):
    assert bundle("export", tmp_path / "fixtures.h", "--lang", "c", "--formats", "AWQ_B4_G32")[0] == 0
    subprocess.run([need("cc"), "-fsyntax-only", "-x", "c", tmp_path / "fixtures.h"], check=True)


MY_AWQ = {"families": {"MY_AWQ": {"parameters": {"G": [32, 64]}}}}


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        (of_row4(title="other words"), "no bump is required"),
        (of_row4(operands={"zero": {"always": 7}}), "major  the format ROW4 means something else: its operands"),
        ({"families": {"MY_AWQ": {"parameters": {"G": [32]}}}}, "major  the format MY_AWQ_B4_G64 was removed"),
        ({"families": {"MY_AWQ": {"parameters": {"G": [32, 64, 96]}}}}, "minor  the format MY_AWQ_B4_G96 was added"),
        (
            {"tensor_layouts": {"ROW4_BY_8": {"operands": {"code": {"order": "r/8 c ~r%8"}}}}},
            "major  the layout ROW4_BY_8 keeps the bytes of ROW4 in another way",
        ),
    ],
)
def test_the_gate_sees_each_kind_of_change(tmp_path, patch, said):
    options = ["--contract", contract_file(tmp_path, MY_AWQ), "--releases", tmp_path / "releases"]
    assert bundle("release", *options, "--unchecked")[0] == 0
    contract_file(tmp_path, merged(MY_AWQ, patch))
    status, output = bundle("check", *options)
    assert said in output
    assert status == (0 if said.startswith("no bump") else 1)


FLOAT_ZERO = of_row4(
    tensors={"zeros": {"dtype": "float", "shape": ["O"]}},
    operands={"zero": {"always": None, "tensor": "zeros", "per": [1, "I"]}},
)
INPUT_SCALE = of_row4(tensors={"input_scale": {"dtype": "float32", "shape": [], "holds": "anything"}})


def fp6(kind):
    tensors = {"codes": {"shape": ["O", "I * 6 // 8"]}}
    operands = {"code": {"bits": 6, "as": kind, "order": "r c"}, "zero": None}
    return {"tensor_layouts": None, **of_row4(in_multiple=4, tensors=tensors, operands=operands)}


def decode_float_zero(weight, rounding=lambda zeros: zeros):
    scales, zeros = (weight.tensors[name].astype(np.float32)[:, None] for name in ("scales", "zeros"))
    nibbles = np.stack(np.divmod(weight.tensors["codes"], 16), axis=2).reshape(len(scales), -1)
    return (nibbles[:, : weight.shape[1]] - rounding(zeros)) * scales


def decode_rounded_zero(weight):
    return decode_float_zero(weight, np.rint)


def decode_times_input_scale(weight):
    return decode_row4(weight) * weight.tensors["input_scale"]


def decode_fp6(weight, mantissa_bits=3, bias=1):
    bits = np.unpackbits(weight.tensors["codes"], axis=1, bitorder="little").reshape(*weight.shape, 6)
    exponents, mantissas = np.divmod(bits[..., :5] @ 2 ** np.arange(5), 2**mantissa_bits)
    sizes = ((exponents > 0) + mantissas / 2**mantissa_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return (np.where(bits[..., 5], -sizes, sizes) * weight.tensors["scales"].astype(float)[:, None]).astype(np.float32)


def decode_fp6_e3m2(weight):
    return decode_fp6(weight, 2, 3)


@pytest.mark.parametrize(
    ("patch", "right", "wrong"),
    [
        (FLOAT_ZERO, "decode_float_zero", "decode_rounded_zero"),
        (INPUT_SCALE, "decode_row4", "decode_times_input_scale"),
        (fp6("float6_e2m3fn"), "decode_fp6", "decode_fp6_e3m2"),
        (fp6("float6_e3m2fn"), "decode_fp6_e3m2", "decode_fp6"),
    ],
    ids=["float zero", "no operand", "e2m3", "e3m2"],
)
def test_a_description_may_have_what_no_built_in_one_has(tmp_path, patch, right, wrong):
    contract_file(tmp_path, patch)
    top = 'engine = { path = "contract.json" }\n'
    assert set(outcomes(run_cases(project(tmp_path, right, top)))) == {"passed"}
    found = outcomes(run_cases(project(tmp_path, wrong, top)))
    assert "failed" in found and "error" not in found


def test_a_family_that_is_like_another_gains_none_of_its_later_options(tmp_path):
    contract = load_contract(contract_file(tmp_path))
    assert contract.knows("AWQ_B4_G32_SYM")
    assert not contract.knows("MY_AWQ_B4_G32_SYM")

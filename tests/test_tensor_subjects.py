"""Formats of several tensors in every role and transport, converters between formats, and private layouts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from bundle_tools import bundle
from child_projects import faults, outcomes, run_cases, run_pytest, write_config
from contract_fixtures import load_contract
from contract_fixtures.suite.plans.conversions import Conversion
from layout_conformance.cli import main
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from layout_conformance.running.runner import Suite

HERE = Path(__file__).parent
WAYS = ["python", "isolate", "command"]
TO_MLX = {"to": "MLX_B4_G32"}


def subject(role, function, format, way="python", **keys):
    reach = {
        "python": {"python": f"tensor_subjects:{function}"},
        "isolate": {"python": f"tensor_subjects:{function}", "isolate": True},
        "command": {"command": [sys.executable, str(HERE / "tensor_line_adapter.py"), function]},
    }
    return {"role": role, "formats": [format], **reach[way], **keys}


def run(folder, *parts, **subjects):
    return run_cases(write_config(folder, **subjects), *parts)


def messages(verdicts):
    return "\n".join(f"{each.message} {each.diagnosis and each.diagnosis.message}" for each in verdicts.values())


def cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize("way", WAYS)
def test_right_subjects_pass_in_every_role(tmp_path, way):
    verdicts = run(
        tmp_path,
        decoder=subject("decode", "decode_gptq", "GPTQ_V2_B4_G32_ACT", way),
        quantizer=subject("quantize", "quantize_mlx", "MLX_B4_G32", way),
        converter=subject("convert", "q4_0_to_mlx", "Q4_0", way, feeds="kernel", **TO_MLX),
        kernel=subject("matmul", "multiply_mlx", "MLX_B4_G32", way),
    )
    assert outcomes(verdicts) == {"passed"}
    assert {"edge", "pair", "stale"} <= {name.split("/")[2] for name in verdicts}


@pytest.mark.parametrize("way", WAYS)
def test_the_other_dialect_fails_in_every_transport(tmp_path, way):
    verdicts = run(tmp_path, "/wide/", it=subject("decode", "decode_gptq_v1", "GPTQ_V2_B4_G32", way))
    assert faults(verdicts) == {"zero-point"}


@pytest.mark.parametrize(
    ("function", "status", "said"),
    [("decode_gptq", 0, "reads GPTQ v2 in CHECKPOINT, as declared"), ("decode_gptq_v1", 1, "reads GPTQ v1, not v2")],
)
def test_identify_names_the_dialect(tmp_path, function, status, said):
    config = write_config(tmp_path, it=subject("decode", function, "GPTQ_V2_B4_G128"))
    assert cli("identify", "it", "--config", config) == (status, f"GPTQ_V2_B4_G128: it {said}\n")


@pytest.mark.parametrize(
    ("function", "way", "said"),
    [
        ("lacking_biases", "python", "the tensor `biases` float16 [4, 3] is missing"),
        ("lacking_biases", "command", "not the 240 of the tensors `weight` uint32 [4, 12], `scales`"),
        ("misspelling_biases", "isolate", "unknown tensor 'bias'; did you mean 'biases'?"),
        ("adding_zeros", "python", "unknown tensor 'zeros'"),
        ("transposing_scales", "python", "`scales` has shape [3, 4], not [4, 3]; it looks transposed"),
        ("widening_scales", "python", "`scales` is float32, not float16"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, function, way, said):
    verdicts = run(tmp_path, "/wide/", it=subject("convert", function, "Q4_0", way, **TO_MLX))
    assert faults(verdicts) == {"wrong-tensors"}
    assert said in messages(verdicts)


def test_a_changed_tensor_is_named(tmp_path):
    verdicts = run(tmp_path, "/wide/", it=subject("decode", "altering_scales", "AWQ_B4_G32"))
    assert faults(verdicts) == {"changed-by-use"}
    assert "of `scales`" in messages(verdicts)


@pytest.mark.parametrize(("function", "found"), [("guarded_awq", set()), ("unguarded_awq", {"no-refusal"})])
def test_guards_get_a_short_tensor_and_a_ragged_row(tmp_path, function, found):
    verdicts = run(tmp_path, "/short/", "/ragged/", it=subject("decode", function, "AWQ_B4_G32", guards=True))
    assert (len(verdicts), faults(verdicts), len(outcomes(verdicts))) == (2, found, 1)


EXACT = """Q4_0>NBITS_B4_G32 Q8_0>GPTQ_B8_G32 Q8_0>CT_B8_G32 Q5_0>MLX_B5_G32 Q4_1>MLX_B4_G32 Q4_0>Q8_0 Q4_0>F32
AWQ_B4_G128>GPTQ_B4_G128 AWQ_B4_G128>CT_B4_G128_ZP AWQ_B4_G128>NBITS_B4_G32_ZP AWQ_B4_G128>MLX_B4_G128_F32
MXFP4>HF_MXFP4 HF_MXFP4>MXFP4 NVFP4>MODELOPT_NVFP4 GPTQ_B4_G128_ACT>GPTQ_V2_B4_G128_ACT FP8_TENSOR>FP8_CHANNEL"""
LOSSY = """Q4_1>AWQ_B4_G32 AWQ_B4_G128>MLX_B4_G128 MODELOPT_NVFP4>CT_NVFP4 Q4_0>MLX_B4_G64 Q8_0>Q4_0 Q4_0>F16
GPTQ_B4_G128_ACT>AWQ_B4_G128 AWQ_B4_G128>CT_B4_G128 Q4_0>MLX_B4_G32_BF16 FP8_CHANNEL>FP8_TENSOR F16>Q8_0"""


@pytest.mark.parametrize("pair", [*EXACT.split(), *LOSSY.split()])
def test_the_kit_knows_which_conversions_can_be_exact(pair):
    contract = load_contract()
    assert Conversion(*map(contract.format, pair.split(">")), contract).is_exact == (pair in EXACT.split())


def test_where_it_can_be_exact_a_requantizer_fails(tmp_path):
    verdicts = run(tmp_path, "/shape/", it=subject("convert", "q4_0_requantized", "Q4_0", **TO_MLX))
    assert "failed" in outcomes(verdicts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "found"),
    [("q4_0_to_wider_groups", set()), ("q4_0_to_wider_groups_rounding_down", {"quantizer-rounding"})],
)
def test_otherwise_it_is_judged_as_a_quantizer_and_the_run_says_so(tmp_path, function, found):
    write_config(tmp_path, it=subject("convert", function, "Q4_0", to="MLX_B4_G64"))
    done, cases = run_pytest(tmp_path, PYTHONPATH=str(HERE))
    assert {case["diagnosis"]["fault"] for case in cases if case["outcome"] != "passed"} == found
    assert "MLX_B4_G64 cannot hold the values of Q4_0 exactly" in " ".join(done.stdout.split())


def test_a_group_out_of_the_targets_range_may_be_refused_but_not_shifted(tmp_path):
    keys = {"format": "AWQ_B4_G32", "to": "GPTQ_B4_G32"}
    assert outcomes(run(tmp_path, it=subject("convert", "awq_to_gptq_v1", **keys))) == {"passed"}
    verdicts = run(tmp_path, it=subject("convert", "awq_to_gptq_v1_lifting", **keys))
    assert [name.split("/")[2] for name, each in verdicts.items() if each.outcome != "passed"] == ["out-of-range"]
    assert faults(verdicts) == {"zero-point"}


def test_a_pair_blames_the_kernel_for_its_own_fault(tmp_path):
    converter = subject("convert", "q4_0_to_mlx", "Q4_0", feeds="kernel", **TO_MLX)
    kernel = subject("matmul", "multiply_mlx_without_biases", "MLX_B4_G32")
    for verdict in run(tmp_path, "/pair/", converter=converter, kernel=kernel).values():
        assert (verdict.diagnosis.fault, verdict.diagnosis.details["culprit"]) == ("wrong-offset", "kernel")


def private(packer, way="python", **keys):
    return {
        "packer": subject("convert", packer, "AWQ_B4_G32", way, **{"layout": "OPAQUE", "feeds": "kernel", **keys}),
        "kernel": subject("matmul", "multiply_prepacked", "AWQ_B4_G32", way, layout="opaque"),
    }


@pytest.mark.parametrize(
    ("packer", "way"), [("prepack_awq", "python"), ("prepack_awq", "isolate"), ("prepack_awq_as_bytes", "command")]
)
def test_a_private_layout_is_checked_through_its_kernel(tmp_path, packer, way):
    verdicts = run(tmp_path, **private(packer, way))
    assert outcomes(verdicts) == {"passed"}
    assert len([name for name in verdicts if name.startswith("kernel/")]) > 30
    assert cli("smoke", "--config", tmp_path / "layout-conformance.toml")[0] == 0


def test_a_wrong_prepack_fails_both(tmp_path):
    verdicts = run(tmp_path, "/pair/", "/wide/", **private("prepack_awq_unreversed"))
    assert (outcomes(verdicts), faults(verdicts)) == ({"failed"}, {"misplaced-rows"})


@pytest.mark.parametrize(
    ("subjects", "said"),
    [
        ({"kernel": private("prepack_awq")["kernel"]}, "one converter to it must feed this subject"),
        ({"it": subject("convert", "prepack_awq", "AWQ_B4_G32", layout="OPAQUE")}, "`feeds` must name a subject"),
        (private("prepack_awq", guards=True), "goes with none of `guards`"),
        ({"it": subject("decode", "decode_awq", "AWQ_B4_G32", layout="ROW_MAJOR")}, "canonical layout is CHECKPOINT"),
        ({"it": subject("decode", "decode_awq", "Q4_0", layout="MARLIN")}, "for formats of several tensors"),
        ({"it": subject("decode", "decode_awq", "AWQ_B4_G16", layout="MARLIN")}, "only the group sizes 32, 64"),
        ({"it": subject("decode", "decode_awq", "GPTQ_B4_G32_ACT", layout="MARLIN")}, "no place for a shuffled"),
        ({"it": subject("decode", "decode_awq", "AWQ_B4_G32", layout="MARLN")}, "did you mean 'MARLIN'"),
        (
            {"it": subject("decode", "decode_awq", "Q4_0", formats=["Q4_0", "HF_MXFP4"], layout="ROW_MAJOR")},
            "of its own",
        ),
        ({"it": subject("decode", "decode_awq", "AWQ_B4_G32", to="Q4_0")}, "only for the roles convert"),
        ({"it": subject("convert", "decode_awq", "AWQ_B4_G32", to="Q4_0")}, "say which layout this subject writes"),
        ({"it": subject("convert", "decode_awq", "Q4_0", to="MLX_B4_G48")}, "to: .*did you mean 'MLX_B4_G32'"),
        ({"it": subject("convert", "decode_awq", "Q4_0", to="IQ2_S", layout="ROW_MAJOR")}, "codebook"),
        ({"it": subject("load", "decode_awq", "NBITS_B4_G32")}, "no safetensors folder"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, subjects, said):
    with pytest.raises(ConfigError, match=said):
        Suite(load_config(write_config(tmp_path, **subjects)))


def test_the_first_suite_revision_has_none(tmp_path):
    config = write_config(tmp_path, it=subject("decode", "decode_awq", "AWQ_B4_G32"))
    config.write_text("suite = 1\n" + config.read_text())
    with pytest.raises(ConfigError, match="suite revision 1 has no AWQ_B4_G32"):
        Suite(load_config(config))


@pytest.fixture(scope="module")
def library(need, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "kernels.so"
    subprocess.run([need("cc"), "-O1", "-shared", "-fPIC", "-o", path, HERE / "tensor_kernels.c", "-lm"], check=True)
    return str(path)


INT8, NBITS = ["INT8_CHANNEL_F32"], ["NBITS_B4_G32_F32", "NBITS_B4_G32_ZP_F32"]
NBITS_ARGUMENTS = "w.B w.scales w.zero_points y out in group blocks"


@pytest.mark.parametrize(
    ("role", "formats", "symbol", "arguments", "found"),
    [
        ("matmul", INT8, "int8_matvec", "w.weight w.weight_scale x y out in", set()),
        ("decode", INT8, "int8_joined", "w y out in", set()),
        ("quantize", INT8, "int8_quantize", "x y.weight y.weight_scale out in", set()),
        ("quantize", INT8, "int8_quantize_too_many_scales", "x y.weight y.weight_scale out in", {"out-of-bounds"}),
        ("decode", NBITS, "nbits_decode", NBITS_ARGUMENTS, set()),
        ("decode", NBITS, "nbits_unpadded_zeros", NBITS_ARGUMENTS, {"ragged-edge"}),
    ],
)
def test_a_c_function_takes_a_pointer_for_each_tensor(tmp_path, library, role, formats, symbol, arguments, found):
    table = {"role": role, "formats": formats, "library": library, "symbol": symbol, "arguments": arguments.split()}
    verdicts = run(tmp_path, it=table)
    assert faults(verdicts) == found
    assert "error" not in outcomes(verdicts)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("x y.weight y.weight_scales out in", "did you mean 'y.weight_scale'"),
        ("x y.weight out in", "must also write y.weight_scale"),
        ("x y y.weight y.weight_scale", "not both"),
    ],
)
def test_wrong_pointers_are_refused(tmp_path, arguments, said):
    table = {"role": "quantize", "formats": INT8, "library": "a.so", "symbol": "f", "arguments": arguments.split()}
    with pytest.raises(ConfigError, match=said):
        Suite(load_config(write_config(tmp_path, it=table)))


@pytest.mark.slow
def test_fuzzing_finds_and_shrinks_a_ragged_shape(tmp_path):
    (tmp_path / "adapter.py").write_text(
        "from tensor_subjects import decode_gptq\n\n"
        "def decode(weight):\n    return decode_gptq(weight) * (1 + (weight.shape[1] % 8 == 3))\n"
    )
    tables = {name: subject("decode", "decode_gptq", "GPTQ_V2_B4_G32") for name in ("right", "wrong")}
    tables["wrong"]["python"] = "adapter:decode"
    write_config(tmp_path, **tables)
    _, cases = run_pytest(tmp_path, "--layout-fuzz", "60", "-k", "fuzz/any", PYTHONPATH=str(HERE))
    assert [case["outcome"] for case in cases] == ["passed", "failed"]
    assert "/1x" in cases[1]["message"]


@pytest.mark.slow
def test_every_kind_of_failure_is_reported_and_reproduced(tmp_path):
    write_config(
        tmp_path,
        decoder=subject("decode", "decode_gptq", "GPTQ_B4_G32"),
        converter=subject("convert", "awq_to_gptq", "AWQ_B4_G32", to="GPTQ_B4_G32"),
        quantizer=subject("quantize", "quantize_mlx", "MLX_B4_G32_BF16"),
        **private("prepack_awq_unreversed"),
    )
    options = ["--layout-repro", "repro", "--layout-report", "report.html", "-k", "wide or steps/16x"]
    done, cases = run_pytest(tmp_path, *options, PYTHONPATH=str(HERE))
    assert done.returncode == 1
    assert "writes GPTQ v2, not v1" in (tmp_path / "report.html").read_text(encoding="utf-8")
    folders = list((tmp_path / "repro").iterdir())
    assert len(folders) == len(cases) == 4
    for folder in folders:
        assert bundle("verify", folder)[0] == 0, json.loads((folder / "manifest.json").read_text())["failure"]

"""Activations in a declared format, packed or not, with a calibrated scale and a bias."""

import json
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import gguf
import numpy as np
import pytest

import operand_subjects
from bundle_tools import bundle
from contract_fixtures import PackedWeight, load_contract
from contract_fixtures.bundles.changes import Bump, definition_changes
from contract_fixtures.stream import Stream
from contract_fixtures.suite import activations
from contract_fixtures.suite.x_formats import XFormat, obstacle
from layout_conformance.config.load import parse_config
from layout_conformance.errors import ConfigError
from layout_conformance.reports.records import case_record, run_report
from layout_conformance.reports.summary import summary_lines
from layout_conformance.running.runner import Suite
from layout_conformance.selftest.engine import read
from layout_conformance.selftest.rounded_x import X_FORMATS, Kernel
from layout_conformance.testing import assert_conforms
from own_suites import failing, suite_of

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

HERE = Path(__file__).parent
CONTRACT = load_contract()
TRANSPOSED = {"activations": "FP8_G128_F32", "activation_layout": "SCALES_TRANSPOSED"}
SWIZZLED = {"activations": "CT_MXFP8", "activation_layout": "SWIZZLED_128X4"}
CALIBRATED = {"activations": "INT8_TENSOR_F32", "activation_layout": "CHECKPOINT", "input_scale": True, "bias": True}


def configured(top=None, **subjects):
    table = {"level": "quick", **(top or {}), "subjects": subjects}
    return closing(Suite(parse_config(table, HERE / "config", "config")))


def kernel(**keys):
    reach = {} if {"command", "library"} & set(keys) else {"python": "operand_subjects:kernel"}
    return {"role": "matmul", "formats": ["F32"], "layout": "ROW_MAJOR", **reach, **keys}


def names(suite, *kinds):
    return {each.diagnosis.fault if each.diagnosis else each.message for each in islice(failing(suite, *kinds), 4)}


def summary(suite):
    records = [case_record(case, suite.run(case)) for case in suite.cases]
    return " ".join(" ".join(summary_lines(run_report(suite, records))).split())


@pytest.mark.parametrize("name", [*CONTRACT.formats, *CONTRACT.tensor_examples])
def test_exact_rows_stay_as_they_are_and_their_scales_differ(name):
    format = CONTRACT.format(name)
    if format.is_float or obstacle(format):
        return
    rows = XFormat(format)
    x = rows.varied(activations.lattice(5, 4 * format.unit, Stream("rows")))
    assert np.array_equal(rows.varied(x), x)
    if not rows.is_coarse:
        assert np.array_equal(rows.rounded(x), x)
        assert not rows.rounding_errors(x).any()
    if rows.peaks(x).shape[1] > 1:
        assert np.ptp(rows.peaks(x), axis=1).any()


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q8_0", "MXFP4", "F16"])
def test_activations_rounded_by_gguf_pass(format):
    kind = gguf.GGMLQuantizationType[format]

    def rounding(weight, x):
        return gguf.dequantize(gguf.quantize(x, kind), kind) @ read(weight).T

    assert names(suite_of("matmul", rounding, "Q4_0", level="quick", activations=format)) == set()


@pytest.mark.parametrize("format", ["CT_MXFP4", "FP8_G128_F32"])
def test_a_kernel_is_held_as_tightly_as_one_in_float32(format):
    def off(weight, x):
        return Kernel(format)(weight, x) * np.float32(1 + 2.0**-13)

    assert names(suite_of("matmul", off, "Q4_0", level="quick", activations=format)) == {"constant-factor"}


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("format", ["FP8_TENSOR_F32", "MODELOPT_NVFP4"])
def test_low_precisions_pass_with_all_operands(format, precision):
    dtype = {"f16": np.float16, "bf16": operand_subjects.ml_dtypes.bfloat16}[precision]

    def rounding(weight, x, input_scale, bias):
        return Kernel(format)(weight, x.astype(dtype).astype(np.float32), input_scale).astype(dtype) + bias.astype(
            dtype
        )

    keys = {"activations": format, "input_scale": True, "bias": True, "precision": precision}
    assert names(suite_of("matmul", rounding, "Q4_0", level="quick", **keys)) == set()


@pytest.mark.parametrize("format", [each for each in X_FORMATS if each != "INT8_G32_F32"])
def test_the_summary_says_which_format_to_declare(format):
    suite = suite_of("matmul", Kernel(format), "Q4_0", level="quick")
    text = summary(suite)
    assert f'declare `activations = "{format.replace("MODELOPT", "CT")}"`, under which all its failures go' in text


def calibrated(scale):
    return lambda weight, x: Kernel("FP8_TENSOR_F32")(weight, x, scale)


@pytest.mark.parametrize("format", ["Q4_0", "MLX_B4_G32"])
@pytest.mark.parametrize(
    ("rounding", "tighter"),
    [("CT_MXFP8", "CT_MXFP8"), ("FP8_G128_F32", "FP8_G128_F32"), (0.6, "FP8_TENSOR"), (0.07, "FP8_TENSOR")],
)
def test_approximate_passes_fp8_and_says_what_is_tighter(format, rounding, tighter):
    def function(weight, x):
        values = PackedWeight(format, weight.layout, weight.shape, weight.tensors or weight.data).decode()
        floats = PackedWeight("F32", "ROW_MAJOR", weight.shape, values.view(np.uint8))
        return (Kernel(rounding) if isinstance(rounding, str) else calibrated(rounding))(floats, x)

    keys = {"activations": "approximate", "activation_range": [0.25, 16]}
    text = summary(suite_of("matmul", function, format, level="quick", **keys))
    assert "holds:" in text
    assert f'`activations = "{tighter}"`' in text


def test_what_approximate_does_not_cover_is_not_blamed_on_the_weight():
    suite = suite_of("matmul", Kernel("CT_MXFP4"), "Q4_0", level="quick", activations="approximate")
    assert {each.diagnosis.fault for each in failing(suite)} == {"undeclared-rounding"}


@pytest.mark.parametrize("scale", [0.6, 0.07])
def test_a_fixed_scale_is_not_blamed_on_the_weight(scale):
    suite = suite_of("matmul", calibrated(scale), "Q4_0", level="quick", activation_range=[0.25, 16])
    assert {each.diagnosis.fault for each in failing(suite)} == {"undeclared-rounding"}


@pytest.mark.parametrize(
    ("keys", "habits", "fault"),
    [
        (TRANSPOSED, {}, None),
        (TRANSPOSED | {"activation_layout": "CHECKPOINT"}, {}, None),
        (TRANSPOSED | {"bias": True, "isolate": True}, {}, None),
        (SWIZZLED, {}, None),
        (CALIBRATED, {}, None),
        (TRANSPOSED, {"layout": "CHECKPOINT"}, "activation-scale"),
        (SWIZZLED, {"whole_tiles": True}, "activation-scale"),
    ],
)
def test_packed_activations(keys, habits, fault):
    with configured(it=kernel(**keys, keywords=habits)) as suite:
        assert names(suite) == {fault} - {None}


@pytest.mark.parametrize(("habits", "fault"), [({}, None), ({"expert": 0}, "wrong-bias")])
def test_each_expert_has_a_bias_of_its_own(habits, fault):
    table = kernel(role="experts", python="operand_subjects:experts", bias=True, keywords=habits, **TRANSPOSED)
    with configured(it=table) as suite:
        assert names(suite) == {fault} - {None}


@pytest.mark.parametrize(("times", "fault"), [(1, None), (0, "wrong-bias")])
def test_the_line_protocol_carries_all_operands(times, fault):
    with configured(
        it=kernel(command=[sys.executable, str(HERE / "operand_subjects.py"), str(times)], **CALIBRATED)
    ) as suite:
        assert names(suite, "narrow", "dense", "fenced") == {fault} - {None}


@pytest.mark.parametrize(
    ("symbol", "scale", "fault"),
    [
        ("by_value", "input_scale", None),
        ("by_pointer", "input_scale:ptr", None),
        ("by_pointer", "x.weight_scale", "is missing"),
        ("bias_twice", "input_scale", "wrong-bias"),
    ],
)
def test_a_c_function_takes_all_operands(need, tmp_path, symbol, scale, fault):
    library = tmp_path / "kernels.so"
    subprocess.run([need("cc"), "-shared", "-fPIC", "-o", library, HERE / "operand_kernels.c"], check=True)
    arguments = ["w", "x.weight", scale, "bias", "y", "out", "in", "batch"]
    table = kernel(library=str(library), symbol=symbol, arguments=arguments, **CALIBRATED)
    if fault == "is missing":
        with pytest.raises(ConfigError, match="'input_scale' is missing"):
            configured(it=table)
        return
    with configured(it=table) as suite:
        assert names(suite, "narrow", "dense", "fenced") == {fault} - {None}


def quantizer(**keys):
    table = {"role": "quantize", "python": "operand_subjects:quantize", "formats": ["FP8_G128_F32"]}
    return table | {"layout": "SCALES_TRANSPOSED", "feeds": "it", **keys}


@pytest.mark.parametrize(
    ("writer", "reader", "fault", "culprit"),
    [
        ({}, {}, None, None),
        ({"keywords": {"transposed": False}}, {}, "wrong-layout", None),
        ({}, {"keywords": {"layout": "CHECKPOINT"}}, "activation-scale", "it"),
        ({}, {"activation_layout": "CHECKPOINT"}, "layout-mismatch", None),
    ],
)
def test_a_quantizer_feeds_a_kernel(writer, reader, fault, culprit):
    with configured(it=kernel(**TRANSPOSED | reader), q=quantizer(**writer)) as suite:
        found = [each.diagnosis for each in failing(suite, "pair")]
        assert {(each.fault, each.details.get("culprit")) for each in found} == {(fault, culprit)} - {(None, None)}
        assert fault or names(suite) == set()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"activations": "IQ2_XS"}, "codebook"),
        ({"activations": "Q1_0"}, "cannot hold a zero"),
        ({"activations": "BNB_NF4_G64"}, "not runs of one row"),
        ({"activations": "aproximate"}, "did you mean"),
        ({"activation_layout": "CHECKPOINT"}, "needs `activations` to name a format"),
        ({"input_scale": True, "activations": "approximate"}, "needs `activations` to name a format"),
        ({"input_scale": True, "activations": "CT_MXFP4"}, "one scale for a whole call"),
        ({"activations": "Q8_0", "activation_layout": "SCALES_TRANSPOSED"}, "is not defined for Q8_0"),
        ({"activations": "Q8_0", "activation_layout": "GGML_4X4"}, "a batch may be any"),
        ({"activations": "Q4_1", "activation_layout": "ROW_MAJOR"}, "symmetric codes"),
        ({"role": "decode", "bias": True}, "only for the roles matmul, experts"),
    ],
)
def test_what_cannot_work_is_refused(keys, reason):
    with pytest.raises(ConfigError, match=reason):
        configured(it=kernel(**keys))


def test_a_pin_and_a_feed_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="suite revision 2 has no case for it"):
        configured({"suite": 2}, it=kernel(bias=True))
    with pytest.raises(ConfigError, match="declares no `activation_layout`"):
        configured(it=kernel(), q=quantizer())


def test_own_inputs_are_bounded_by_the_format():
    rng = np.random.default_rng(0)
    weight = PackedWeight("F32", "ROW_MAJOR", (16, 256), rng.standard_normal((16, 256), np.float32).view(np.uint8))
    x = rng.standard_normal((3, 256))
    assert_conforms(Kernel("CT_MXFP4"), weight, x, activations="CT_MXFP4")
    with pytest.raises(AssertionError, match="activation-scale"):
        assert_conforms(Kernel("CT_MXFP4", used_scales=np.fliplr), weight, x, activations="CT_MXFP4")


def engine(folder, **promise):
    interface = {"role": "matmul", "formats": ["F32"], "layout": "ROW_MAJOR", **promise}
    document = {
        "schema_version": 1,
        "name": "e",
        "version": "1.0.0",
        "extends": ">=1.3,<2",
        "interfaces": {"gemm": interface},
    }
    (folder / "contract.json").write_text(json.dumps(document))
    return folder / "contract.json"


def test_an_interface_promises_its_activations_and_the_gate_guards_them(tmp_path):
    path = engine(tmp_path, **TRANSPOSED)
    top = {"engine": {"path": str(path)}}
    with configured(top, it={"implements": "gemm", "python": "operand_subjects:kernel"}) as suite:
        assert names(suite) == set()
    with configured(top, it=kernel(implements="gemm", activation_layout="CHECKPOINT")) as suite:
        assert names(suite) == {"layout-mismatch"}
    before = load_contract(path)
    (tmp_path / "next").mkdir()
    after = load_contract(engine(tmp_path / "next", **TRANSPOSED | {"activation_layout": "CHECKPOINT"}))
    [change] = definition_changes(before, after, ["F32"])
    assert (change.bump, "activation_layout = CHECKPOINT" in change.text) == (Bump.MAJOR, True)


@pytest.mark.slow
def test_a_bundle_carries_cases_with_operands(tmp_path):
    status, output = bundle("build", tmp_path / "b", "--contract", engine(tmp_path, **TRANSPOSED, bias=True))
    assert status == 0, output
    assert bundle("verify", tmp_path / "b")[0] == 0
    entry = json.loads((tmp_path / "b/manifest.json").read_bytes())["operation_cases"][0]
    call = entry["calls"][0]

    def array(path, dtype, shape=-1):
        return np.fromfile(tmp_path / "b" / path, dtype).reshape(shape)

    data = array(call["activations"]["layouts"]["SCALES_TRANSPOSED"], np.uint8)
    x = PackedWeight(call["activation_format"], "SCALES_TRANSPOSED", call["activations"]["shape"], data)
    weight = array(entry["weights"][0]["layouts"]["ROW_MAJOR"], "<f4", entry["weights"][0]["shape"])
    found = operand_subjects.unpacked(x) @ weight.T + array(call["arrays"]["bias"]["path"], "<f4")
    errors = np.abs(found - array(**call["expected"]))
    assert (errors <= array(call["bounds"]["f32"], "<f8", errors.shape)).all()

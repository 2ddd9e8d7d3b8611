"""`compare` on folders of formats of several tensors. The quantizers and packers here are written by hand."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from compare_models import CONFIG, findings, gaussian, report_of, source_tensors, write_folder
from contract_fixtures import fixture, load_contract
from contract_fixtures.spec.checkpoints import config_of, stored_tensors
from layout_conformance.models.checkpoints.choosing import open_named
from layout_conformance.models.compare.model import model_of
from layout_conformance.models.compare.modules import other_readings

CONTRACT, SOURCE, GROUP = load_contract(), source_tensors(), 64
UP = "model.layers.1.mlp.up_proj"
LINEAR = [name.removesuffix(".weight") for name in SOURCE if "_proj" in name]


def words(codes):
    """Eight nibbles of the last axis in each word, the first lowest."""
    nibbles = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 8)
    return (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)


def grid(values):
    """The scale and zero point of each group."""
    groups = values.reshape(len(values), -1, GROUP)
    scales = (np.ptp(groups, axis=2) / 15).astype(np.float16)
    return scales, np.rint(-groups.min(axis=2) / scales).clip(1, 15)


def nearest(values, scales, zeros):
    return (np.rint(values / scales.repeat(GROUP, 1)) + zeros.repeat(GROUP, 1)).clip(0, 15)


@cache
def spread_for(columns):
    """How GPTQ shares each column's error out among the later ones, under correlated inputs."""
    inputs = np.random.default_rng(0).standard_normal((columns, columns + 32))
    inputs[3] = 300 * inputs[4:].mean(axis=0)  # a column of huge activations, as real models have
    hessian = inputs @ inputs.T
    return np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * hessian.trace() / columns * np.eye(columns))).T


def with_feedback(values, scales, zeros):
    """GPTQ itself: later columns make up for each column's error."""
    spread = spread_for(len(values.T))
    codes = np.empty(values.T.shape)
    errors = np.empty(values.T.shape)
    for column, original in enumerate(values.T):
        scale = scales[:, column // GROUP]
        zero = zeros[:, column // GROUP]
        moved = original - spread[:column, column] @ errors[:column]
        codes[column] = (np.rint(moved / scale) + zero).clip(0, 15)
        errors[column] = (moved - (codes[column] - zero) * scale) / spread[column, column]
    return codes.T


def gptq(values, stored_zero=-1, is_shuffled=False, rounding=nearest):
    order = np.random.default_rng(1).permutation(len(values.T)) if is_shuffled else np.arange(len(values.T))
    scales, zeros = grid(values[:, order])
    codes = rounding(values[:, order], scales, zeros)[:, order.argsort()]
    return {
        "qweight": words(codes).T.view(np.int32),
        "qzeros": words(zeros.T + stored_zero).view(np.int32),
        "scales": scales.T,
        "g_idx": (order.argsort() // GROUP).astype(np.int32),
    }


def awq(values, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    scales, zeros = grid(values)
    rows = np.arange(len(values)).reshape(-1, 8)[:, order].reshape(-1)
    packed = (words(each[rows].T).view(np.int32) for each in (nearest(values, scales, zeros), zeros))
    return dict(zip(("qweight", "qzeros"), packed, strict=True)) | {"scales": scales.T}


def mlx(values):
    scales, zeros = grid(values)
    return {"weight": words(nearest(values, scales, zeros)), "scales": scales, "biases": (-zeros * scales).astype("f2")}


def declaring(method, **settings):
    return {"quantization_config": {"quant_method": method, "bits": 4, "group_size": GROUP, **settings}}


GPTQ, AWQ, MLX = declaring("gptq"), declaring("awq", version="GEMM"), {"quantization": {"bits": 4, "group_size": GROUP}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"), SOURCE)


@pytest.fixture
def converted(tmp_path):
    def write(pack, config, pack_up=None):
        tensors = dict(SOURCE)
        for module in LINEAR:
            packed = (pack_up if pack_up and module == UP else pack)(tensors.pop(f"{module}.weight"))
            tensors |= {f"{module}.{name}": array for name, array in packed.items()}
        return write_folder(tmp_path / "converted", tensors, CONFIG | config)

    return write


RIGHT = {
    "GPTQ_B4_G64": (gptq, GPTQ),
    "GPTQ_V2_B4_G64": (lambda w: gptq(w, stored_zero=0), declaring("gptq", format="gptq_v2")),
    "GPTQ_B4_G64_ACT": (lambda w: gptq(w, is_shuffled=True), declaring("gptq", desc_act=True)),
    "AWQ_B4_G64": (awq, AWQ),
    "MLX_B4_G64": (mlx, MLX),
}


@pytest.mark.parametrize("format", RIGHT)
def test_a_right_folder_holds_in_the_format_that_it_declares(source, converted, format):
    report = report_of(source, converted(*RIGHT[format]))
    assert report["outcome"] == "holds"
    assert {row["converted"]["type"] for row in report["tensors"]} == {"BF16", format}


def calibrated(values):
    return gptq(values, rounding=with_feedback)


def test_gptqs_own_rounding_holds_and_hides_no_wrong_row(source, converted):
    report = report_of(source, converted(calibrated, GPTQ))
    assert report["outcome"] == "holds"
    assert max(row["excess"] for row in report["tensors"]) > 1.4
    folder = converted(calibrated, GPTQ, lambda w: calibrated(np.vstack([w[:-1], w[:1]])))
    assert findings(source, folder) == {f"{UP}.weight": "fault wrong-rows"}


def nibbles_of(tensors):
    """Returns GPTQ's codes as `[out, in]`."""
    packed = tensors["qweight"].view(np.uint32).T
    return (packed[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).reshape(len(packed), -1)


def with_codes(where, new):
    def change(tensors):
        codes = nibbles_of(tensors)
        codes[where] = new(codes)
        return tensors | {"qweight": words(codes).T.view(np.int32)}

    return change


PACKER_FAULTS = {
    "the last group lost": with_codes(np.s_[:, -GROUP:], lambda codes: 8),
    "one column lost": with_codes(np.s_[:, 77], lambda codes: 8),
    "two columns swapped": with_codes(np.s_[:, [8, 9]], lambda codes: codes[:, [9, 8]]),
    "one row is another's": with_codes(5, lambda codes: codes[6]),
    "one group saturated": with_codes(np.s_[5, -GROUP:], lambda codes: 15),
    "every code off by a step": with_codes(..., lambda codes: (codes + 1).clip(0, 15)),
    "a neighbour's scales": lambda tensors: tensors | {"scales": np.roll(tensors["scales"], 1, axis=0)},
    "scales a tenth too large": lambda tensors: tensors | {"scales": tensors["scales"] * np.float16(1.1)},
}


@pytest.mark.parametrize("fault", PACKER_FAULTS)
def test_a_packers_fault_in_every_tensor_is_not_taken_for_calibration(source, converted, fault):
    folder = converted(lambda values: PACKER_FAULTS[fault](calibrated(values)), GPTQ)
    assert [finding.split()[0] for finding in findings(source, folder).values()] == ["fault"] * len(LINEAR)


def test_moved_errors_hold_only_where_a_method_is_named(source, converted):
    def as_mlx(values):
        return mlx(values) | {"weight": words(with_feedback(values, *grid(values)))}

    folder = converted(as_mlx, MLX)
    assert set(findings(source, folder).values()) == {"unjudged differs"}
    assert findings(source, folder, "--calibrated") == {}
    assert report_of(source, converted(mlx, MLX, as_mlx))["counts"]["fault"] == 1


def test_one_wrong_block_in_every_tensor_is_no_unnamed_method(source, converted):
    def with_one_word_wrong(values):
        tensors = mlx(values)
        tensors["weight"][3, 0] ^= 0x11111111
        return tensors

    assert report_of(source, converted(with_one_word_wrong, MLX))["counts"]["fault"] == len(LINEAR)


def test_awq_may_clip_a_group_but_not_take_another_scale(source, converted):
    def clipped(values):
        groups = values.reshape(-1, GROUP)
        most = np.abs(groups).max(axis=1, keepdims=True) * np.random.default_rng(0).uniform(0.6, 1, (len(groups), 1))
        return awq(groups.clip(-most, most).reshape(values.shape))

    assert findings(source, converted(clipped, AWQ)) == {}

    def one_scale_wrong(values):
        tensors = clipped(values)
        tensors["scales"][1, 7] *= 1.25
        return tensors

    assert findings(source, converted(clipped, AWQ, one_scale_wrong)) == {f"{UP}.weight": "fault wrong-blocks"}


def test_fp8_that_was_copied_without_its_scales(source, converted):
    def cast(factor):
        return lambda values: {"weight": (values * factor(values)).astype(ml_dtypes.float8_e4m3fn)}

    assert findings(source, converted(cast(lambda values: 1), {})) == {}
    assert set(findings(source, converted(cast(lambda values: 448 / np.abs(values).max()), {})).values()) == {
        "fault scaled"
    }


MISLABELLED = {
    "v2 as v1": (
        lambda w: gptq(w, stored_zero=0),
        GPTQ,
        "its bytes are GPTQ_V2_B4_G64, but config.json declares GPTQ_B4",
    ),
    "v1 as v2": (gptq, declaring("gptq", checkpoint_format="gptq_v2"), "its bytes are GPTQ_B4_G64, but"),
    "AWQ as GPTQ": (awq, GPTQ, "right as AWQ_B4_G64"),
    "act-order": (lambda w: gptq(w, is_shuffled=True), declaring("gptq", desc_act=False), "right as GPTQ_B4_G64_ACT"),
    "asymmetric": (gptq, declaring("gptq", sym=True), "are not all 8"),
    "group size": (gptq, declaring("gptq", group_size=128), "not in GPTQ_B4_G128"),
    "MLX's bits": (mlx, {"quantization": {"bits": 8, "group_size": 32}}, "its bytes are MLX_B4_G64, but"),
    "MLX as AWQ": (mlx, AWQ, "right as MLX_B4_G64"),
}


@pytest.mark.parametrize("name", MISLABELLED)
def test_another_dialect_than_the_declared_one_is_a_fault(source, converted, name):
    pack, config, text = MISLABELLED[name]
    rows = [row for row in report_of(source, converted(pack, config))["tensors"] if row["status"] != "holds"]
    assert [(row["status"], row["relation"]) for row in rows] == [("fault", "dialect")] * len(LINEAR)
    assert text in f"{rows[0]['message']}: {rows[0]['detail']}"


@pytest.mark.parametrize(
    ("pack", "config", "pack_up", "relation"),
    [
        (gptq, GPTQ, lambda w: gptq(w, stored_zero=0), "dialect"),
        (awq, AWQ, lambda w: awq(w, range(8)), "reordered"),
        (awq, AWQ, lambda w: awq(w) | {"scales": np.ones_like(awq(w)["scales"])}, "scaled"),
        (mlx, MLX, lambda w: mlx(w) | {"biases": mlx(w)["biases"] + mlx(w)["scales"]}, "shifted-by-step"),
        (mlx, MLX, lambda w: mlx(w) | {"biases": 0 * mlx(w)["biases"]}, "shifted"),
        (mlx, MLX, lambda w: {"weight": mlx(w)["weight"], "biases": mlx(w)["biases"]}, "malformed"),
    ],
)
def test_a_fault_in_one_module(source, converted, pack, config, pack_up, relation):
    assert findings(source, converted(pack, config, pack_up)) == {f"{UP}.weight": f"fault {relation}"}


def test_a_modules_own_settings_count(source, converted):
    config = {"quantization": {"bits": 8, "group_size": 32, **dict.fromkeys(LINEAR, MLX["quantization"])}}
    assert findings(source, converted(mlx, config)) == {}
    assert findings(source, converted(gptq, declaring("gptq", bits=8, dynamic={r"+:.*_proj": {"bits": 4}}))) == {}


def test_an_undeclared_or_unknown_format_is_not_judged(source, converted):
    assert set(findings(source, converted(gptq, {})).values()) == {"unjudged dialect"}
    unknown = converted(lambda w: {"weight": np.zeros(w.shape, np.int8), "peaks": w[:, 0]}, declaring("other"))
    assert set(findings(source, unknown).values()) == {"unjudged unreadable", "unjudged extra"}


def test_a_quantized_source(source, converted, tmp_path):
    first = converted(awq, AWQ).rename(tmp_path / "first")
    assert findings(first, converted(gptq, GPTQ)) == {}
    assert findings(first, converted(gptq, GPTQ, lambda w: gptq(w[::-1]))) == {f"{UP}.weight": "fault reordered"}


@pytest.mark.parametrize("name", [*CONTRACT.tensor_examples, "CT_B3_CHANNEL_ZP", "GPTQ_B8_CHANNEL_SYM_F32"])
def test_every_family_is_grouped_by_its_config_and_read_from_any_row(tmp_path, name):
    format = CONTRACT.format(name)
    weight = fixture(name, (288, 384), content="narrow").canonical
    save_file(dict(stored_tensors(format, UP, weight.arrays, weight.shape)), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config_of(format) if format.checkpoint else {}))
    (part,) = model_of(tmp_path, open_named(tmp_path, CONTRACT), CONTRACT).parts
    if not format.checkpoint:  # nothing declares it, so only the source can tell
        part = next(each for each in (part, *other_readings(part, CONTRACT)) if each.type == name)
    assert (part.name, part.type, part.shape) == (f"{UP}.weight", name, weight.shape)
    for rows in (np.arange(288), np.arange(130, 141), np.array([287, 3, 129])):
        assert np.array_equal(part.take(rows), weight.decode()[rows])


def test_a_stack_of_packed_experts(tmp_path):
    experts, stack = [gaussian((64, 128), seed) for seed in range(3)], "model.layers.0.mlp.switch_mlp.up_proj"
    source = {f"model.layers.0.mlp.experts.{at}.up_proj.weight": values for at, values in enumerate(experts)}
    config = CONFIG | {"model_type": "qwen3_moe"}
    write_folder(tmp_path / "source", source, config)
    for order, expected in (((0, 1, 2), {}), ((0, 1, 1), {f"{stack}.weight (expert 2)": "fault other-tensor"})):
        tensors = {f"{stack}.{name}": np.stack([mlx(experts[at])[name] for at in order]) for name in mlx(experts[0])}
        assert findings(tmp_path / "source", write_folder(tmp_path / "mlx", tensors, config | MLX)) == expected

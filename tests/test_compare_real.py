"""`compare` on real models, converted and quantized by other people's tools. See .ci/compare."""

import json
import os
import shutil
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from compare_conversions import GPTQ_SETTINGS, MLX_SETTINGS, TESTS, made, on, run, tool
from compare_models import findings, permuted, report_of, wrong_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.real_models,
    pytest.mark.skipif("COMPARE_TOOLS" not in os.environ, reason="run .ci/compare"),
]

PLAIN = ["F16", "Q8_0", "Q6_K", "Q5_1", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K", "TQ1_0"]
WEIGHTED = ["Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "IQ3_S", "IQ3_XXS", "Q2_K_S", "IQ2_M", "IQ2_XXS", "IQ1_M", "IQ1_S"]
RIGHT = [
    *(f"{model}-{kind}.gguf" for model in ("smol", "gpt2") for kind in [*PLAIN, *(f"i{each}" for each in WEIGHTED)]),
    *(f"smol-{kind}" for kind in [*MLX_SETTINGS, "bnbnf4", "bnbfp4"]),
    *(f"smol-ct{preset}" for preset in ("W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "NVFP4A16")),
    *("gpt2-Q1_0.gguf", "gpt2-mlx4", "gpt2-bnbnf4"),  # SmolLM2's rows are no whole blocks of Q1_0
]


UP = "model.layers.1.mlp.up_proj"


def source_of(name):
    return made(name.partition("-")[0])


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_conversion_holds(name):
    report = report_of(source_of(name), made(name))
    assert [row for row in report["tensors"] if row["status"] != "holds"] == []
    assert report["values_read"] > 124e6
    assert findings(source_of(name), made(name), "--sample") == {}


@pytest.mark.parametrize("name", ["minilm-F16.gguf", "minilm-Q8_0.gguf", "t5-F16.gguf", "t5-Q4_K_M.gguf"])
def test_real_encoders_hold(name):
    assert findings(source_of(name), made(name)) == {}


def test_a_split_by_llama_cpp_holds(tmp_path):
    run(tool("llama/bin/llama-gguf-split"), "--split-max-tensors", 100, made("smol-iQ4_0.gguf"), tmp_path / "m")
    assert findings(made("smol-F16.gguf"), tmp_path / "m-00002-of-00003.gguf") == {}


def test_the_recipes_are_what_the_converters_do():
    run(sys.executable, TESTS.parent / "scripts/recipes/check.py", tool(""))


CALIBRATED = [*GPTQ_SETTINGS, "awq", "lcawq", "lcgptq", "lcmse", "lcsmooth", "lcsmoothgptq"]


@pytest.mark.parametrize("kind", CALIBRATED)
def test_a_calibrated_checkpoint_holds(kind):
    report = report_of(made("few"), made(f"few-{kind}"))
    assert [row for row in report["tensors"] if row["status"] != "holds"] == []
    assert any(row["relation"] == "folded" for row in report["tensors"]) == ("awq" in kind or "smooth" in kind)
    assert findings(made("few"), made(f"few-{kind}"), "--sample") == {}


def test_autoawq_on_a_cpu_scales_its_weights_twice():
    assert "fault column-scaled" in findings(made("few"), made("few-awqaliased")).values()


def test_a_declared_rotation_is_not_judged():
    assert set(findings(made("few"), made("few-lcrotated")).values()) == {"unjudged rotated", "unjudged extra"}


def changed_folder(path, target, change):
    shutil.copytree(path, target, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"), dirs_exist_ok=True)
    tensors = {name: array for file in path.glob("*.safetensors") for name, array in load_file(file).items()}
    save_file(change(tensors), target / "model.safetensors", {"format": "mlx" if "mlx" in path.name else "pt"})
    return target


@pytest.mark.parametrize("kind", ["awq", "lcawq", "lcsmooth", "lcsmoothgptq"])
@pytest.mark.parametrize("power", [-1, 0, 0.5, 2], ids=["inverted", "left out", "halved", "twice"])
def test_a_norm_with_a_wrong_fold(tmp_path, kind, power):
    norm = "model.layers.1.post_attention_layernorm.weight"
    original = load_file(made("few") / "model.safetensors")[norm].astype("f")

    def change(tensors):
        return tensors | {
            norm: (original * (tensors[norm].astype("f") / original) ** power).astype(tensors[norm].dtype)
        }

    wrong = wrong_rows(made("few"), changed_folder(made(f"few-{kind}"), tmp_path, change))
    assert {(row["status"], row["layer"]) for row in wrong} == {("fault", 1)}


def lose_a_group(module):
    module["qweight"][-8:] = np.uint32(0x88888888).view(np.int32)


def swap_two_columns(module):
    words = module["qweight"][0].view(np.uint32)
    words[:] = words & 0xFFFFFF00 | (words & 15) << 4 | words >> 4 & 15


# Each changes a module of GPTQ's at four bits in place.
PACKER_FAULTS = {
    "the last group lost": lose_a_group,
    "two columns swapped": swap_two_columns,
    "a neighbour's scales": lambda module: np.copyto(module["scales"], np.roll(module["scales"], 1, axis=0)),
    "scales a tenth too large": lambda module: np.multiply(module["scales"], 1.1, out=module["scales"]),
    "one row is another's": lambda module: np.copyto(module["qweight"][:, 5], module["qweight"][:, 6]),
}


@pytest.mark.parametrize("fault", PACKER_FAULTS)
def test_a_packers_fault_in_every_tensor_of_gptqmodels(tmp_path, fault):
    def change(tensors):
        for name in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
            PACKER_FAULTS[fault]({key: tensors[name + key] for key in ("qweight", "scales")})
        return tensors

    found = findings(made("few"), changed_folder(made("few-gptq4"), tmp_path, change))
    assert [finding.split()[0] for finding in found.values()] == ["fault"] * 21


def test_groups_that_have_lost_their_order(tmp_path):
    def change(tensors):
        return tensors | {name: np.sort(array) for name, array in tensors.items() if name.endswith("g_idx")}

    found = findings(made("few"), changed_folder(made("few-gptqact"), tmp_path, change))
    assert [finding.split()[0] for finding in found.values()] == ["fault"] * 21


def test_mlxs_nvfp4_of_small_weights_is_all_zeros(tmp_path):
    def change(tensors):
        return tensors | {f"{UP}.weight": tensors[f"{UP}.weight"] / ml_dtypes.bfloat16(256)}

    source = changed_folder(made("few"), tmp_path / "source", change)
    on("mlx", "quantize", source, tmp_path / "mlx", json.dumps(MLX_SETTINGS["mlxnvfp4"]))
    assert findings(source, tmp_path / "mlx") == {f"{UP}.weight": "fault underflow"}


def quantized_with(kind, change, folder):
    """Returns a small model whose matrices have been changed, and what llama-quantize makes of it."""
    exact = Path(shutil.copy(tool("tiny/mistral/bf16.gguf"), folder))
    for tensor in gguf.GGUFReader(exact, "r+").tensors:
        if tensor.data.ndim > 1:
            values = tensor.data.view(ml_dtypes.bfloat16)
            values[:] = change(values, np.random.default_rng(0).random(values.shape))
    run(tool("llama/bin/llama-quantize"), exact, folder / "quantized.gguf", kind)
    return exact, folder / "quantized.gguf"


def nine_tenths_zeros(values, chances):
    """Each run of 32 keeps at least one value."""
    runs = chances.reshape(-1, 32)
    return values * ((runs < 0.1) | (runs == runs.min(axis=1, keepdims=True))).reshape(values.shape)


def ternary(values, chances):
    return np.sign(values) * 0.03 * (chances < 0.67)


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ4_XS", "Q2_K", "Q4_K_M", "Q4_0", "TQ2_0"])
@pytest.mark.parametrize("change", [nine_tenths_zeros, ternary])
def test_weights_with_few_values_hold(tmp_path, kind, change):
    assert findings(*quantized_with(kind, change, tmp_path)) == {}


def test_llama_cpp_misplaces_the_codes_that_follow_a_run_of_zeros_in_iq3_s(tmp_path):
    paths = quantized_with("IQ3_S", lambda values, _: values * (np.arange(values.shape[1]) // 32 != 6), tmp_path)
    name = "blk.0.ffn_up.weight"
    tensors = (next(each for each in gguf.GGUFReader(path).tensors if each.name == name) for path in paths)
    wanted, found = (gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors)
    errors = [np.linalg.norm((found - wanted)[:, run]) / np.linalg.norm(wanted[:, run]) for run in np.s_[:192, 224:]]
    assert errors[0] < 0.2 and errors[1] > 0.9
    assert findings(*paths)[name].startswith("fault")


def unpermuted(rows, heads):
    return rows[permuted(np.arange(len(rows)), heads).argsort()]


def turned(rows, kind):
    return gguf.quantize(np.ascontiguousarray(gguf.dequantize(rows, kind).T), kind)


def unit_scales(rows, kind):
    """These formats' blocks begin with their scale."""
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).copy()
    blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
    return blocks.reshape(rows.shape)


def one_row(rows, _kind):
    return np.vstack([rows[:300], rows[400:401], rows[301:]])


Q, K, OUT, DOWN = (f"blk.7.{role}.weight" for role in ("attn_q", "attn_k", "attn_output", "ffn_down"))
# Each takes a tensor's rows of bytes, and their format.
GGUF_FAULTS = [
    ("smol-Q4_K_M", Q, lambda rows, _: unpermuted(rows, 9), "same"),
    ("smol-iIQ1_S", Q, lambda rows, _: unpermuted(rows, 9), "same"),
    ("smol-Q4_K_M", Q, lambda rows, _: permuted(rows, 9), "permuted"),
    ("smol-iQ4_0", K, lambda rows, _: permuted(unpermuted(rows, 3), 6), "permuted"),
    ("smol-Q8_0", Q, lambda rows, _: permuted(unpermuted(rows, 9), 3), "permuted"),
    ("smol-Q4_0", OUT, turned, "transposed"),
    ("gpt2-Q8_0", OUT, turned, "same"),
    ("smol-Q8_0", DOWN, unit_scales, "scaled"),
    ("gpt2-Q4_0", DOWN, unit_scales, "scaled"),
    ("gpt2-iIQ2_XXS", DOWN, unit_scales, "scaled"),
    ("smol-Q4_K_M", "token_embd.weight", one_row, "wrong-rows"),
    ("gpt2-iIQ1_S", "token_embd.weight", one_row, "wrong-rows"),
    ("smol-iIQ1_S", DOWN, one_row, "wrong-rows"),
    ("gpt2-TQ1_0", DOWN, one_row, "wrong-rows"),
    ("gpt2-Q1_0", DOWN, one_row, "wrong-rows"),
]


def planted(path, copy, name, change):
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.name == name)
    with shutil.copy(path, copy).open("r+b") as file:
        file.seek(tensor.data_offset)
        file.write(change(np.array(tensor.data), tensor.tensor_type).tobytes())
    return copy


@pytest.mark.parametrize(("model", "name", "change", "relation"), GGUF_FAULTS)
def test_a_fault_in_one_tensor_of_a_gguf(tmp_path, model, name, change, relation):
    wrong = planted(made(f"{model}.gguf"), tmp_path / "wrong.gguf", name, change)
    assert findings(source_of(model), wrong) == {name: f"fault {relation}"}
    wrong.unlink()


def test_a_square_expert_that_is_not_transposed(tmp_path):
    def change(stack, kind):
        stack[2] = turned(stack[2], kind)
        return stack

    name = "blk.1.ffn_down_exps.weight"
    wrong = planted(tool("tiny/gpt_oss/bf16.gguf"), tmp_path / "wrong.gguf", name, change)
    assert findings(tool("tiny/gpt_oss/source"), wrong) == {f"{name} (expert 2)": "fault same"}


MODULE = "model.layers.7.self_attn.q_proj"


@pytest.mark.parametrize(
    ("model", "keys", "change", "relation"),
    [
        ("smol-mlx4", ["weight", "scales", "biases"], lambda array: permuted(array, 9), "permuted"),
        ("smol-mlx4", ["scales"], np.ones_like, "scaled"),
        ("smol-bnbfp4", ["weight.absmax"], np.ones_like, "scaled"),
        ("smol-bnbnf4", ["weight"], lambda codes: codes << 4 | codes >> 4, "reordered"),
        ("smol-ctW4A16", ["weight_scale"], np.ones_like, "scaled"),
    ],
)
def test_a_fault_in_one_tensor_of_a_folder(tmp_path, model, keys, change, relation):
    tensors = load_file(made(model) / "model.safetensors")
    save_file(
        tensors | {f"{MODULE}.{key}": change(tensors[f"{MODULE}.{key}"]) for key in keys},
        tmp_path / "model.safetensors",
    )
    shutil.copytree(made(model), tmp_path, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    assert findings(made("smol"), tmp_path) == {f"{MODULE}.weight": f"fault {relation}"}


def test_a_head_that_is_tied_though_the_source_has_its_own(tmp_path):
    tensors, config = (
        load_file(made("smol") / "model.safetensors"),
        json.loads((made("smol") / "config.json").read_text()),
    )
    head = np.roll(tensors["model.embed_tokens.weight"], 1, axis=1)
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    assert findings(tmp_path, made("smol-Q4_K_M.gguf")) == {"token_embd.weight": "fault tied-head"}
    assert findings(tmp_path, made("smol-mlx4")) == {"model.embed_tokens.weight": "fault tied-head"}

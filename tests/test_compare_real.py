"""`compare` on real models, converted by llama.cpp, mlx_lm, bitsandbytes and compressed-tensors. See .ci/compare."""

import json
import os
import shutil

import gguf
import ml_dtypes  # noqa: F401 - safetensors needs it for BF16
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from compare_conversions import MLX_SETTINGS, MLX_TYPES, MODEL_TYPES, made, run, tool
from compare_models import findings, permuted, report_of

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


def source_of(name):
    return made(name.partition("-")[0])


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_conversion_holds(name):
    report = report_of(source_of(name), made(name))
    assert [row for row in report["tensors"] if row["status"] != "holds"] == []
    assert report["values_read"] > 124e6
    assert findings(source_of(name), made(name), "--sample") == {}


def test_a_split_by_llama_cpp_holds(tmp_path):
    run(tool("llama/bin/llama-gguf-split"), "--split-max-tensors", 100, made("smol-iQ4_0.gguf"), tmp_path / "m")
    assert findings(made("smol-F16.gguf"), tmp_path / "m-00002-of-00003.gguf") == {}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_table_of_architectures_is_what_llama_cpp_does(model_type):
    assert findings(made("small") / model_type, made("small") / f"{model_type}.gguf") == {}


@pytest.mark.parametrize("model_type", MLX_TYPES)
def test_the_table_of_architectures_is_what_mlx_lm_does(model_type):
    assert findings(made("small") / model_type, made("small-mlx") / model_type) == {}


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
    wrong = planted(made("small") / "gpt_oss.gguf", tmp_path / "wrong.gguf", name, change)
    assert findings(made("small") / "gpt_oss", wrong) == {f"{name} (expert 2)": "fault same"}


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
    shutil.copy(made(model) / "config.json", tmp_path)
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

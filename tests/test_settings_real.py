"""Real models with their real tokenizers, under `compare` and `inspect`. See .ci/compare."""

import os
import shutil

import gguf
import pytest

from compare_conversions import made, tool
from whole_models import run, said

pytestmark = [
    pytest.mark.slow,
    pytest.mark.real_models,
    pytest.mark.skipif("COMPARE_TOOLS" not in os.environ, reason="run .ci/compare"),
]

RIGHT = [
    *(f"{model}-{kind}.gguf" for model in ("smol", "gpt2", "minilm", "t5") for kind in ("F16", "Q8_0")),
    *("smol-mlx4", "gpt2-mlx4", "smol-bnbnf4", "gpt2-bnbnf4", "smol-ctW8A8", "few-gptq4", "few-awq"),
]


@pytest.mark.parametrize("name", RIGHT)
def test_a_real_conversion_holds_under_both_commands(name):
    assert said("compare", made(name.partition("-")[0]), made(name)) == (0, "")
    assert said("inspect", made(name)) == (0, "")


@pytest.mark.parametrize("name", ["smol", "gpt2", "minilm", "t5"])
def test_a_source_holds_alone_and_with_only_its_older_tokenizer_files(tmp_path, name):
    assert said("inspect", made(name)) == (0, "")
    for file in made(name).iterdir():
        if file.name != "tokenizer.json":
            (tmp_path / file.name).symlink_to(file)
    result = run("compare", tmp_path, made(f"{name}-F16.gguf"), "--sample", "--verbose")
    assert result.exit_code == 0 and "holds: tokenizer.ggml.tokens" in result.output


def rewritten(path, target, key, change):
    """Returns a copy by the package `gguf`, with one key changed, or one key or tensor left out."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        value = change(field.contents()) if name == key else field.contents()
        if value is not None and not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        if tensor.name != key:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", ["smol", "minilm", "t5"])
def test_a_vocabulary_that_is_shifted_by_one_word(tmp_path, name):
    key = "tokenizer.ggml.tokens"
    wrong = rewritten(
        made(f"{name}-Q8_0.gguf"), tmp_path / "m.gguf", key, lambda words: [*words[:999], "x", *words[999:-1]]
    )
    status, text = said("compare", made(name), wrong, "--sample")
    assert status == 1 and text.startswith(f'{key}: it is not what the source has: word 999 is "x"')


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_conversion_without_the_factors_of_its_rope(tmp_path, name):
    wrong = rewritten(tool(f"tiny/{name}/bf16.gguf"), tmp_path / "m.gguf", "rope_freqs.weight", None)
    status, text = said("compare", tool(f"tiny/{name}/source"), wrong)
    assert status == 1 and "since the tensor is absent, and should be" in text


def test_an_mlx_folder_with_no_tokenizer(tmp_path):
    shutil.copytree(made("smol-mlx4"), tmp_path, ignore=shutil.ignore_patterns("tokenizer*"), dirs_exist_ok=True)
    status, text = said("compare", made("smol"), tmp_path, "--sample")
    assert status == 1 and "has no tokenizer" in text

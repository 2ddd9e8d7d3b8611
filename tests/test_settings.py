"""Settings and tokenizers under `compare`, and `inspect`."""

import json
import math
from functools import partial

import numpy as np
import pytest

from contract_fixtures.spec.families import merged
from whole_models import (
    HEAD_SIZE,
    MERGES,
    TEMPLATE,
    UP,
    VOCABULARY,
    WORDS,
    Folder,
    Gguf,
    compared,
    ct,
    ct_config,
    files,
    gguf_keys,
    gguf_weights,
    run,
    said,
    weights,
)


def gguf(keys=(), tensors=()):
    kept = {name: each for name, each in (gguf_weights() | dict(tensors)).items() if each is not None}
    return Gguf(gguf_keys() | dict(keys), kept)


def folder(**patch):
    return Folder(merged(files(), patch))


@pytest.mark.parametrize("converted", [Gguf(), Folder()], ids=["gguf", "folder"])
def test_a_whole_model_holds_under_both_commands_and_in_both_directions(tmp_path, converted):
    assert compared(tmp_path, converted) == (0, "")
    assert said("compare", tmp_path / "converted", tmp_path / "source") == (0, "")
    assert said("inspect", tmp_path / "converted") == (0, "")


WRONG_KEYS = [
    ({"llama.rope.freq_base": 10000.0}, "it is 10000, and should be 100000"),
    ({"llama.rope.freq_base": None}, "it is absent, which counts as 10000, and should be 100000"),
    ({"llama.attention.layer_norm_rms_epsilon": 0.01}, "it is 0.01, and should be 1e-05"),
    ({"llama.attention.layer_norm_rms_epsilon": None}, "it is absent, and should be 1e-05"),
    ({"llama.attention.head_count_kv": 4}, "it is 4, and should be 2"),
    ({"llama.attention.head_count_kv": None}, "it is absent, which counts as 4, and should be 2"),
    ({"llama.block_count": 1}, "it is 1, and should be 2"),
    ({"llama.block_count": 3, "llama.nextn_predict_layers": 1}, "it is 3, and there are 2 layers, without layer 2"),
    ({"llama.context_length": 256}, "it is 256, and should be 512"),
    ({"llama.rope.scaling.factor": 4.0}, "it is 4, and should be 1"),
    ({"tokenizer.ggml.tokens": [*VOCABULARY[:5], *VOCABULARY[6:], "x"]}, 'word 5 is "d", and should be "c"'),
    ({"tokenizer.ggml.merges": MERGES[::-1]}, 'entry 0 is "a i", and should be "a a"'),
    ({"tokenizer.ggml.eos_token_id": 0}, "it is 0, and should be 2"),
    ({"tokenizer.ggml.eos_token_id": None}, "it is 11, and should be 2"),
    ({"tokenizer.ggml.add_bos_token": None}, "it is false, and should be true"),
    ({"tokenizer.ggml.add_eos_token": True}, "it is true, and should be false"),
    ({"tokenizer.ggml.pre": None}, "it is absent, and should name one"),
    ({"tokenizer.chat_template": None}, "it is absent, and should be"),
    ({"tokenizer.chat_template": TEMPLATE.replace("role", "name")}, 'it is "name }}'),
]


@pytest.mark.parametrize(("keys", "words"), WRONG_KEYS, ids=[str(keys)[2:40] for keys, _ in WRONG_KEYS])
def test_a_wrong_key_of_a_gguf_is_named_with_both_values(tmp_path, keys, words):
    key = next(iter(keys))
    status, text = compared(tmp_path, gguf(keys))
    assert status == 1 and any(line.startswith(key) and words in line for line in text.splitlines()), text
    status, text = said("compare", Gguf().write(tmp_path / "first.gguf"), tmp_path / "converted")
    assert status == 1 and key in text


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (
            {"config": {"rope_theta": None}},
            "rope_theta: it is not what the source has: it is absent, which counts as 10000",
        ),
        ({"config": {"rope_parameters": {"rope_theta": 5}}}, "it is 5, and should be 100000"),
        ({"config": {"rope_scaling": {"type": "linear", "factor": 2}}}, 'it is "linear", and should be "default"'),
        ({"config": {"rms_norm_eps": None}}, "counts as 1e-06, and should be 1e-05"),
        ({"config": {"num_key_value_heads": None}}, "counts as 4, and should be 2"),
        ({"config": {"hidden_act": "gelu"}}, 'it is "gelu", and should be "silu"'),
        ({"config": {"sliding_window": 8}}, "it is 8, and should be absent"),
        ({"config": {"model_type": "gemma"}}, 'it is "gemma", and should be "llama"'),
        ({"config": {"eos_token_id": 0}}, "eos_token_id: it is not what the source has: it is 0, and should be 2"),
        ({"config": None}, "config.json: the converted model has no settings"),
        ({"tokenizer": None}, "the source has tokenizer.json"),
        ({"tokenizer": {"pre_tokenizer": None}}, "tokenizer.pre_tokenizer"),
        ({"tokenizer": {"model": {"vocab": {"a": 4, "b": 3}}}}, 'word 3 is "b", and should be "a"'),
        ({"tokenizer_config": {"eos_token": "<|text|>"}}, "tokenizer.eos_token"),
        ({"tokenizer_config": {"chat_template": None}}, "lacks the chat template"),
        ({"tokenizer_config": {"add_bos_token": False}}, "it is false, and should be true"),
    ],
)
def test_a_wrong_key_of_a_folder_is_named_with_both_values(tmp_path, patch, words):
    status, text = compared(tmp_path, folder(**patch))
    assert status == 1 and words in text, text


@pytest.mark.parametrize(
    ("source", "converted"),
    [
        (folder(config={"rope_theta": None}), gguf({"llama.rope.freq_base": None})),
        (folder(config={"rms_norm_eps": None}), gguf({"llama.attention.layer_norm_rms_epsilon": 1e-6})),
        (folder(config={"rms_norm_eps": None}), folder(config={"rms_norm_eps": 1e-6, "head_dim": HEAD_SIZE})),
        (folder(config={"rope_scaling": {"type": "linear", "factor": 4}}), gguf({"llama.rope.scale_linear": 4.0})),
        (folder(), gguf({"tokenizer.ggml.add_bos_token": None, "tokenizer.ggml.pre": "llama-bpe"})),
        (folder(tokenizer_config={"chat_template": None}), gguf({"tokenizer.chat_template": None})),
        (folder(config={"max_position_embeddings": None}), gguf({"llama.context_length": None})),
        (folder(tokenizer=None), folder(tokenizer=None)),
        (folder(generation_config={"eos_token_id": [2, 0]}), gguf({"tokenizer.ggml.eos_token_id": 0})),
        (gguf({"tokenizer.ggml.pre": None}), gguf({"tokenizer.ggml.pre": None})),
        (folder(config={"pad_token_id": 99}), gguf({"tokenizer.ggml.padding_token_id": 99})),
    ],
)
def test_a_default_and_what_the_source_lacks_too_are_no_fault(tmp_path, source, converted):
    assert compared(tmp_path, converted, source) == (0, "")


def test_the_factors_of_llama_3s_rope(tmp_path):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 256}
    source = folder(config={"rope_scaling": {"rope_type": "llama3", **scaling}}).write(tmp_path / "source")
    kept = (256 / (2 * math.pi * 100000 ** (2 / 8)) - 1) / 3  # only the third wavelength is between 64 and 256
    right = [1, 1, 1 / (kept + (1 - kept) / 8), 8, 8, 8, 8, 8]
    for at, (factors, words) in enumerate(
        [(right, ""), (None, "the tensor is absent"), ([1] * 3 + [8] * 5, "factor 2")]
    ):
        status, text = said("compare", source, gguf(tensors={"rope_freqs.weight": factors}).write(tmp_path / str(at)))
        assert status == bool(words) and words in text
    assert said("compare", tmp_path / "0", tmp_path / "1")[0] == 1
    assert said("compare", Folder().write(tmp_path / "plain"), tmp_path / "0")[0] == 1


def test_the_factors_of_longrope(tmp_path):
    rope = {"type": "su", "long_factor": [2.5] * 8, "short_factor": [1.5] * 8}
    source = folder(config={"rope_scaling": rope}).write(tmp_path / "source")
    for long, short, status in ((2.5, 1.5, 0), (1.5, 2.5, 1)):
        tensors = {"rope_factors_long.weight": [long] * 8, "rope_factors_short.weight": [short] * 8}
        assert said("compare", source, gguf(tensors=tensors).write(tmp_path / str(status)))[0] == status


def test_the_scores_of_a_unigram_vocabulary(tmp_path):
    scores = [-0.1 * at for at in range(WORDS)]
    model = {"type": "Unigram", "vocab": list(zip(VOCABULARY, scores, strict=True)), "merges": None}
    source = folder(tokenizer={"model": model}).write(tmp_path / "source")
    keys = {"tokenizer.ggml.model": "t5", "tokenizer.ggml.add_eos_token": False, "tokenizer.ggml.merges": None}
    for stored, status in ((scores, 0), ([0.0] * WORDS, 1), (None, 1)):
        converted = gguf(keys | {"tokenizer.ggml.scores": stored}).write(tmp_path / "model.gguf")
        found, text = said("compare", source, converted)
        assert found == status and ("scores" in text) == bool(status)


def test_a_towers_own_config_is_compared(tmp_path):
    source, converted = (folder(config={"audio_config": {"layer_norm_eps": each}}) for each in (1e-6, 0.1))
    assert compared(tmp_path, converted, source)[1].startswith("audio_config.layer_norm_eps")


@pytest.mark.parametrize("pattern", ["llama.rope.freq_base", "rope.freq_base", "rope", "*freq*"])
def test_a_deliberate_change_can_be_ignored_and_hides_no_other(tmp_path, pattern):
    keys = {"llama.rope.freq_base": 5e5, "llama.context_length": 4096}
    status, text = compared(tmp_path, gguf(keys), None, "--expect", f"{pattern}=ignored")
    assert status == 1 and [line.partition(":")[0] for line in text.splitlines()] == ["llama.context_length"]


def test_the_summary_says_what_was_compared_and_what_was_not(tmp_path):
    paths = Folder().write(tmp_path / "source"), gguf({"llama.novelty": 3}).write(tmp_path / "model.gguf")
    output = run("compare", *paths).output
    assert "Settings that hold: block_count, " in output
    assert "Of the tokenizer: " in output
    assert "Not checked: llama.novelty.\n" in output
    assert "matches no tensor" in run("compare", *paths, "--expect", "rope.freq_bass=ignored").output


def test_with_no_recipe_a_key_is_not_judged_and_a_written_recipe_states_it(tmp_path):
    keys = {key.replace("llama.", "novel."): value for key, value in gguf({"llama.context_length": 9}).keys.items()}
    status, text = compared(tmp_path, Gguf(keys, architecture="novel"), None, "--write-recipe", tmp_path / "seen.toml")
    assert status == 2 and text.startswith("novel.context_length")
    assert said("compare", tmp_path / "source", tmp_path / "converted", "--recipe", tmp_path / "seen.toml") == (0, "")


def resaved(path, encoding="utf-8", newline="\n", **options):
    for file in path.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), **options)
        file.write_bytes(text.replace("\n", newline).encode(encoding))


def template_in_its_own_file(path):
    (path / "chat_template.jinja").write_bytes((TEMPLATE + "\n").replace("\n", "\r\n").encode("utf-8-sig"))


def older_files(path):
    (path / "tokenizer.json").unlink()
    (path / "vocab.json").write_text(json.dumps({word: at for at, word in enumerate(VOCABULARY)}))
    (path / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *MERGES, ""]).encode())


ADDED = {str(at): {"content": word, "special": True} for at, word in enumerate(VOCABULARY[:3])}
NEWER_ROPE = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}, "dtype": "float16"}
AS_SAVED = {
    "a BOM and CRLF": ({}, partial(resaved, encoding="utf-8-sig", newline="\r\n", indent=2, ensure_ascii=False)),
    "UTF-16": ({}, partial(resaved, encoding="utf-16", sort_keys=True)),
    "numbers as floats and text": (
        {"config": {"num_hidden_layers": 2.0, "rms_norm_eps": "1e-5", "eos_token_id": [2]}},
        resaved,
    ),
    "transformers 5": (
        {"config": NEWER_ROPE, "tokenizer": {"model": {"merges": [each.split() for each in MERGES]}}},
        resaved,
    ),
    "tokens as tables": ({"tokenizer_config": {"eos_token": {"content": "<|end|>", "__type": "AddedToken"}}}, resaved),
    "named templates": ({"tokenizer_config": {"chat_template": [{"name": "default", "template": TEMPLATE}]}}, resaved),
    "chat_template.jinja": ({"tokenizer_config": {"chat_template": None}}, template_in_its_own_file),
    "vocab.json": ({"tokenizer_config": {"added_tokens_decoder": ADDED, "add_bos_token": True}}, older_files),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_they_are_saved_give_what_clean_ones_do(tmp_path, form):
    patch, save = AS_SAVED[form]
    path = folder(**patch).write(tmp_path / "saved")
    save(path)
    assert said("inspect", path) == (0, "")
    assert said("compare", Folder().write(tmp_path / "clean"), path) == (0, "")
    assert said("compare", path, Gguf().write(tmp_path / "right.gguf")) == (0, "")
    wrong = gguf({"llama.rope.freq_base": 1.0, "tokenizer.chat_template": "x", "tokenizer.ggml.merges": MERGES[1:]})
    assert said("compare", path, wrong.write(tmp_path / "wrong.gguf")) == said(
        "compare", tmp_path / "clean", tmp_path / "wrong.gguf"
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "tokenizer.json: it is a Git LFS pointer"),
        ("tokenizer_config.json", '{"a": 1,}', "tokenizer_config.json: not valid JSON"),
        ("tokenizer.json", '{"model": 3}', "its tokenizer's files are not as transformers writes them"),
    ],
)
def test_a_file_that_no_loader_reads_is_refused_by_name(tmp_path, name, content, words):
    path = Folder().write(tmp_path / "model")
    (path / name).write_text(content)
    result = run("inspect", path)
    assert result.exit_code == 2 and words in result.output


def test_a_vocabulary_that_cannot_be_read_holds_only_if_its_bytes_are_equal(tmp_path):
    paths = [folder(tokenizer=None).write(tmp_path / name) for name in ("source", "same", "other")]
    for path, text in zip(paths, ("IQ== 0\n", "IQ== 0\n", "Ig== 0\n"), strict=True):
        (path / "tokenizer.model").write_text(text)
    assert [said("compare", paths[0], path)[0] for path in paths[1:]] == [0, 2]


def spoilt(number):
    values = gguf_weights()["blk.1.ffn_up.weight"]
    values[7, 9] = number
    return gguf(tensors={"blk.1.ffn_up.weight": values})


def with_a_scale_of(number):
    packed = Folder().pack(ct, ct_config())
    packed.tensors[f"{UP}.weight_scale"][5, 1] = number
    return packed


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (spoilt(np.nan), "blk.1.ffn_up.weight: a value or its scale is NaN or infinite: [7, 9] is nan"),
        (spoilt(-np.inf), "[7, 9] is -inf"),
        (with_a_scale_of(np.inf), f"{UP}.weight: a value or its scale is NaN or infinite: [5, 32]"),
        (gguf(tensors={"output.weight": np.zeros((WORDS, 64))}), "output.weight: all its values are zero"),
        (gguf({"llama.attention.head_count_kv": 4}), "it is [32, 64], and should be [64, 64]"),
        (gguf({"llama.feed_forward_length": 256}), "feed_forward_length"),
        (gguf({"llama.block_count": 1}), "it is 1, and there are 2 layers"),
        (gguf({"llama.rope.freq_base": math.nan}), "llama.rope.freq_base"),
        (gguf({"llama.context_length": None}), "llama.context_length"),
        (gguf(tensors={"token_embd.weight": None}), "token_embd.weight"),
        (gguf({"tokenizer.ggml.tokens": VOCABULARY[:-1]}), "it is for 39 words, and the embedding has 40"),
        (gguf({"llama.vocab_size": 41}), "it is for 41 words"),
        (gguf({"tokenizer.ggml.merges": None}), "tokenizer.ggml.merges"),
        (gguf({"tokenizer.ggml.bos_token_id": WORDS}), "it is 40, and should be one of the 40 words"),
        (gguf(tensors={"x" * 64: np.ones(4)}), "ggml would refuse the file"),
        (
            Gguf({key.replace("llama.", "gemma4."): each for key, each in gguf_keys().items()}, architecture="gemma4"),
            "rope_freqs.weight",
        ),
        (folder(config={"num_hidden_layers": 3}), "without layer 2"),
        (folder(config={"hidden_size": 128}), "it is [40, 64], and should be [40, 128]"),
        (folder(config={"vocab_size": 41}), "vocab_size"),
        (folder(generation_config={"eos_token_id": [2, 77]}), "it is 77"),
        (folder(tokenizer_config={"eos_token": "</s>"}), 'it is "</s>"'),
        (Folder(tensors={name: each for name, each in weights().items() if "lm_head" not in name}), "there is no head"),
    ],
)
def test_inspect_needs_no_source(tmp_path, model, words):
    status, text = said("inspect", model.write(tmp_path / "model"))
    assert status == 1 and words in text, text


def test_inspect_writes_a_page_in_which_text_stays_text(tmp_path):
    path = folder(tokenizer_config={"eos_token": "<b>\x1b"}).write(tmp_path / "model")
    for _ in range(2):
        result = run("inspect", path, "--html", tmp_path / "page.html", "--verbose")
        assert result.exit_code == 1 and "\x1b" not in result.output
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "violation: 1 key wrong, 21 tensors sound" in page
    assert "&lt;b&gt;" in page
    assert run("inspect", path, "--expect", "tokenizer=ignored").exit_code == 0

"""Broken uploads that people have reported, each modelled on a tiny llama. The manual gives the score."""

from functools import partial

import numpy as np
import pytest

from whole_models import GPTQ, NVFP4, TEMPLATE, UP, WORDS, Folder, Gguf, compared, gptq, nvfp4

REPORTS = {}


def report(address, named):
    """Registers a function that changes a source, and returns the upload. `named` is what the kit must say."""
    return lambda model: REPORTS.setdefault(address, (model, named))


def with_keys(keys):
    upload = Gguf()
    upload.keys |= keys
    return upload


def stopping_at_either(folder):
    folder.files["generation_config"]["eos_token_id"] = [2, 0]
    return folder


# These were read before the checks were written.


@report("ollama/ollama#2379", "rope.freq_base")
def no_rope_base(source):
    return with_keys({"llama.rope.freq_base": None})


@report("ggml-org/llama.cpp#3966", "add_bos_token")
def a_bos_that_the_model_never_saw(source):
    source.files["tokenizer"]["post_processor"] = None
    source.files["tokenizer_config"]["add_bos_token"] = False
    return with_keys({"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_bos_token": None})


@report("ggml-org/llama.cpp#12957", "rope.dimension_count")
def whole_heads_rotated(source):
    source.config["partial_rotary_factor"] = 0.5
    return Gguf()


@report("ikawrakow/ik_llama.cpp#2003", "yarn_ext_factor")
def yarns_factor_in_two_keys(source):
    source.config["rope_scaling"] = {"rope_type": "yarn", "factor": 64.0}
    return with_keys(
        {
            f"llama.rope.scaling.{key}": value
            for key, value in {"type": "yarn", "factor": 64.0, "yarn_ext_factor": 64.0}.items()
        }
    )


@report("unslothai/unsloth#5070", "token_type")
def turn_markers_as_text(source):
    return with_keys({"tokenizer.ggml.token_type": [3] + [1] * (WORDS - 1)})


@report("oobabooga/textgen#6050", "add_bos_token")
def a_post_processor_with_no_bos(source):
    upload = Folder()
    upload.files["tokenizer"]["post_processor"] = {"type": "ByteLevel"}
    return upload


@report("ml-explore/mlx-lm#1296", "eos_token_id")
def one_of_two_stops(source):
    stopping_at_either(source)
    return Folder()


@report("JustVugg/colibri#1478", "eos_token_id")
def no_eos_in_the_config(source):
    stopping_at_either(source)
    upload = Folder()
    del upload.config["eos_token_id"], upload.files["generation_config"]
    return upload


@report("vllm-project/llm-compressor#2917", "truncation")
def calibrations_truncation(source):
    upload = Folder()
    upload.files["tokenizer"]["truncation"] = {"max_length": 4096}
    return upload


@report("vllm-project/vllm#52501", UP)
def a_float_that_is_not_excluded(source):
    return Folder().pack(partial(nvfp4, input_scale=0.1), NVFP4, f"(?!{UP}).*_proj")


@report("vllm-project/vllm#45212", f"{UP}.input_scale")
def a_layer_that_calibration_never_reached(source):
    upload = Folder().pack(partial(nvfp4, input_scale=0.1), NVFP4)
    del upload.tensors[f"{UP}.input_scale"]
    return upload


# These were found afterwards.


@report("NVIDIA/TensorRT-LLM#1676", "rope_scaling")
def scaling_not_exported(source):
    source.config["rope_scaling"] = {"type": "linear", "factor": 4.0}
    return Folder().pack(gptq, GPTQ)


@report("QwenLM/Qwen3#1101", "embed_tokens")
def the_tied_head_saved_in_place_of_the_embedding(source):
    upload = Gguf()
    upload.tensors["output.weight"] = upload.tensors.pop("token_embd.weight")
    source.config["tie_word_embeddings"] = True
    del source.tensors["lm_head.weight"]
    return upload


@report("vllm-project/llm-compressor#81", "rope_scaling")
def a_newer_name_that_the_models_own_code_refuses(source):
    upload = Folder()
    for folder, kind in ((source, "su"), (upload, "longrope")):
        folder.config["auto_map"] = {"AutoConfig": "configuration.Config"}
        folder.config["rope_scaling"] = {"type": kind, "long_factor": [2] * 8, "short_factor": [1] * 8}
    return upload


@report("ggml-org/llama.cpp#3732", "merges")
def no_merges(source):
    return with_keys({"tokenizer.ggml.merges": None})


@report("ggml-org/llama.cpp#3635", "eos_token_id")
def an_eos_past_the_vocabulary(source):
    return with_keys({"tokenizer.ggml.eos_token_id": WORDS})


@report("ggml-org/llama.cpp#7215", "block_count")
def converted_with_shards_missing(source):
    upload = Gguf()
    upload.tensors = {name: each for name, each in upload.tensors.items() if not name.startswith("blk.1.")}
    return upload


@report("ggml-org/llama.cpp#8768", "chat_template")
def the_template_from_before_its_fix(source):
    source.files["tokenizer_config"]["chat_template"] = "{{ date_string }}" + TEMPLATE
    return Gguf()


@report("ollama/ollama#13796", "general.name")
def another_models_name(source):
    return with_keys({"general.name": "Llama 3.1"})


@report("hiyouga/LlamaFactory#4195", "vocab_size")
def a_vocabulary_of_another_size(source):
    return with_keys({"llama.vocab_size": WORDS + 1})


@report("kekzl/imp#1429", "preprocessor")
def no_image_processor(source):
    source.files["preprocessor_config"] = {"image_mean": [0.5] * 3}
    upload = Folder().pack(gptq, GPTQ)
    for folder in (source, upload):
        folder.config["vision_config"] = {"hidden_size": 8}
        folder.tensors["vision_tower.norm.weight"] = np.arange(8, dtype="f")
    return upload


@report("ModelCloud/GPTQModel#1291", "eos_token_id")
def no_generation_config(source):
    stopping_at_either(source)
    upload = Folder().pack(gptq, GPTQ)
    del upload.files["generation_config"]
    return upload


@report("vllm-project/vllm#54974", "weight_scale_2")
def gate_and_up_with_their_own_global_scales(source):
    return Folder().pack(partial(nvfp4, input_scale=0.1), NVFP4)


@report("NVIDIA/Model-Optimizer#2038", "_double_scale")
def a_quantizers_own_tensor_left_in(source):
    return Folder().pack(partial(nvfp4, input_scale=0.1, **{"weight_quantizer._double_scale": 0.1}), NVFP4)


# What the kit gives for those that are no violation. The first lies in the model's own code and the second changes
# no output. The third is right for transformers, though some of vLLM's kernels misread it. The last is not judged.
OTHER_STATUS = {
    "vllm-project/llm-compressor#81": 0,
    "ollama/ollama#13796": 0,
    "vllm-project/vllm#54974": 0,
    "NVIDIA/Model-Optimizer#2038": 2,
}


@pytest.mark.parametrize("address", REPORTS)
def test_a_reported_fault_is_named(tmp_path, address):
    model, named = REPORTS[address]
    source = Folder()
    status, text = compared(tmp_path, model(source), source)
    assert status == OTHER_STATUS.get(address, 1)
    assert (named in text) == bool(status)

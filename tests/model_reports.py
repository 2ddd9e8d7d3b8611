"""Public reports on loaders, fused layers, experts and KV scales, each planted in a whole engine.

Each has an honest twin, one right name, and a tensor or setting that the message must hold. The labels are
model-labelled. `python tests/model_reports.py` prints the score.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from layout_conformance.selftest import model_engine
from layout_conformance.selftest.model_engine import Loaded, unpermuted
from own_suites import suite_of


@dataclass(frozen=True)
class Report:
    address: str
    fault: str
    names: str  # a pattern
    format: str
    change: Callable[[Loaded, str], None]  # gets what was loaded, and from where
    keys: dict = field(default_factory=dict)

    def engine(self, is_faulty):
        def logits(path, tokens):
            model = model_engine.load(path)
            if is_faulty:
                self.change(model, path)
            return model_engine.run(with_one_scale_each(model), tokens)

        return logits


REPORTS = []
FP8_CACHE = {"kv_cache": "FP8_TENSOR"}


def report(address, fault, names, format="Q8_0", **keys):
    return lambda change: REPORTS.append(Report(address, fault, names, format, change, keys))


def with_one_scale_each(model):
    """Returns the model with NVFP4 and tiles of FP8 unpacked, as the engine needs them."""
    tensors = model.tensors
    for key in matching(model, "weight_scale_inv"):
        tiles = tensors.pop(key).repeat(128, axis=0).repeat(128, axis=1)
        tensors[key.removesuffix("_scale_inv")] = tensors[key.removesuffix("_scale_inv")].astype(np.float32) * tiles
    for key in matching(model, "weight_packed"):
        weight = key.removesuffix("_packed")
        codes = np.stack([tensors[key] & 15, tensors[key] >> 4], axis=-1).reshape(len(tensors[key]), -1)
        values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)[codes]
        tensors[weight] = values * tensors[f"{weight}_scale"].astype(np.float32).repeat(16, axis=1)
        tensors[f"{weight}_scale"] = 1 / tensors[f"{weight}_global_scale"]
    return model


def matching(model, pattern):
    return [key for key in model.tensors if re.search(pattern, key)]


def change(model, pattern, function):
    model.tensors |= {key: function(model.tensors[key]) for key in matching(model, pattern)}


def drop(model, pattern):
    for key in matching(model, pattern):
        del model.tensors[key]


def permuted(rows, head_size):
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def share_scales(model, pattern, choose):
    for gate in matching(model, pattern):
        up = gate.replace("gate_proj", "up_proj")
        model.tensors[gate] = model.tensors[up] = choose(model.tensors[gate], model.tensors[up])


@report("vllm-project/vllm-metal#480", "rope-order", "attn_q")
def llama_left_permuted(model, path):
    if model.config["model_type"] == "llama":
        change(model, "[qk]_proj", lambda rows: permuted(rows, model.config["head_dim"]))


@report("mattn/tensai#37", "rope-order", "attn_q")
def qwen2_unpermuted_too(model, path):
    if model.config["model_type"] == "qwen2":
        change(model, r"[qk]_proj\.weight", lambda rows: unpermuted(rows, model.config["head_dim"]))


@report("huggingface/transformers#31788", "rope-order", "attn_k")
def keys_unpermuted_with_another_count_of_heads(model, path):
    if model.config["model_type"] == "llama":
        size = model.config["head_dim"]
        change(model, "k_proj", lambda rows: unpermuted(permuted(rows, size), 2 * size))


@report("onnxruntime/mobius#396", "missing-tensor", r"attn_[qkv]\.bias")
def biases_never_read(model, path):
    drop(model, "bias")


@report("sgl-project/sglang#38363", "missing-tensor", "token_embd")
def a_quantized_embedding_left_empty(model, path):
    if model.config["model_type"] != "qwen3moe":
        change(model, "embed_tokens", np.zeros_like)


@report("sgl-project/sglang#33245", "missing-tensor", "[qk]_proj", "FP8_TENSOR")
def a_fused_pair_left_empty(model, path):
    change(model, r"[qk]_proj\.weight$", lambda weight: weight if weight.itemsize > 1 else np.zeros_like(weight))


@report("vllm-project/vllm#40252", "missing-tensor", "[qkv]_proj", "FP8_TENSOR")
def an_exclusion_that_misses_a_fused_module(model, path):
    change(model, r"[qkv]_proj\.weight$", lambda weight: np.zeros_like(weight) if weight.itemsize > 1 else weight)


@report("vllm-project/vllm-gguf-plugin#54", "wrong-tensor", r"output\.weight")
def a_head_in_another_shard_taken_for_tied(model, path):
    if "-of-" in path:
        drop(model, "lm_head")


@report("utensils/mold#1078", "norm-offset", "norm")
def one_added_to_every_norm(model, path):
    change(model, r"norm\.weight", lambda weight: weight + 1)


@report("huggingface/candle#565", "ignored-setting", "epsilon")
def a_fixed_epsilon(model, path):
    model.config["rms_norm_eps"] = 1e-5


@report("ggml-org/llama.cpp#3090", "ignored-setting", "freq_base")
def a_fixed_rope_base(model, path):
    model.config["rope_theta"] = 10000.0


@report("huggingface/transformers#41151", "ignored-setting", "norm_topk_prob")
def choices_not_normalized(model, path):
    model.config["norm_topk_prob"] = False


@report("sgl-project/sglang#32430", "part-order", "gate_proj", "CT_NVFP4")
def experts_up_before_gate(model, path):
    for gate in matching(model, r"experts.*gate_proj"):
        up = gate.replace("gate_proj", "up_proj")
        model.tensors |= {gate: model.tensors[up], up: model.tensors[gate]}


@report("unslothai/unsloth#6200", "missing-scale", "gate_proj", "FP8_BLOCK128")
def the_gates_scales_dropped(model, path):
    drop(model, "gate_proj.weight_scale_inv")


@report("leejet/stable-diffusion.cpp#1898", "missing-scale", "_proj", "FP8_TENSOR")
def no_scale_applied(model, path):
    drop(model, "weight_scale")


@report("vllm-project/vllm#47515", "shared-scale", "gate_proj", "CT_NVFP4")
def the_larger_divisor_for_gate_and_up(model, path):
    share_scales(model, r"mlp\.gate_proj.weight_global_scale", np.maximum)


@report("vllm-project/vllm#54974", "shared-scale", "up_proj", "CT_NVFP4")
def an_experts_gate_scale_for_its_up(model, path):
    share_scales(model, "experts.*gate_proj.weight_global_scale", lambda gate, up: gate)


@report("vllm-project/vllm#54623", "missing-scale", "[kv]_scale", "FP8_TENSOR", **FP8_CACHE)
def cache_scales_never_loaded(model, path):
    change(model, r"\.[kv]_scale", np.ones_like)


@report("vllm-project/vllm#35656", "missing-scale", "[kv]_scale", "FP8_TENSOR", **FP8_CACHE)
def cache_scales_skipped_by_one_architecture(model, path):
    if model.config["model_type"] == "qwen3_moe":
        change(model, r"\.[kv]_scale", np.ones_like)


@report("vllm-project/vllm#36297", "wrong-scale", "input_scale", "FP8_TENSOR", activations="FP8_TENSOR")
def inputs_multiplied_by_their_scale(model, path):
    for key in matching(model, "o_proj.input_scale"):
        scale = model.tensors[key]
        weight_scale = key.replace("input", "weight")
        model.tensors |= {key: 1 / scale, weight_scale: model.tensors[weight_scale] * scale**2}


def verdicts(report, is_faulty):
    suite = suite_of("model", report.engine(is_faulty), report.format, **report.keys)
    with np.errstate(all="ignore"):
        return [suite.run(case) for case in suite.cases]


def score(report):
    """Returns "right" if some case has the name and the tensor, and no case has any other name but `unknown`."""
    found = [verdict.diagnosis for verdict in verdicts(report, True) if verdict.diagnosis]
    named = [diagnosis for diagnosis in found if diagnosis.fault != "unknown"]
    if wrong := [diagnosis for diagnosis in named if diagnosis.fault != report.fault]:
        return "wrong", wrong[0]
    if right := [diagnosis for diagnosis in named if re.search(report.names, diagnosis.message)]:
        return "right", right[0]
    return ("unnamed", found[0]) if found else ("not caught", None)


if __name__ == "__main__":
    counts = Counter()
    for each in REPORTS:
        result, diagnosis = score(each)
        counts[result] += 1
        print(f"{result:10} {each.address}: {diagnosis and (diagnosis.fault, diagnosis.message)}", flush=True)
    print(dict(counts))

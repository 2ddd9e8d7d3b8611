"""Faults of engines for whole models. Each changes what the self-test's honest engine has loaded."""

from listing import listed
from x_parts import GITHUB

from layout_conformance.selftest.model_engine import load, run, unpermuted

FAULTS = []
engine = listed(FAULTS, "model")


def only(architecture):
    return f'architectures = ["{architecture}"]'


@engine(
    "llama's permutation of q and k is undone for Qwen too, which never had it",
    "Q4_0",
    "rope-order",
    keys=only("qwen2"),
    report=GITHUB + "onnxruntime/mobius/pull/396",
)
def qwen_unpermuted(faulty, path, tokens):
    model = load(path)
    for name, tensor in model.tensors.items():
        if faulty and name.endswith(("q_proj.weight", "k_proj.weight")):
            model.tensors[name] = unpermuted(tensor, model.config["head_dim"])
    return run(model, tokens)


@engine(
    "the adapter that llama shares reads the projections' weights, and not their biases",
    "F16",
    "missing-tensor",
    keys=only("qwen2"),
    report=GITHUB + "sbryngelson/ANEForge/pull/253",
)
def biases_not_read(faulty, path, tokens):
    model = load(path)
    if faulty:
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.endswith(".bias")}
    return run(model, tokens)


@engine(
    "the launcher's RoPE base of 10,000 overrides the one in the file",
    "Q8_0",
    "ignored-setting",
    keys=only("llama"),
    report=GITHUB + "LostRuins/koboldcpp/issues/487",
)
def default_rope_base(faulty, path, tokens):
    model = load(path)
    if faulty:
        model.config["rope_theta"] = 10_000.0
    return run(model, tokens)


@engine(
    "scales with no parameter of their name are passed over before the names of fused modules are mapped",
    "FP8_CHANNEL_F32",
    "missing-scale",
    keys=only("llama"),
    report=GITHUB + "vllm-project/vllm/pull/32101",
)
def scales_skipped_too_soon(faulty, path, tokens):
    model = load(path)
    # The engine multiplies rows of results by a scale, so it needs each row's scales flat.
    model.tensors |= {name: tensor.ravel() for name, tensor in model.tensors.items() if name.endswith("weight_scale")}
    if faulty:
        fused = tuple(f".{name}_proj.weight_scale" for name in ("q", "k", "v", "gate", "up"))
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.endswith(fused)}
    return run(model, tokens)


@engine(
    "the norms multiply by 1 + w, and GGUF's weights are whole already",
    "Q4_K",
    "norm-offset",
    keys=only("llama"),
    report=GITHUB + "sgl-project/sglang/pull/38363",
)
def one_added_to_norms(faulty, path, tokens):
    model = load(path)
    if faulty:
        model.tensors |= {name: tensor + 1 for name, tensor in model.tensors.items() if name.endswith("norm.weight")}
    return run(model, tokens)

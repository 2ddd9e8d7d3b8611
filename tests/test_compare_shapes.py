"""`compare` where the two sides cut a model into different tensors: fused, stacked and turned."""

import numpy as np
import pytest

from compare_models import CONFIG, HEADS, KV_HEADS, findings, gaussian, permuted, write_folder, write_gguf

Q, K, V, GATE, UP = (gaussian((rows, 64), seed) for seed, rows in enumerate((128, 32, 32, 96, 96)))
BIASES = [gaussian((rows,), seed) for seed, rows in enumerate((128, 32, 32))]
EXPERTS = {role: gaussian((4, 64, 64), seed) for seed, role in enumerate(("gate", "up", "down"), 10)}
EMBEDDING = gaussian((50, 64), 20)
LAYER = "model.layers.0"
MODEL_TYPES = {"qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}


@pytest.fixture
def compare(tmp_path):
    def found(source, converted, architecture):
        config = CONFIG | {"model_type": MODEL_TYPES.get(architecture, architecture)}
        folder = write_folder(tmp_path / "source", source | {"model.embed_tokens.weight": EMBEDDING}, config)
        tensors = {f"blk.0.{name}": values for name, values in converted.items()} | {"token_embd.weight": EMBEDDING}
        return findings(folder, write_gguf(tmp_path / "model.gguf", tensors, "Q4_0", architecture))

    return found


def test_a_fused_source(compare):
    source = {
        f"{LAYER}.self_attn.qkv_proj.weight": np.vstack([Q, K, V]),
        f"{LAYER}.mlp.gate_up_proj.weight": np.vstack([GATE, UP]),
    }
    fused = {"attn_qkv.weight": np.vstack([Q, K, V]), "ffn_up.weight": np.vstack([GATE, UP])}
    assert compare(source, fused, "phi3") == {}
    assert compare(source, fused | {"ffn_up.weight": np.vstack([UP, GATE])}, "phi3") == {
        "blk.0.ffn_up.weight": "fault reordered"
    }
    split = {"attn_qkv.weight": np.vstack([Q, K, V]), "ffn_gate.weight": GATE, "ffn_up.weight": UP}
    assert compare(source, split, "phi3")["blk.0.ffn_up.weight"] == "fault shape"  # its loader wants the two in one


def test_a_fused_conversion_with_biases(compare):
    source = {f"{LAYER}.self_attn.{role}_proj.weight": values for role, values in zip("qkv", (Q, K, V), strict=True)}
    source |= {f"{LAYER}.self_attn.{role}_proj.bias": values for role, values in zip("qkv", BIASES, strict=True)}
    fused = {
        "attn_qkv.weight": np.vstack([permuted(Q, HEADS), permuted(K, KV_HEADS), V]),
        "attn_qkv.bias": np.hstack([permuted(BIASES[0], HEADS), permuted(BIASES[1], KV_HEADS), BIASES[2]]),
    }
    assert compare(source, fused, "llama") == {}
    fused["attn_qkv.bias"][:128] = BIASES[0]
    assert compare(source, fused, "llama") == {"blk.0.attn_qkv.bias (rows 0 to 127)": "fault same"}


SEPARATE = {f"{LAYER}.mlp.experts.{at}.{role}_proj.weight": EXPERTS[role][at] for role in EXPERTS for at in range(4)}
MIXTRALS = {
    f"{LAYER}.block_sparse_moe.experts.{at}.{name}.weight": EXPERTS[role][at]
    for name, role in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
    for at in range(4)
}
FUSED_STACKS = {
    f"{LAYER}.mlp.experts.gate_up_proj": np.concatenate([EXPERTS["gate"], EXPERTS["up"]], axis=1),
    f"{LAYER}.mlp.experts.down_proj": EXPERTS["down"],
}
GPT_OSS = {
    f"{LAYER}.mlp.experts.gate_up_proj": np.stack([EXPERTS["gate"], EXPERTS["up"]], 2)
    .reshape(4, 128, 64)
    .swapaxes(1, 2),
    f"{LAYER}.mlp.experts.down_proj": EXPERTS["down"].swapaxes(1, 2),
}


@pytest.mark.parametrize(
    ("source", "architecture"),
    [(SEPARATE, "qwen3moe"), (MIXTRALS, "llama"), (FUSED_STACKS, "qwen3moe"), (GPT_OSS, "gpt-oss")],
    ids=["separate", "mixtral", "fused", "gpt-oss"],
)
def test_stacked_experts(compare, source, architecture):
    stacks = {f"ffn_{role}_exps.weight": values.copy() for role, values in EXPERTS.items()}
    assert compare(source, stacks, architecture) == {}
    stacks["ffn_down_exps.weight"][2] = EXPERTS["down"][2].T
    stacks["ffn_up_exps.weight"][3] = EXPERTS["up"][0]
    assert compare(source, stacks, architecture) == {
        "blk.0.ffn_down_exps.weight (expert 2)": "fault same" if architecture == "gpt-oss" else "fault transposed",
        "blk.0.ffn_up_exps.weight (expert 3)": "fault other-tensor",
    }


def test_a_stack_without_its_last_expert(compare):
    stacks = {f"ffn_{role}_exps.weight": values[: 3 if role == "up" else 4] for role, values in EXPERTS.items()}
    assert compare(SEPARATE, stacks, "qwen3moe") == {f"{LAYER}.mlp.experts.3.up_proj.weight": "fault missing"}


def test_gpt2s_matrices_are_transposed(compare):
    square = EXPERTS["up"][0]
    source = {"h.0.attn.c_proj.weight": square.T, "h.0.mlp.c_fc.weight": UP.T, "h.0.attn.bias": np.tri(8, dtype="f")}
    assert compare(source, {"attn_output.weight": square, "ffn_up.weight": UP}, "gpt2") == {}
    assert compare(source, {"attn_output.weight": square.T, "ffn_up.weight": UP.T}, "gpt2") == {
        "blk.0.attn_output.weight": "fault same",
        "blk.0.ffn_up.weight": "fault same",
    }

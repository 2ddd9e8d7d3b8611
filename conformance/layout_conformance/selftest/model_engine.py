"""A small honest engine for whole models, in GGUF or in folders of FP8. A faulty one changes what it has loaded."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from contract_fixtures.arrays import Array

from .engine import decode, sizes
from .tensor_folders import file_tensors
from .tensor_parts import E4M3

_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts_per_tok": "expert_used_count",
}
_GGUF_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}

# From a tensor's name in a GGUF file and its blocks `[rows, blocks, bytes]`, to the blocks that are then decoded.
Move = Callable[[str, Array], Array]


@dataclass
class Loaded:
    """Under transformers' names."""

    config: dict[str, Any]
    tensors: dict[str, Array]


def load(path: str, move: Move = lambda _name, blocks: blocks) -> Loaded:
    if Path(path).is_dir():
        files = Path(path).glob("*.safetensors")
        tensors = {key: tensor for file in files for key, tensor in file_tensors(file).items()}
        return Loaded(json.loads(Path(path, "config.json").read_bytes()), tensors)
    readers = [gguf.GGUFReader(file) for file in sorted(Path(path).parent.glob("*.gguf"))]
    fields = readers[0].fields
    family = fields["general.architecture"].contents()
    config = {
        key: fields[f"{family}.{own}"].contents() for key, own in _GGUF_KEYS.items() if f"{family}.{own}" in fields
    }
    loaded = Loaded({**config, "model_type": family, "norm_topk_prob": True}, {})
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        format = tensor.tensor_type.name
        elements, size = sizes(format)
        blocks = move(
            tensor.name, np.asarray(tensor.data).view(np.uint8).reshape(-1, int(tensor.shape[0]) // elements, size)
        )
        values = decode(format, blocks.reshape(-1, size)).reshape(tensor.shape[::-1])
        *layer, module, ending = tensor.name.split(".")
        if family == "llama" and module in ("attn_q", "attn_k"):
            values = unpermuted(values, config["head_dim"])
        name = "".join(f"model.layers.{number}." for number in layer[1:]) + f"{_GGUF_MODULES[module]}.{ending}"
        loaded.tensors |= {name.format(at): part for at, part in enumerate(values if values.ndim == 3 else [values])}
    return loaded


def unpermuted(rows: Array, head_size: int) -> Array:
    """Returns the rows of each head with the even ones first."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def logits(path: str, tokens: Array) -> Array:
    return run(load(path), tokens)


def run(model: Loaded, tokens: Array) -> Array:
    state = model.tensors["model.embed_tokens.weight"][tokens].astype(np.float32)
    for layer in (f"model.layers.{number}" for number in range(model.config["num_hidden_layers"])):
        state += _attention(model, f"{layer}.self_attn", _norm(model, f"{layer}.input_layernorm", state))
        state += _feed_forward(model, f"{layer}.mlp", _norm(model, f"{layer}.post_attention_layernorm", state))
    head = "lm_head" if "lm_head.weight" in model.tensors else "model.embed_tokens"
    return _linear(model, head, _norm(model, "model.norm", state))


def _norm(model: Loaded, module: str, x: Array) -> Array:
    weight = model.tensors[f"{module}.weight"].astype(np.float32)
    return np.asarray(weight * x * ((x * x).mean(-1, keepdims=True) + model.config["rms_norm_eps"]) ** -0.5)


def _through_fp8(x: Array, scale: Array | None) -> Array:
    return x if scale is None else (x / scale).clip(-448, 448).astype(E4M3).astype(np.float32) * scale


def _linear(model: Loaded, module: str, x: Array) -> Array:
    tensors = model.tensors
    y = _through_fp8(x, tensors.get(f"{module}.input_scale")) @ tensors[f"{module}.weight"].astype(np.float32).T
    return np.asarray(y * tensors.get(f"{module}.weight_scale", 1) + tensors.get(f"{module}.bias", 0), np.float32)


def _attention(model: Loaded, module: str, x: Array) -> Array:
    size = model.config["head_dim"]
    turns = np.exp(1j * np.outer(np.arange(len(x)), model.config["rope_theta"] ** (-np.arange(0, size, 2) / size)))
    heads = []
    for name in "qkv":
        part = _linear(model, f"{module}.{name}_proj", x).reshape(len(x), -1, size).swapaxes(0, 1)
        if f"{module}.{name}_norm.weight" in model.tensors:
            part = _norm(model, f"{module}.{name}_norm", part)
        if name != "v":
            turned = (part[..., : size // 2] + 1j * part[..., size // 2 :]) * turns
            part = np.concatenate([turned.real, turned.imag], axis=-1, dtype=np.float32)
        heads.append(_through_fp8(part, model.tensors.get(f"{module}.{name}_scale")))
    q, k, v = (np.repeat(part, len(heads[0]) // len(part), axis=0) for part in heads)
    scores = q @ k.swapaxes(1, 2) / size**0.5 + np.triu(np.full((len(x), len(x)), -np.inf, np.float32), 1)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return _linear(model, f"{module}.o_proj", np.hstack(shares @ v / shares.sum(-1, keepdims=True)))


def _feed_forward(model: Loaded, module: str, x: Array) -> Array:
    if f"{module}.gate.weight" not in model.tensors:
        gate = _linear(model, f"{module}.gate_proj", x)
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * _linear(model, f"{module}.up_proj", x)
        return _linear(model, f"{module}.down_proj", hidden)
    scores = np.exp(_linear(model, f"{module}.gate", x))
    chosen = scores * (scores >= np.sort(scores)[:, [-model.config["num_experts_per_tok"]]])
    shares = chosen / (chosen if model.config["norm_topk_prob"] else scores).sum(-1, keepdims=True)
    results = [_feed_forward(model, f"{module}.experts.{expert}", x) for expert in range(shares.shape[1])]
    return np.asarray(np.einsum("te,eth->th", shares, results))

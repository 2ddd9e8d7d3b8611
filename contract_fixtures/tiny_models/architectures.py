"""The architectures of tiny models, as data: their settings, and the tensors that they have."""

from dataclasses import dataclass
from typing import NamedTuple

WORDS = 320
LAYERS = 2
CONTEXT = 2048
UNIT = 256  # every width is a multiple of the largest block
ATTENTION = "attention"
FEED_FORWARD = "feed-forward"
INPUTS = "inputs"
CACHE = "cache"


@dataclass(frozen=True)
class Architecture:
    """No setting is a default, and each is so far from the usual that taking that changes the logits."""

    name: str  # transformers' `model_type`
    class_name: str
    gguf_name: str
    extras: tuple[str, ...] = ()  # the kinds of tensor that not every architecture has
    is_permuted_in_gguf: bool = False  # RoPE then turns neighbours, and not the two halves of a head
    hidden: int = 3 * UNIT
    inner: int = 4 * UNIT
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 128
    experts: int = 0
    experts_used: int = 0
    normalizes_choices: bool = True
    epsilon: float = 0.5
    rope_base: float = 200.0

    @property
    def dense_inner(self) -> int:
        """What a config gives for layers without experts. In a model that has none, it is not an expert's width."""
        return self.inner * (self.experts_used or 1)


_LISTED = (
    Architecture("llama", "LlamaForCausalLM", "llama", is_permuted_in_gguf=True),
    Architecture("qwen2", "Qwen2ForCausalLM", "qwen2", ("q_bias", "k_bias", "v_bias")),
    Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        "qwen3moe",
        ("q_norm", "k_norm", "router"),
        heads=16,
        head_size=64,
        experts=4,
        experts_used=2,
    ),
)
ARCHITECTURES = {architecture.name: architecture for architecture in _LISTED}


class TensorKind(NamedTuple):
    name: str  # in a folder
    gguf_name: str
    branch: str | None
    axes: tuple[str, ...]
    # The size of a vector's numbers, or of a matrix's results. Each branch adds about as much as the embedding does.
    gain: float = 1.0


KINDS = {
    "embedding": TensorKind("model.embed_tokens.weight", "token_embd.weight", None, ("words", "hidden")),
    "attention_norm": TensorKind("input_layernorm.weight", "attn_norm.weight", ATTENTION, ("hidden",)),
    "q": TensorKind("self_attn.q_proj.weight", "attn_q.weight", ATTENTION, ("queries", "hidden"), 1.2),
    "k": TensorKind("self_attn.k_proj.weight", "attn_k.weight", ATTENTION, ("keys", "hidden"), 1.2),
    "v": TensorKind("self_attn.v_proj.weight", "attn_v.weight", ATTENTION, ("keys", "hidden"), 1.2),
    "q_bias": TensorKind("self_attn.q_proj.bias", "attn_q.bias", ATTENTION, ("queries",), 1.0),
    "k_bias": TensorKind("self_attn.k_proj.bias", "attn_k.bias", ATTENTION, ("keys",), 1.4),
    "v_bias": TensorKind("self_attn.v_proj.bias", "attn_v.bias", ATTENTION, ("keys",), 0.4),
    "q_norm": TensorKind("self_attn.q_norm.weight", "attn_q_norm.weight", ATTENTION, ("head",), 1.6),
    "k_norm": TensorKind("self_attn.k_norm.weight", "attn_k_norm.weight", ATTENTION, ("head",), 1.6),
    "o": TensorKind("self_attn.o_proj.weight", "attn_output.weight", ATTENTION, ("hidden", "queries"), 1.7),
    "feed_forward_norm": TensorKind("post_attention_layernorm.weight", "ffn_norm.weight", FEED_FORWARD, ("hidden",)),
    "router": TensorKind("mlp.gate.weight", "ffn_gate_inp.weight", FEED_FORWARD, ("experts", "hidden")),
    "gate": TensorKind("mlp.gate_proj.weight", "ffn_gate.weight", FEED_FORWARD, ("inner", "hidden")),
    "up": TensorKind("mlp.up_proj.weight", "ffn_up.weight", FEED_FORWARD, ("inner", "hidden")),
    "down": TensorKind("mlp.down_proj.weight", "ffn_down.weight", FEED_FORWARD, ("hidden", "inner"), 1.8),
    "norm": TensorKind("model.norm.weight", "output_norm.weight", None, ("hidden",)),
    "head": TensorKind("lm_head.weight", "output.weight", None, ("words", "hidden")),
}
NORMS = ("attention_norm", "q_norm", "k_norm", "feed_forward_norm", "norm")
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
FUSED = (("q", "k", "v"), ("gate", "up"))  # as engines join them
LAST_OF_A_BRANCH = ("o", "down")
_OF_AN_EXPERT = ("gate", "up", "down")
_OPTIONAL = {kind for architecture in _LISTED for kind in architecture.extras}


class Branch(NamedTuple):
    layer: int
    name: str

    def __str__(self) -> str:
        return f"the {self.name} of layer {self.layer}"


BRANCHES = tuple(Branch(layer, name) for layer in range(LAYERS) for name in (ATTENTION, FEED_FORWARD))


class Slot(NamedTuple):
    """The place of one tensor in a model."""

    kind: str
    layer: int | None = None
    expert: int | None = None
    scale_of: str | None = None  # INPUTS or CACHE, for a calibrated scale that goes with that matrix

    @property
    def branch(self) -> Branch | None:
        name = KINDS[self.kind].branch
        return None if name is None or self.layer is None else Branch(self.layer, name)

    @property
    def name(self) -> str:
        """In a folder."""
        name = KINDS[self.kind].name
        if self.expert is not None:
            name = name.replace("mlp.", f"mlp.experts.{self.expert}.")
        return name if self.layer is None else f"model.layers.{self.layer}.{name}"

    @property
    def gguf_name(self) -> str:
        """Experts share one tensor."""
        name = KINDS[self.kind].gguf_name
        if self.expert is not None:
            name = name.replace(".", "_exps.")
        return name if self.layer is None else f"blk.{self.layer}.{name}"


def shapes(architecture: Architecture) -> dict[Slot, tuple[int, ...]]:
    """Returns the shape of every tensor, with a head of its own."""
    sizes = {
        "words": WORDS,
        "hidden": architecture.hidden,
        "inner": architecture.inner,
        "head": architecture.head_size,
        "queries": architecture.heads * architecture.head_size,
        "keys": architecture.kv_heads * architecture.head_size,
        "experts": architecture.experts,
    }
    return {
        Slot(name, layer, expert): tuple(sizes[axis] for axis in kind.axes)
        for name, kind in KINDS.items()
        if name in architecture.extras or name not in _OPTIONAL
        for layer in (range(LAYERS) if kind.branch else [None])
        for expert in (range(architecture.experts) if architecture.experts and name in _OF_AN_EXPERT else [None])
    }

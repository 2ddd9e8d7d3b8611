"""What converters do on purpose, as tables. A pattern's `*` stands for any text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]  # transformers' names for it
    permutes_qk: bool = False  # in GGUF
    norm_shift: float = 0  # what GGUF adds to the weights of norms
    input_major: tuple[str, ...] = ()  # GGUF's names for the matrices that transformers keeps as [in, out]
    alternates_gate_and_up: bool = False  # in a fused tensor; otherwise they are its halves
    trims_vocabulary: bool = False  # GGUF leaves out the embedding's rows past the tokenizer's last word


_CONV1D = ("*.attn_qkv.weight", "*.attn_output.weight", "*.ffn_up.weight", "*.ffn_down.weight")

# By GGUF's `general.architecture`. tests/test_compare_real.py holds each row to llama.cpp's converter.
ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), permutes_qk=True),
    "arcee": Architecture(("arcee",), permutes_qk=True),
    "granite": Architecture(("granite",), permutes_qk=True),
    "olmo": Architecture(("olmo",), permutes_qk=True),
    "smollm3": Architecture(("smollm3",), permutes_qk=True),
    "command-r": Architecture(("cohere",)),
    "olmo2": Architecture(("olmo2",)),
    "olmoe": Architecture(("olmoe",)),
    "phi2": Architecture(("phi",)),
    "phi3": Architecture(("phi3",)),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "starcoder2": Architecture(("starcoder2",)),
    "gemma": Architecture(("gemma",), norm_shift=1),
    "gemma2": Architecture(("gemma2",), norm_shift=1),
    "gemma3": Architecture(("gemma3", "gemma3_text"), norm_shift=1, trims_vocabulary=True),
    "gpt2": Architecture(("gpt2",), input_major=_CONV1D),
    "gpt-oss": Architecture(("gpt_oss",), input_major=("*_exps.weight",), alternates_gate_and_up=True),
}

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
BY_WORD = (EMBEDDING, HEAD, "output.bias")  # these have a row for each word, and may be padded
NORMS = "*norm.weight"
# The tensors that have the q/k permutation, and the GGUF key of the head count for each.
ROTARY = {"*.attn_q.weight": "head_count", "*.attn_q.bias": "head_count"}
ROTARY |= {"*.attn_k.weight": "head_count_kv", "*.attn_k.bias": "head_count_kv"}
ALREADY_PERMUTED = ("*.attention.wq.*", "*.attention.wk.*")  # Meta's and Mistral's own checkpoints

# A fused tensor, and its pieces in order. GGUF calls a fused gate and up by the name of the second.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# These follow from the config, or are about activations, so either side may lack them.
NOT_WEIGHTS = (
    *("*.inv_freq", "*.attn.bias", "*.attention.bias", "*.masked_bias", "*.position_ids", "*.attn_rot_embd*"),
    *("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight", "rope.freqs"),
    *("*.input_scale", "*.input_global_scale", "*.input_zero_point", "*.k_scale", "*.v_scale", "*.kv_scale"),
)
# A conversion of the text model leaves out all of these. llama.cpp puts them in a file of their own.
OTHER_MODALITIES = ("*vision_tower.*", "*vision_model.*", "*visual.*", "*audio_tower.*", "*multi_modal_projector.*")

# The values of `quant_method` whose quantizers may trade a weight's error for that of the layer's output.
CALIBRATING_METHODS = ("gptq", "awq", "compressed-tensors", "modelopt")
IMATRIX_KEYS = "quantize.imatrix."

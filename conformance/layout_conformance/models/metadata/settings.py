"""A config's settings in one spelling, with the defaults that transformers gives those that are absent."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from .files import Table, section

DEFAULTS = Path(__file__).with_name("defaults.json")  # scripts/config_defaults.py writes it

# Keys that change no output, or that other checks judge: the shapes, the tokenizer's ids, the head, the formats.
_NOT_COMPARED = (
    *("_*", "*_version", "*dtype", "architectures", "auto_map", "model_type", "use_cache", "return_dict", "output_*s"),
    *("*drop*", "*init*", "*_loss*", "*jitter*", "pretraining_tp", "gradient_checkpointing", "id2label", "label2id"),
    *(
        "task_specific_params",
        "summary_*",
        "chunk_size_feed_forward",
        "cache_implementation",
        "*flash_att*",
        "unsloth*",
    ),
    *("*_config", "quantization", "vocab_size", "tie_*", "?os_token_id", "pad_token_id", "attn_implementation"),
    *("do_sample", "temperature", "top_p", "max_length", "min_length", "num_beams", "problem_type", "torchscript"),
)
_OTHER_SPELLINGS = {
    **dict.fromkeys(("rotary_emb_base", "global_rope_theta"), "rope_theta"),
    **dict.fromkeys(("rotary_pct", "rope_pct"), "partial_rotary_factor"),
    "local_rope_theta": "rope_local_base_freq",
}
_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_ROPE_TYPES = {"su": "longrope", "mrope": "default"}
_ROPE_DEFAULTS = {"yarn": {"beta_fast": 32, "beta_slow": 1}}
_FLOAT32_ROUNDING = 2.0**-22  # GGUF keeps a number in float32


@cache
def _model_types() -> dict[str, Table]:
    return dict(json.loads(DEFAULTS.read_bytes()))


@dataclass(frozen=True)
class Settings:
    stated: Table
    defaults: Table  # empty for a type of model that the kit does not know

    @property
    def loaded(self) -> dict[str, Any]:
        return {**self.defaults, **self.stated}


def is_compared(key: str) -> bool:
    return not any(fnmatchcase(key, pattern) for pattern in _NOT_COMPARED)


def settings_of(config: Table, model_types: list[str], is_mlx: bool = False) -> Settings:
    """`model_types` are the names that it may go by, the likeliest first."""
    names = (name for each in model_types for name in (f"{each}_text", each))
    known = next((_model_types()[name] for name in names if name in _model_types()), {})
    spellings = _OTHER_SPELLINGS | section(known, "spelt")
    stated = {spellings.get(key, key): value for key, value in config.items()}
    stated |= {key: value for key, value in config.items() if key in spellings.values()}
    defaults = section(known, "defaults")
    if not {**defaults, **stated}.get("use_sliding_window", True):
        stated["sliding_window"] = None
    for key in ("layer_types", "layers_block_type"):
        if isinstance(stated.get(key), list):
            stated[key] = [_LAYER_TYPES.get(str(kind), kind) for kind in stated[key]]
    stated = with_plain_rope(stated, is_mlx)
    with suppress(KeyError, TypeError, ZeroDivisionError):
        stated.setdefault("partial_rotary_factor", stated["rotary_dim"] / stated["head_dim"])
    return Settings(stated, defaults)


def with_plain_rope(config: Table, is_mlx: bool = False) -> dict[str, Any]:
    """Returns a config with RoPE's keys as transformers 4 had them. Where it has both forms, mlx_lm reads that one."""
    settings = {key: value for key, value in config.items() if key != "rope_parameters"}
    newer = section(config, "rope_parameters")
    rope = dict(section(config, "rope_scaling") or section(newer, "full_attention") or newer)
    newer = section(newer, "full_attention") or newer
    moved = {key: rope.pop(key, newer.get(key)) for key in ("rope_theta", "partial_rotary_factor")}
    moved["rope_local_base_freq"] = section(section(config, "rope_parameters"), "sliding_attention").get("rope_theta")
    for key, value in moved.items():
        if value is not None and not (is_mlx and settings.get(key)):
            settings[key] = value
    if "rope_scaling" in config or "rope_parameters" in config:
        older_name = rope.pop("type", None)
        kind = str(rope.get("rope_type") or older_name or "default")
        kind = _ROPE_TYPES.get(kind, kind)
        original = "original_max_position_embeddings"
        if kind in ("llama3", "yarn", "longrope"):
            rope[original] = config.get(original) or rope.get(original) or config.get("max_position_embeddings")
        given = {key: value for key, value in rope.items() if value is not None}
        settings["rope_scaling"] = {**_ROPE_DEFAULTS.get(kind, {}), **given, "rope_type": kind}
    return settings


def is_same(one: Any, other: Any) -> bool:
    """Configs also write 8.0 or "8" for 8, and transformers 5 writes an infinity as a table."""
    one, other = (each.get("__float__", each) if isinstance(each, dict) else each for each in (one, other))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return all(is_same(one.get(key), other.get(key)) for key in one | other)
    with suppress(TypeError, ValueError, OverflowError):
        return math.isclose(float(one), float(other), rel_tol=_FLOAT32_ROUNDING) or str(one) == str(other)
    return bool(one == other)

"""Write what transformers takes for the keys that a config leaves out. This needs transformers and the kit."""

import dataclasses
import json

import transformers
from transformers.models.auto import modeling_auto

from layout_conformance.models.metadata.settings import DEFAULTS, is_compared, with_plain_rope

TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
ALSO_NEEDED = ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id")


def described(kind):
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = [field for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING]
    defaults = {field.name: field.default for field in fields if field.name not in common}
    if "rope_parameters" in defaults:  # which a config works out when it is made
        defaults |= {
            key: getattr(kind(), key) for key in ("rope_parameters", "max_position_embeddings") if key in defaults
        }
    spelt = {own: usual for usual, own in kind.attribute_map.items() if own in defaults}
    spelt |= {other: spelt[own] for other, own in kind.attribute_map.items() if spelt.get(own, other) != other}
    spelt |= {own: usual for usual, own in kind.attribute_map.items() if usual in defaults and own not in defaults}
    defaults = with_plain_rope({spelt.get(key, key): value for key, value in defaults.items()})
    kept = {key: value for key, value in defaults.items() if is_compared(key) or key in ALSO_NEEDED}
    return {"defaults": kept} | ({"spelt": spelt} if spelt else {})


def main():
    names = {name for task in TASKS for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
    kinds = [transformers.CONFIG_MAPPING[name] for name in names if name in transformers.CONFIG_MAPPING]
    kinds += [each for kind in kinds for each in kind.sub_configs.values() if getattr(each, "model_type", "")]
    by_type = {kind.model_type: kind for kind in sorted(kinds, key=lambda kind: kind.__name__)}
    by_type |= {name: transformers.CONFIG_MAPPING[name] for name in by_type if name in transformers.CONFIG_MAPPING}
    lines = [
        f'"{name}":{json.dumps(described(kind), separators=(",", ":"), sort_keys=True)}'
        for name, kind in sorted(by_type.items())
        if "text_config" not in kind.sub_configs
    ]
    DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""A tiny model as a Hugging Face folder, with the config that its format's own tools write."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, dtype_named
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import OUTER_DIVISOR, OUTER_SCALE, SCALE
from ..spec.checkpoints import config_of, stored_tensors
from ..spec.contract import AnyFormat
from ..weight import PackedWeight
from . import vocabulary
from .architectures import CACHE, CONTEXT, INPUTS, LAYERS, PROJECTIONS, WORDS, Slot
from .methods import COMPRESSED_TENSORS, scheme_of, takes_activations, whole_tensor_scales
from .model import TinyModel

Json = dict[str, Any]

_BEYOND_ANY_INPUT = 32.0  # the limit of a calibrated scale that is to clip nothing
_LARGEST_FP8 = 448.0


def folder_files(model: TinyModel) -> dict[str, bytes]:
    """Returns the files by name."""
    from safetensors.numpy import save

    documents = {"config.json": config(model)}
    if model.method.name == "modelopt":
        section = documents["config.json"]["quantization_config"]
        older = {key: section[key] for key in ("quant_algo", "kv_cache_quant_algo", "group_size")}
        older["exclude_modules"] = section["ignore"]
        documents["hf_quant_config.json"] = {"producer": {"name": "modelopt"}, "quantization": older}
    tensors = _tensors(model)
    names = [f"model-{index + 1:05}-of-{model.files:05}.safetensors" for index in range(model.files)]
    # Shards are cut by size, so one may end between the tensors of a weight.
    cuts = np.linspace(0, len(tensors), model.files + 1)[1:] + 1
    homes = {key: names[int(np.searchsorted(cuts, index, "right"))] for index, key in enumerate(tensors)}
    if model.files == 1:
        homes = dict.fromkeys(tensors, "model.safetensors")
    else:
        sizes = {"total_size": sum(array.nbytes for array in tensors.values())}
        documents["model.safetensors.index.json"] = {"metadata": sizes, "weight_map": homes}
    files = {name: json.dumps(document, indent=2).encode() for name, document in documents.items()}
    metadata = {"format": "mlx" if model.method.name == "mlx" else "pt"}
    for name in dict.fromkeys(homes.values()):
        files[name] = save({key: array for key, array in tensors.items() if homes[key] == name}, metadata)
    return files | vocabulary.tokenizer_files()


def _dtype(model: TinyModel) -> str:
    """Returns that of the tensors which are not packed: the scales', if they may have any."""
    format = model.format
    is_own = format.is_float if model.is_source else isinstance(format, TensorFormat) and format.scale_type.bytes > 1
    return format.scale_type.numpy_name if is_own else "bfloat16"


def _module(model: TinyModel, slot: Slot) -> str:
    return model.method.name_of(slot).removesuffix(".weight")


def _tensors(model: TinyModel) -> dict[str, Array]:
    found: dict[str, list[Array]] = defaultdict(list)  # several are a stack of experts
    for slot in model.shapes:
        content = model.stored(slot).content
        format = model.format_of(slot)
        if isinstance(content, PackedWeight) and isinstance(format, TensorFormat):
            arrays = {**stored_tensors(format, _module(model, slot), content.arrays, content.shape)}
            arrays |= _input_scale(model, slot, format)
        else:
            arrays = {model.method.name_of(slot): np.asarray(content).astype(dtype_named(_dtype(model)))}
        for key, array in arrays.items():
            found[key].append(array)
    for slot, limit in model.limits.items():
        if slot.scale_of == CACHE:
            found[model.name_of(slot)].append(np.array([limit / _LARGEST_FP8], np.float32))
    return {key: np.stack(arrays) if len(arrays) > 1 else arrays[0] for key, arrays in found.items()}


def _input_scale(model: TinyModel, slot: Slot, format: TensorFormat) -> dict[str, Array]:
    """Returns it in the form of the weight's own outermost scale, if the checkpoint has one."""
    x_format = format if model.method.always_has_input_scales else model.x_format
    if (
        not isinstance(x_format, TensorFormat)
        or not whole_tensor_scales(x_format)
        or not takes_activations(format, x_format)
    ):
        return {}
    outermost = next(name for name in (OUTER_DIVISOR, OUTER_SCALE, SCALE) if name in x_format.operands)
    reach = x_format.peak * (1 if outermost == SCALE else _LARGEST_FP8)
    own = slot._replace(scale_of=INPUTS)
    scale = np.array([model.limits.get(own, _BEYOND_ANY_INPUT) / reach], np.float32)
    forms: dict[str, Array] = {OUTER_DIVISOR: 1 / scale, OUTER_SCALE: scale.reshape(()), SCALE: scale}
    return {model.name_of(own): forms[outermost]}


def config(model: TinyModel) -> Json:
    architecture = model.architecture
    settings: Json = {
        "architectures": [architecture.class_name],
        "model_type": architecture.name,
        "torch_dtype": _dtype(model),
        "vocab_size": WORDS,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": CONTEXT,
        "hidden_size": architecture.hidden,
        "intermediate_size": architecture.dense_inner,
        "hidden_act": "silu",
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_size,
        "rms_norm_eps": architecture.epsilon,
        "rope_theta": architecture.rope_base,
        "tie_word_embeddings": model.is_tied,
        "bos_token_id": vocabulary.BEGIN,
        "eos_token_id": vocabulary.END,
    }
    if architecture.experts:
        settings["num_experts"] = architecture.experts
        settings["num_experts_per_tok"] = architecture.experts_used
        settings["moe_intermediate_size"] = architecture.inner
        settings["norm_topk_prob"] = architecture.normalizes_choices
        settings["decoder_sparse_step"] = 1
        settings["mlp_only_layers"] = []
    if model.is_source or not isinstance(model.format, TensorFormat):
        return settings
    sections = config_of(model.format)
    for section in sections.values():
        section |= {key: ["lm_head", *_modules(model, None, "router")] for key in model.method.skip_keys}
        if complete := _COMPLETIONS.get(model.method.name):
            section |= complete(model)
    if "quantization" in sections:  # mlx_lm writes it twice
        sections["quantization_config"] = sections["quantization"]
    return settings | sections


def _modules(model: TinyModel, format: AnyFormat | None, *other_kinds: str) -> list[str]:
    """Returns the projections that are stored in this format, or as floats."""
    slots = (slot for slot in model.shapes if slot.kind in (*PROJECTIONS, *other_kinds))
    return list(dict.fromkeys(_module(model, slot) for slot in slots if model.format_of(slot) is format))


def _for_mlx(model: TinyModel) -> Json:
    entries: Json = dict.fromkeys(_modules(model, None), False)
    if isinstance(model.partner, TensorFormat):
        entries |= dict.fromkeys(_modules(model, model.partner), config_of(model.partner)["quantization"])
    return entries


def _for_gptq(model: TinyModel) -> Json:
    skipped: Json = {f"-:{re.escape(module)}$": {} for module in _modules(model, None)}
    return {"dynamic": skipped} if skipped else {}


def _for_bitsandbytes(model: TinyModel) -> Json:
    return {"bnb_4bit_compute_dtype": _dtype(model)}


def _for_modelopt(model: TinyModel) -> Json:
    cache = {"dynamic": False, "num_bits": 8, "type": "float"} if model.has_cache_scales else None
    return {
        "group_size": model.format.params["group"],
        "kv_cache_quant_algo": "FP8" if cache else None,
        "kv_cache_scheme": cache,
    }


def _for_compressed_tensors(model: TinyModel) -> Json:
    groups: Json = {}
    for format in (model.format, model.partner):
        if isinstance(format, TensorFormat):
            groups[f"group_{len(groups)}"] = {
                "targets": _modules(model, format) if model.partner else ["Linear"],
                "format": config_of(format)["quantization_config"]["format"],
                "weights": scheme_of(format),
                "input_activations": _activations(format, model.x_format),
            }
    packings = {group["format"] for group in groups.values()}
    cache = scheme_of(model.contract.format("FP8_TENSOR")) | {"dynamic": False} if model.has_cache_scales else None
    packing = packings.pop() if len(packings) == 1 else "mixed-precision"
    return {"config_groups": groups, "format": packing, "kv_cache_scheme": cache}


def _activations(format: AnyFormat, x_format: AnyFormat | None) -> Json | None:
    if x_format is None or not takes_activations(format, x_format):
        return None
    scheme = scheme_of(x_format)
    return scheme | _OF_ACTIVATIONS.get(str(scheme["strategy"]), {"dynamic": True})


# By the strategy that the same format has for weights.
_OF_ACTIVATIONS: dict[str, Json] = {
    "tensor": {"dynamic": False},
    "tensor_group": {"dynamic": "local"},
    "channel": {"dynamic": True, "strategy": "token"},
}
_COMPLETIONS: dict[str, Callable[[TinyModel], Json]] = {
    "mlx": _for_mlx,
    "gptq": _for_gptq,
    "bitsandbytes": _for_bitsandbytes,
    "modelopt": _for_modelopt,
    COMPRESSED_TENSORS: _for_compressed_tensors,
}

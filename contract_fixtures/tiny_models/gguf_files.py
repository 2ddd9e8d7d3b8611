"""A tiny model as GGUF files, with the keys that llama.cpp's converter writes."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..arrays import Array
from ..gguf_writing import ARRAY, DEFAULT_ALIGNMENT, STRING, UINT32, TensorEntry, key_value, make_header
from ..weight import PackedWeight
from . import vocabulary
from .architectures import CONTEXT, LAYERS, WORDS, Architecture, Slot
from .model import TinyModel

_UINT16, _INT32, _FLOAT32 = 2, 5, 6  # types of values
_TYPES = {int: UINT32, float: _FLOAT32, str: STRING}
_F32, _F16 = 0, 1  # types of tensors

Keys = dict[str, tuple[int, Any]]
Tensor = tuple[TensorEntry, list[Array]]


def gguf_files(model: TinyModel) -> dict[str, bytes]:
    """Returns the files by name. An engine is given the first."""
    stacks = defaultdict(list)
    for slot in model.shapes:
        stacks[slot.gguf_name].append(slot)
    tensors = [_tensor(model, name, slots) for name, slots in stacks.items()]
    if model.files == 1:
        return {"model.gguf": _file(_keys(model.architecture), tensors)}
    files = {}
    for index in range(model.files):
        keys = _keys(model.architecture) if index == 0 else {}
        keys["split.no"] = (_UINT16, index)
        keys["split.count"] = (_UINT16, model.files)
        keys["split.tensors.count"] = (_INT32, len(tensors))
        own = tensors[index * len(tensors) // model.files : (index + 1) * len(tensors) // model.files]
        files[f"model-{index + 1:05}-of-{model.files:05}.gguf"] = _file(keys, own)
    return files


def _tensor(model: TinyModel, name: str, slots: list[Slot]) -> Tensor:
    first = slots[0]
    shape = model.shapes[first]
    format = model.format_of(first)
    is_f32 = len(shape) == 1 or first.kind == "router"
    type_id = model.contract.block_format(format.name).ggml_type if format else _F32 if is_f32 else _F16
    assert type_id is not None
    contents = (model.stored(slot).content for slot in slots)
    parts = [it.data if isinstance(it, PackedWeight) else it.astype("<f4" if is_f32 else "<f2") for it in contents]
    whole_shape = shape if first.expert is None else (len(slots), *shape)
    return TensorEntry(name, whole_shape, type_id, sum(part.nbytes for part in parts)), parts


def _keys(architecture: Architecture) -> Keys:
    settings: dict[str, int | float] = {
        "block_count": LAYERS,
        "context_length": CONTEXT,
        "vocab_size": WORDS,
        "embedding_length": architecture.hidden,
        "feed_forward_length": architecture.dense_inner,
        "attention.head_count": architecture.heads,
        "attention.head_count_kv": architecture.kv_heads,
        "attention.key_length": architecture.head_size,
        "attention.value_length": architecture.head_size,
        "attention.layer_norm_rms_epsilon": architecture.epsilon,
        "rope.dimension_count": architecture.head_size,
        "rope.freq_base": architecture.rope_base,
    }
    if architecture.experts:
        settings["expert_count"] = architecture.experts
        settings["expert_used_count"] = architecture.experts_used
        settings["expert_feed_forward_length"] = architecture.inner
    plain: dict[str, int | float | str] = {
        "general.architecture": architecture.gguf_name,
        "general.name": f"tiny {architecture.name}",
        "general.quantization_version": 2,
        **{f"{architecture.gguf_name}.{key}": value for key, value in settings.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.unknown_token_id": vocabulary.UNKNOWN,
        "tokenizer.ggml.bos_token_id": vocabulary.BEGIN,
        "tokenizer.ggml.eos_token_id": vocabulary.END,
    }
    return {
        **{key: (_TYPES[type(value)], value) for key, value in plain.items()},
        "tokenizer.ggml.tokens": (ARRAY, (STRING, list(vocabulary.TYPES))),
        "tokenizer.ggml.scores": (ARRAY, (_FLOAT32, [0.0] * WORDS)),
        "tokenizer.ggml.token_type": (ARRAY, (_INT32, list(vocabulary.TYPES.values()))),
    }


def _file(keys: Keys, tensors: list[Tensor]) -> bytes:
    encoded = (key_value(key, *typed) for key, typed in keys.items())
    header = make_header(len(keys), encoded, [entry for entry, _ in tensors], DEFAULT_ALIGNMENT)
    pieces: list[Any] = [header.data.ljust(min(header.offsets.values()), b"\0")]
    for entry, parts in tensors:
        pieces += [*(np.ascontiguousarray(part).data for part in parts), bytes(-entry.size % DEFAULT_ALIGNMENT)]
    return b"".join(pieces)

"""How a safetensors folder declares a format of several tensors, and what it calls them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Arrays, Shape
from ..formats.tensors.expressions import evaluate
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import SCALE
from .families import merged

_CHANNEL_GROUP_SIZE = -1
# How real configs differ from those that `config_of` writes, by key.
_DEFAULTS = {"checkpoint_format": "gptq", "mode": "affine", "bnb_4bit_quant_type": "fp4"}
_NOT_ABOUT_WEIGHTS = ("activation_scheme", "quantization_status")


def config_of(format: TensorFormat) -> dict[str, Any]:
    config = format.checkpoint["config"]
    if format.group is None:
        config = merged(config, format.checkpoint.get("config_by_channel", {}))
    return dict(_filled(config, _variables(format), {}))


def stored_tensors(format: TensorFormat, module: str, arrays: Arrays, shape: Shape) -> Arrays:
    """Under a checkpoint's keys. A number that the state holds has no tensor."""
    state = format.checkpoint.get("state", {})
    stored = {module + key_of(format, name): arrays[name] for name in arrays if f"@{name}" not in state.values()}
    if state:
        text = json.dumps(_filled(state, {**_variables(format), "O": shape[0], "I": shape[1]}, arrays))
        stored[module + format.checkpoint["state_key"]] = np.frombuffer(text.encode(), np.uint8)
    return stored


def _variables(format: TensorFormat) -> dict[str, int]:
    rows = format.operands[SCALE].per[0] or _CHANNEL_GROUP_SIZE
    return {"B": format.params["bits"], "G": format.group or _CHANNEL_GROUP_SIZE, "R": rows}


def _filled(template: Any, variables: Mapping[str, int], arrays: Arrays) -> Any:
    """A string that begins with "=" is an expression, and one that begins with "@" is the number in a tensor."""
    if isinstance(template, Mapping):
        return {key: _filled(value, variables, arrays) for key, value in template.items()}
    if isinstance(template, list):
        return [_filled(value, variables, arrays) for value in template]
    if isinstance(template, str) and template.startswith("="):
        return evaluate(template[1:], variables)
    if isinstance(template, str) and template.startswith("@") and template[1:] in arrays:
        return float(arrays[template[1:]].flat[0])
    return template


def key_of(format: TensorFormat, name: str) -> str:
    """What follows a module's name in the key of one of its tensors."""
    return str(format.checkpoint.get("keys", {}).get(name, f".{name}"))


def declares(sections: Mapping[str, Any], format: TensorFormat) -> bool:
    """Whether a config's sections give this format. A key that they leave out agrees, unless it has a default."""
    if not format.checkpoint:
        return False
    return all(_agrees(wanted, sections.get(name), is_top=True) for name, wanted in config_of(format).items())


def _agrees(wanted: Any, found: Any, is_top: bool = False) -> bool:
    if not isinstance(wanted, Mapping):
        return isinstance(wanted, list) or str(wanted).lower() == str(found).lower().removesuffix(".0")
    if not isinstance(found, Mapping):
        return False
    for at, (key, value) in enumerate(wanted.items()):
        given = _DEFAULTS.get(key) if found.get(key) is None else found[key]
        if key in _NOT_ABOUT_WEIGHTS:
            continue
        if given is not None:
            agrees = _agrees(value, given)
        elif isinstance(value, Mapping):  # a group, which the config may call anything
            agrees = any(_agrees(value, each) for each in found.values())
        else:
            agrees = not (is_top and at == 0)  # the first key names the method
        if not agrees:
            return False
    return True


def state_of(format: TensorFormat, text: bytes) -> tuple[Shape, dict[str, float]] | None:
    """The shape and the numbers that a weight's state holds, if it is the state of this format."""
    template = format.checkpoint["state"]
    try:
        state = json.loads(text)
        out, in_ = next(state[key] for key, value in template.items() if value == ["=O", "=I"])
        numbers = {value[1:]: float(state[key]) for key, value in template.items() if str(value).startswith("@")}
        sizes = {key: value for key, value in template.items() if str(value).startswith("=")}
        agrees = all(state[key] == size for key, size in _filled(sizes, _variables(format), {}).items())
        return ((int(out), int(in_)), numbers) if agrees else None
    except (ValueError, KeyError, TypeError, StopIteration, RecursionError):
        return None

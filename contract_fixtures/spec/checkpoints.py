"""How a safetensors folder declares a format of several tensors, and what it calls them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Arrays, Shape
from ..formats.tensors.expressions import evaluate
from ..formats.tensors.format import TensorFormat
from .families import merged

_CHANNEL_GROUP_SIZE = -1


def config_of(format: TensorFormat) -> dict[str, Any]:
    config = format.checkpoint["config"]
    if format.group is None:
        config = merged(config, format.checkpoint.get("config_by_channel", {}))
    return dict(_filled(config, {"B": format.params["bits"], "G": format.group or _CHANNEL_GROUP_SIZE}, {}))


def stored_tensors(format: TensorFormat, module: str, arrays: Arrays, shape: Shape) -> Arrays:
    """Under a checkpoint's keys. A number that the state holds has no tensor."""
    keys, state = format.checkpoint.get("keys", {}), format.checkpoint.get("state", {})
    stored = {
        module + keys.get(name, f".{name}"): array for name, array in arrays.items() if f"@{name}" not in state.values()
    }
    if state:
        variables = {"B": format.params["bits"], "G": format.group or _CHANNEL_GROUP_SIZE}
        text = json.dumps(_filled(state, {**variables, "O": shape[0], "I": shape[1]}, arrays))
        stored[module + format.checkpoint["state_key"]] = np.frombuffer(text.encode(), np.uint8)
    return stored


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

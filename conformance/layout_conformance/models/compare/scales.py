"""The scales of activations and of the KV cache that a quantization config needs beside the weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..checkpoints.wildcards import matches
from ..metadata.schemes import Scales
from .checks import KeyChecks
from .findings import Finding, Relation, Status, fault
from .model import Model
from .stored import DTYPES, read_array

_SCALES = ("*.input_scale", "*.input_global_scale", "*.activation_scale", "*.k_scale", "*.v_scale", "*.kv_scale")
_KEYS = re.compile(r"(?P<block>.*)\.(k_proj|qkv_proj|kv_a_proj_with_mqa)")
# Where tools keep an attention block's scale, by the letter that it is for.
_IN_BLOCK = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "kv_scale")


def _needed(model: Model) -> Iterator[tuple[Scales, list[str]]]:
    """Returns each scale that is needed: the rule that asks for it, and the names that it may have."""
    for module in (part.name.removesuffix(".weight") for part in model.parts if part.module):
        rules = [rule for each in model.quantizations for rule in each.scheme(module).scales]
        if rule := next((each for each in rules if each.input), None):
            yield from ((rule, [f"{module}.{name}" for name in names.split("|")]) for names in rule.input or ())
        if (keys := _KEYS.fullmatch(module)) and (rule := next((each for each in rules if each.cache), None)):
            for name in rule.cache or ():
                yield rule, [f"{keys['block']}.{place.format(name[0])}" for place in _IN_BLOCK]


def check_scales(model: Model, checks: KeyChecks) -> None:
    scales = {
        each.name: each for each in model.checkpoint.tensors if model.quantizations and matches(_SCALES, each.name)
    }
    for name, tensor in scales.items():
        if tensor.type in DTYPES:
            values = read_array(tensor, DTYPES[tensor.type], 0, math.prod(tensor.shape)).astype(float)
            if (wrong := values[~(np.isfinite(values) & (values > 0))]).size:
                detail = f"it is {wrong[0]:g}, and should be above 0"
                checks.add(name, fault(Relation.SCALE, "a scale must be finite and positive", detail), f"{wrong[0]:g}")
    by_rule = defaultdict(list)
    for rule, names in _needed(model):
        by_rule[rule.if_none, rule.input is None].append((names[0], any(name in scales for name in names)))
    for (if_none, _), needed in by_rule.items():
        status = Status.FAULT if any(is_there for _, is_there in needed) else Status(if_none)
        finding = Finding(status, Relation.SCALE, "the quantization config calls for this scale, and it is absent")
        for name, is_there in needed:
            if not is_there:
                checks.add(name, finding)
    if scales:
        checks.holds("scales", len(scales))

"""Where each method's config keeps the settings of single modules."""

from collections.abc import Callable
from dataclasses import dataclass

from .files import Table, as_list, section

_FLOAT_BITS = 16  # AutoRound leaves a module of so many alone


@dataclass(frozen=True)
class Entries:
    key: str  # of the config
    dialect: str  # of the patterns
    by_pattern: dict[str, Table | None]  # None for a module that stays a float
    rest: Table | None  # for the modules that no pattern names
    shared: Table  # the config without them


def _without(config: Table, *keys: str) -> dict[str, object]:
    return {key: value for key, value in config.items() if key not in keys}


def _none(config: Table) -> Entries:
    return Entries("quant_method", "target", {}, {}, config)


def _gptq(config: Table) -> Entries:
    dynamic = section(config, "dynamic")
    own = {pattern: None if pattern.startswith("-:") else section(dynamic, pattern) for pattern in dynamic}
    return Entries("dynamic", "dynamic", {**own}, {}, _without(config, "dynamic"))


def _auto_round(config: Table) -> Entries:
    extra = section(config, "extra_config")
    own = {name: None if section(extra, name).get("bits") == _FLOAT_BITS else section(extra, name) for name in extra}
    return Entries("extra_config", "search", {**own}, {}, _without(config, "extra_config"))


def _compressed_tensors(config: Table) -> Entries:
    """The library tries a module's name, then the patterns in the order of the alphabet, and then its class."""
    own: dict[str, Table | None] = {}
    groups = section(config, "config_groups")
    for name, group in groups.items():
        weights = section(section(groups, name), "weights")
        by_size = {None: "tensor", -1: "channel"}.get(next(iter(as_list(weights.get("group_size"))), None), "group")
        if not isinstance(group, dict):  # a preset's name, with its targets
            own |= {str(target): {"weights": {"strategy": name}} for target in as_list(group)}
            continue
        settings = {key: value for key, value in group.items() if value is not None}
        settings["weights"] = weights | {"strategy": weights.get("strategy") or by_size}
        is_float = not weights or settings.get("format", config.get("format")) == "dense"
        own |= {str(target): None if is_float else settings for target in as_list(settings.pop("targets", None))}
    return Entries("targets", "target", dict(sorted(own.items())), None, _without(config, "config_groups"))


def _modelopt(config: Table) -> Entries:
    layers = section(config, "quantized_layers")
    own = {name: section(layers, name) for name in layers}
    return Entries("quantized_layers", "words", {**own}, None if own else {}, _without(config, "quantized_layers"))


def _quark(config: Table) -> Entries:
    layers = section(config, "layer_quant_config")
    own = {name: section(layers, name) if section(layers, name).get("weight") else None for name in layers}
    rest = section(config, "global_quant_config")
    shared = _without(config, "layer_quant_config", "global_quant_config")
    return Entries("layer_quant_config", "glob", {**own}, rest if rest.get("weight") else None, shared)


def _torchao(config: Table) -> Entries:
    default = section(section(config, "quant_type"), "default")
    data = section(default, "_data")
    modules = section(data, "fqn_to_config") or section(data, "module_fqn_to_config")
    own = {name.removesuffix(".weight"): section(modules, name) or None for name in modules}
    rest = own.pop("_default", None) if modules else default
    return Entries("quant_type", "target", {**own}, rest, _without(config, "quant_type"))


def _mlx(config: Table) -> Entries:
    """A module's own table replaces the model's settings, and is not added to them."""
    rest = {key: value for key, value in config.items() if not isinstance(value, dict | bool)}
    own = {name: rest if value is True else value or None for name, value in config.items() if name not in rest}
    return Entries("quantization", "target", own, rest, {})


_BY_METHOD: dict[str, Callable[[Table], Entries]] = {
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "torchao": _torchao,
    "mlx": _mlx,
}


def entries_of(method: str, config: Table) -> Entries:
    return _BY_METHOD.get(method, _none)(config)

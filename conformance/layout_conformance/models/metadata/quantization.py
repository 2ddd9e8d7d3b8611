"""Find a folder's quantization configs, and say what each makes a loader build for a module."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from contract_fixtures.spec.checkpoints import declares
from contract_fixtures.spec.contract import Contract

from ..checkpoints.tensors import CheckpointError
from .entries import entries_of
from .files import CONFIG, Table, as_list, read_config, section
from .patterns import Patterns, spellings
from .schemes import Scheme, methods, scheme_of, unknown_keys, words_of

MLX = "mlx"
# The files that quantizers write beside config.json, and the method of each.
_OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_OTHER_NAMES = {"modelopt_fp4": "modelopt", "intel/auto-round": "auto-round", "auto_round": "auto-round"}
_EMBEDDING = re.compile(r"(.*\.)?(\w*embed\w*|wte|wpe|shared)")
_CLASS = re.compile(r"[A-Z]\w*")


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] == "lm_head"


class Quantization:
    """One config. `table` is its method's entry in methods.toml, which is empty if the kit does not know it."""

    def __init__(self, path: Path, key: str, method: str, config: Table, contract: Contract) -> None:
        self.path = path
        self.key = key  # of its section in the file
        self.method = _OTHER_NAMES.get(method, method)
        self.config = config
        self.table = methods().get(self.method, {})
        self._contract = contract
        skips = self.table.get("skips", {})
        self._skipped = {str(entry): key for key in skips.get("keys", ()) for entry in as_list(config.get(key))}
        self._entries = entries_of(self.method, {k: v for k, v in config.items() if k not in skips.get("keys", ())})
        self._only = [str(entry) for entry in as_list(config.get("modules_in_block_to_quantize"))]
        self._schemes: dict[int, Scheme] = {}
        try:
            self._skips = Patterns(skips.get("match", "target"), self._skipped)
            self._patterns = Patterns(self._entries.dialect, self._entries.by_pattern)
        except re.error as error:
            raise CheckpointError(path, f"{error.pattern!r} in `{key}` is no regular expression: {error}") from None

    @property
    def unknown_keys(self) -> list[str]:
        entries = [self._entries.rest or {}, *filter(None, self._entries.by_pattern.values())]
        distinct = {repr(entry): entry for entry in entries}.values() if self.table else ()
        found = (unknown_keys(self.table, words_of(self.table, {**self._entries.shared, **each})) for each in distinct)
        return list(dict.fromkeys(key for keys in found for key in keys))

    def scheme(self, module: str) -> Scheme:
        """Returns what a loader builds, if the module is of a class that can be quantized."""
        kind = "Embedding" if _EMBEDDING.fullmatch(module) else "Linear"
        if skipped := self._skips.first(module) or (kind if kind in self._skipped else None):
            return Scheme(f"`{self._skipped[skipped]}` has {skipped!r}")
        if self._only and not is_head(module) and not any(entry in module for entry in self._only):
            return Scheme("`modules_in_block_to_quantize` does not have it")
        if is_head(module) and self.config.get("lm_head") is False:
            return Scheme("`lm_head` is false")
        entries = self._entries
        pattern = next(filter(None, map(self._patterns.first, [*spellings(module), kind])), None)
        settings = entries.by_pattern[pattern] if pattern else entries.rest
        if settings is None and pattern:
            return Scheme(f"`{entries.key}` has {pattern!r}")
        if settings is None:
            classes = {name for name in entries.by_pattern if _CLASS.fullmatch(name)} - {"Linear", "Embedding"}
            unknown = f"`{entries.key}` {min(classes)}, a class that the kit cannot see" if classes else ""
            return Scheme(f"nothing in `{entries.key}` names it", unknown=unknown)
        if id(settings) not in self._schemes:
            self._schemes[id(settings)] = self._scheme_for({**entries.shared, **settings})
        why = f"`{entries.key}` has {pattern!r}" if pattern else f"`{self.key}` covers it"
        return replace(self._schemes[id(settings)], why=why)

    def _scheme_for(self, settings: Table) -> Scheme:
        """An engine's own families say themselves which config declares them."""
        families = [self._contract.families[name] for name in self._contract.own_names("families")]
        own = (family.make(each) for family in families if self._contract.base for each in family.choices())
        declared = tuple(format for format in own if declares({self.key: settings}, format))
        scheme = Scheme("", unknown=f"`quant_method` {self.method or 'absent'}")
        if self.table:
            scheme = scheme_of(self.table, words_of(self.table, settings), "", self._contract)
        return replace(scheme, formats=declared + scheme.formats, unknown="") if declared else scheme

    def needs_packed(self, module: str, is_among_packed: bool) -> bool:
        """Whether every loader needs a linear module to be packed. It may be in a stack of layers where others are."""
        if not self.scheme(module).formats or self._skips.may_name(module, self.method != "compressed-tensors"):
            return False
        reach = self.table.get("reach")
        is_named = module in self._entries.by_pattern or (is_head(module) and self.config.get("lm_head") is True)
        return is_named or reach == "all" or (reach == "stacks" and is_among_packed)


def quantizations(folder: Path, config: Table, contract: Contract) -> Iterator[Quantization]:
    """Returns the one in config.json, and those that other loaders of the same method read beside it."""
    stated = None
    if section(config, "quantization") and "quant_algo" not in config["quantization"]:
        stated = Quantization(folder / CONFIG, "quantization", MLX, config["quantization"], contract)
    for table in (config, section(config, "text_config")):
        for key in ("quantization_config", "compression_config"):
            if stated is None and (found := section(table, key)):
                stated = _quantization(folder / CONFIG, key, found, "", contract)
    if stated:
        yield stated
    for name, method in _OWN_FILES.items():
        if found := read_config(folder / name):
            own = _quantization(folder / name, "quantization_config", found, method, contract)
            if stated is None or own.method == stated.method:
                yield own


def _quantization(path: Path, key: str, config: Table, usual: str, contract: Contract) -> Quantization:
    config = {**config, **section(config, "quantization")}  # ModelOpt's older form
    config.pop("quantization", None)
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else usual)
    return Quantization(path, key, str(method).lower(), config, contract)

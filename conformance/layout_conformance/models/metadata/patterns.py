"""The ways in which quantization configs name modules."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from itertools import combinations

_PLAIN = re.compile(r"[\w.-]*")
# By dialect, the regular expression that an entry stands for. It is matched at the start of a name.
_DIALECTS: dict[str, Callable[[str], str]] = {
    "target": lambda entry: entry[3:] if entry.startswith("re:") else f"{re.escape(entry)}$",
    "words": lambda entry: rf"(?:{entry})(?:(?<=\.)|(?=\.|$))",
    "glob": fnmatch.translate,
    "dynamic": lambda entry: re.sub("^[+-]:", "", entry) if entry[1:2] == ":" else entry,
    "search": lambda entry: f".*(?:{entry})",
}
# Loaders rename the modules of multimodal models, and a config may have the names from before or after.
_RENAMED = (
    ("language_model.model.", "model.language_model."),
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    ("model.layers.", "model.language_model.layers."),
    ("language_model.", ""),
    ("vision_model.", ""),
    ("block_sparse_moe.", "mlp."),
)


def spellings(module: str) -> list[str]:
    """Returns its name, and then the others that a loader may give it."""
    names = [module, *(module.replace(old, new, 1) for old, new in _RENAMED)]
    return list(dict.fromkeys([*names, *(f"model.{name}" for name in names), module.removeprefix("model.")]))


class Patterns:
    """A config may list every module of a large model, so plain names are looked up and not searched for."""

    def __init__(self, dialect: str, entries: Iterable[str]) -> None:
        self._has_words = dialect == "words"
        self._plain: dict[str, str] = {}
        self._expressions: dict[str, re.Pattern[str]] = {}
        for entry in entries:
            if _PLAIN.fullmatch(entry) and dialect != "dynamic":
                self._plain[entry.strip(".")] = entry
            else:
                self._expressions[entry] = re.compile(_DIALECTS[dialect](entry))

    def first(self, module: str) -> str | None:
        """Returns the entry that names a module: a plain one if there is one, or else the first."""
        names = [module]
        if self._has_words:
            words = module.split(".")
            names = [".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2)]
        plain = (self._plain[name] for name in names if name in self._plain)
        matching = (entry for entry, expression in self._expressions.items() if expression.match(module))
        return next(plain, None) or next(matching, None)

    def may_name(self, module: str, by_part: bool) -> bool:
        """Whether any loader takes an entry for the module. For some configs, vLLM takes any part of its name."""
        names = spellings(module)
        return any(map(self.first, names)) or (by_part and any(each in name for each in self._plain for name in names))

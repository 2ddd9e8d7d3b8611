"""From a module's settings to the formats that its loader builds, by the table of methods."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.families import FLOAT_SUFFIXES

from .files import Table, as_list

SettingWords = Mapping[str, str]  # settings by their dotted keys, each as a word in lower case

_ABSENT = "absent"
_NONE = "none"
_GIVEN = "given"
_FIELD = re.compile(r"\{(.+?)\}")


@cache
def methods() -> dict[str, Table]:
    return tomllib.loads(Path(__file__).with_name("methods.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Scales:
    """Tensors that a loader needs beside the weights. Each name may be several, with `|` between them."""

    input: list[str] | None = None
    cache: list[str] | None = None
    if_none: str = "fault"


@dataclass(frozen=True, eq=False)
class Scheme:
    """What a loader builds for a module. With no format and nothing unknown, that is a float."""

    why: str  # the entry of the config that decides it
    formats: tuple[TensorFormat, ...] = ()
    unknown: str = ""  # settings for which the contract has no format
    scales: tuple[Scales, ...] = ()

    @property
    def is_float(self) -> bool:
        return not (self.formats or self.unknown)


def _word(value: Any) -> str:
    """Configs also write 4.0 or "4" for 4, and "GEMM" for "gemm"."""
    if isinstance(value, dict | list):
        return _GIVEN if value else _NONE
    return str(value).lower().removesuffix(".0")


def _flattened(table: Table, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        yield prefix + key, _word(value)
        if isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _flattened({str(name): entry for name, entry in entries}, f"{prefix}{key}.")


def words_of(method: Table, settings: Table) -> SettingWords:
    """Returns the settings under their usual names, with the method's defaults."""
    words = dict(_flattened(settings))
    for other, usual in method.get("spelt", {}).items():
        if other in words:
            words.setdefault(usual, words[other])
    unset = (key for key in method.get("defaults", {}) if words.get(key, _NONE) == _NONE)
    return words | {key: _word(method["defaults"][key]) for key in unset}


def _applies(row: Table, words: SettingWords) -> bool:
    return all(words.get(key, _ABSENT) in map(_word, as_list(choices)) for key, choices in row.get("when", {}).items())


def _keys_used(*rows: Table) -> list[str]:
    """Returns the keys that these rows test, or put into names."""
    names = [name for row in rows for name in row.get("names", ())]
    keys = [key for row in rows for key in row.get("when", ())] + _FIELD.findall("".join(names))
    return list(dict.fromkeys(keys))


def scheme_of(method: Table, words: SettingWords, why: str, contract: Contract) -> Scheme:
    rows = [row for row in method["formats"] if _applies(row, words) and _applies(method, words)]
    options = "".join(row["add"] for row in method.get("suffixes", ()) if _applies(row, words))
    formats = []
    for template in (name for row in rows for name in row["names"]):
        name = _FIELD.sub(lambda field: words.get(field[1], _ABSENT), template).upper().replace("G-1", "CHANNEL")
        names = [name + options, *(f"{name}{options}_{suffix}" for suffix in FLOAT_SUFFIXES)]
        formats += [contract.format(each) for each in names if contract.knows(each)]
    known = tuple(dict.fromkeys(each for each in formats if isinstance(each, TensorFormat)))
    keys = _keys_used(*method["formats"], *method.get("suffixes", ()), method)
    unknown = ", ".join(f"`{key}` {words[key]}" for key in keys if words.get(key, _NONE) not in (_NONE, _GIVEN))
    needs = [row for row in method.get("scales", ()) if _applies(row, words)]
    scales = tuple(Scales(**{key: value for key, value in row.items() if key != "when"}) for row in needs)
    return Scheme(why, known, "" if known else unknown or "no settings", scales)


def unknown_keys(method: Table, words: SettingWords) -> list[str]:
    """Returns the outermost keys that say something, and that the table does not know."""
    used = _keys_used(method, *(row for key in ("formats", "suffixes", "scales") for row in method.get(key, ())))
    known = ["quant_method", *used, *method.get("known", ()), *method.get("defaults", ()), *method.get("spelt", ())]
    known += [key.rpartition(".")[0] for key in used]
    keys = [key for key, word in words.items() if word not in (_NONE, "false", "")]
    unknown = [key for key in keys if not any(fnmatchcase(key, pattern) for pattern in known)]
    return [key for key in unknown if key.rpartition(".")[0] not in unknown]

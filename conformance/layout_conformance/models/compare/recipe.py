"""Recipes: what a converter does to one architecture on purpose. They are TOML, built in or a user's."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from contract_fixtures import ContractError
from contract_fixtures.errors import unknown_name
from contract_fixtures.spec.schema import check_schema

from ...config.discovery import read_table
from .sizes import check_size
from .steps import Steps, parse_steps

GGUF = "gguf"
MLX = "mlx"
TRANSFORMERS = "transformers"
ANY = "any"  # the recipe that every other of its target is like
BUILT_IN = Path(__file__).with_name("recipes")

Tables = dict[str, dict[str, dict[str, Any]]]  # by target, and then by name
_COMMON = "common"  # the file of what every target shares
_NOT_INHERITED = ("model_types", "like")


@dataclass(frozen=True)
class Rule:
    name: str  # of the converted tensor
    source: str | None  # without one, it is for the tensor that gets this name by default
    pieces: tuple[Steps, ...]  # which are joined along the outputs
    when: str = "1"
    is_optional: bool = False  # the tensor may also stay as it is
    numbers: str | None = None  # a list in the settings, in which the first `*` is looked up


@dataclass(frozen=True)
class Recipe:
    """schemas/recipe.schema.json describes each field."""

    target: str
    name: str
    architecture: str | None = None
    model_types: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()  # a pattern, and when it applies
    not_weights: tuple[str, ...] = ()
    towers: Mapping[str, list[str]] = field(default_factory=dict)
    only: tuple[str, ...] = ()
    respelt: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, list[str]] = field(default_factory=dict)
    sizes: Mapping[str, str] = field(default_factory=dict)
    trims_vocabulary: bool = False
    settings: Mapping[str, str | float] = field(default_factory=dict)
    absent: Mapping[str, str | float] = field(default_factory=dict)
    shapes: Mapping[str, list[str]] = field(default_factory=dict)
    required: tuple[str, ...] = ()


@cache
def _built_in() -> Tables:
    return {path.stem: tomllib.loads(path.read_text("utf-8"))[path.stem] for path in BUILT_IN.glob("*.toml")}


class Recipes:
    """The built-in recipes, behind those of a user's file."""

    def __init__(self, path: Path | None = None) -> None:
        self._where = str(path)
        self._own: Tables = {}
        if path is not None:
            self._own = read_table(path)
            check_schema(self._own, "recipe", self._where)
        for target, tables in self._own.items():
            for name in tables:
                self.named(target, name)

    def _fitting(self, target: str, model_types: list[str]) -> Iterator[Recipe]:
        """Returns the recipes for these types, the user's first. A model that states no type may be any."""
        for tables in (self._own, _built_in()):
            own = {name: table.get("model_types", [name]) for name, table in tables.get(target, {}).items()}
            names = [name for model_type in model_types for name, listed in own.items() if model_type in listed]
            if not model_types and (target == GGUF or tables is self._own):
                names = [name for name, listed in own.items() if listed]
            yield from (self.named(target, name, is_built_in=tables is not self._own) for name in names)

    def find(self, target: str, architecture: str | None, model_types: list[str]) -> Recipe | None:
        """Returns the recipe for the first of these types that has one. A GGUF's must be for its architecture too."""
        if target == GGUF and architecture is None:  # `relayout` can put its tensors into safetensors
            return self.of_type(target, model_types)
        fitting = self._fitting(target, model_types)
        return next((recipe for recipe in fitting if target != GGUF or recipe.architecture == architecture), None)

    def of_type(self, target: str, model_types: list[str]) -> Recipe | None:
        """Returns a recipe for the text model of these types, whatever its architecture."""
        return next((recipe for recipe in self._fitting(target, model_types) if model_types and not recipe.only), None)

    def of_architecture(self, architecture: str | None) -> Recipe | None:
        """Returns a recipe that leads to this architecture of GGUF."""
        return self.find(GGUF, architecture, []) if architecture else None

    def is_own(self, recipe: Recipe) -> bool:
        return recipe.name in self._own.get(recipe.target, {})

    def named(self, target: str, name: str, is_built_in: bool = False) -> Recipe:
        where = f"{self._where}: {target}.{name}"
        table = self._merged(target, name, is_built_in, ())
        for expression in (each for key in ("sizes", "settings", "absent") for each in table.get(key, {}).values()):
            check_size(str(expression or 0), where)
        left_out = [{"from": each} if isinstance(each, str) else each for each in table.get("left_out", ())]
        return Recipe(
            target,
            name,
            table.get("architecture", name),
            tuple(table.get("model_types", [name])),
            tuple(_rule(each, where) for each in table.get("tensors", ())),
            tuple((each["from"], check_size(each.get("when", "1"), where)) for each in left_out),
            tuple(table.get("not_weights", ())),
            table.get("towers", {}),
            tuple(table.get("only", ())),
            table.get("respelt", {}),
            table.get("fused", {}),
            {key: str(expression) for key, expression in table.get("sizes", {}).items()},
            table.get("trims_vocabulary", False),
            table.get("settings", {}),
            table.get("absent", {}),
            table.get("shapes", {}),
            tuple(table.get("required", ())),
        )

    def _merged(self, target: str, name: str, is_built_in: bool, path: tuple[str, ...]) -> dict[str, Any]:
        """Returns a recipe's table, with the lists and tables of those that it is like after its own."""
        own = {} if is_built_in else self._own.get(target, {})
        is_own = name in own and name not in path  # so a user's recipe may be like the built-in one of its name
        known = own if is_own else _built_in()[target]
        if name not in known:
            why = "recipes are like each other" if name in path else unknown_name("recipe", name, [*own, *known])
            raise ContractError(f"{self._where}: {target}.{path[-1]}.like: {why}")
        table = dict(known[name])
        if name == ANY and not is_own:
            return _inheriting(table, _built_in()[_COMMON])
        parents = table.get("like", ANY)
        for parent in [parents] if isinstance(parents, str) else parents:
            table = _inheriting(table, self._merged(target, parent, not is_own, (*path, name)))
        return table


def _inheriting(table: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
    return table | {key: _inherit(table.get(key), value) for key, value in parent.items() if key not in _NOT_INHERITED}


def _inherit(own: Any, theirs: Any) -> Any:
    if isinstance(own, list):
        return [each for each in own if each not in theirs] + theirs  # so what two parents share comes after both
    if isinstance(own, dict):
        return own | {key: value for key, value in theirs.items() if key not in own}
    return theirs if own is None else own


def _rule(table: Mapping[str, Any], where: str) -> Rule:
    name = table["name"]
    where = f"{where}: {name}"
    if "from" in table and name.count("*") != table["from"].count("*"):
        raise ContractError(f"{where}: `name` and `from` must have the same number of `*`")
    if "numbers" in table and "*" not in table.get("from", ""):
        raise ContractError(f"{where}: `numbers` needs a `*` in `from`")
    check_size(table.get("numbers", "1"), where)
    steps = table.get("steps", "same")
    pieces = tuple(parse_steps(text, where) for text in ([steps] if isinstance(steps, str) else steps))
    when = check_size(table.get("when", "1"), where)
    return Rule(name, table.get("from"), pieces, when, table.get("optional", False), table.get("numbers"))

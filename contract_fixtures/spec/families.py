"""A family is the formats of several tensors that share one description. A name chooses among them."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from ..errors import ContractError, unknown_name
from ..formats.tensors.format import TensorFormat
from .parsing import Json
from .schema import check_schema
from .tensor_parsing import CHANNEL, LARGEST_MULTIPLE, parse_tensor_format

ANY_FLOAT = "float"  # the dtype that a name's last suffix chooses
FLOAT_SUFFIXES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_USUAL_FLOAT, _USUAL_VALUES = "F16", {"B": 4, "G": 128, "R": 128}
_ABOUT_THE_FAMILY = ("like", "title", "description", "parameters", "any_size", "examples", "options")
_ABOUT_THE_OPTION = {"not_with": None, "inherited": None}  # as a patch, which takes them out


def merged(base: Any, patch: Any) -> Any:
    """A JSON merge patch: objects are merged, null removes a key, and any other value replaces."""
    if not isinstance(patch, Mapping):
        return patch
    result = dict(base) if isinstance(base, Mapping) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def _has_any_float(description: Json) -> bool:
    tensors = description.get("tensors")
    listed = tensors.values() if isinstance(tensors, Mapping) else ()
    return any(isinstance(tensor, Mapping) and tensor.get("dtype") == ANY_FLOAT for tensor in listed)


@dataclass(frozen=True)
class Choice:
    values: tuple[int | str, ...]  # of the parameters
    options: tuple[str, ...] = ()
    float_suffix: str = _USUAL_FLOAT


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    document: Json  # with `like` applied
    is_trusted: bool = False  # the built-in ones are checked by the tests, since the schema is slow to load
    _made: dict[Choice, TensorFormat] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return str(self.document.get("title", self.name))

    @property
    def parameters(self) -> dict[str, list[int | str]]:
        return dict(sorted(self.document.get("parameters", {}).items()))

    @property
    def any_size(self) -> Sequence[str]:
        """The parameters that may be any number. Their listed values are those that a search tries."""
        return tuple(self.document.get("any_size", ()))

    @property
    def options(self) -> Mapping[str, Json]:
        return {name: patch for name, patch in self.document.get("options", {}).items() if patch is not None}

    @property
    def takes_any_float(self) -> bool:
        return _has_any_float(self.document)

    @property
    def examples(self) -> list[str]:
        """The formats that stand for the family in a release and in messages."""
        if "examples" in self.document and self.parameters:
            return [self.format(f"{self.name}_{each.upper()}").name for each in self.document["examples"]]
        return [self.name_of(next(self.choices()))]

    def choices(self) -> Iterator[Choice]:
        """All of them, with the usual float."""
        subsets = [each for size in range(len(self.options) + 1) for each in itertools.combinations(self.options, size)]
        subsets = [each for each in subsets if not self._rivals(each)]
        return (Choice(values, each) for values in itertools.product(*self.parameters.values()) for each in subsets)

    def _rivals(self, options: Sequence[str]) -> list[str]:
        """Returns two of these options that cannot go together, if there are such."""
        pairs = ([other, option] for option in options for other in self.options[option].get("not_with", ()))
        return next((pair for pair in pairs if pair[0] in options), [])

    def samples(self) -> list[Choice]:
        """Enough to use every value of each parameter, and every set of options."""
        first = next(self.choices()).values
        near = (each for each in self.choices() if sum(a != b for a, b in zip(each.values, first, strict=True)) <= 1)
        return [each for each in near if each.values == first or not each.options]

    def neighbours(self, choice: Choice) -> Iterator[tuple[str, Choice]]:
        """Each word that a name can have, with the choice that has it and is otherwise like this one."""
        for index, (letter, allowed) in enumerate(self.parameters.items()):
            for value in allowed:
                values = (*choice.values[:index], value, *choice.values[index + 1 :])
                yield word_of(letter, value), replace(choice, values=values)
        for option in self.options:
            options = tuple(other for other in self.options if other == option or other in choice.options)
            if not self._rivals(options):
                yield option, replace(choice, options=options)
        for suffix in FLOAT_SUFFIXES if self.takes_any_float else ():
            yield suffix, replace(choice, float_suffix=suffix)

    def name_of(self, choice: Choice) -> str:
        words = [word_of(*each) for each in zip(self.parameters, choice.values, strict=True)]
        suffix = [] if choice.float_suffix == _USUAL_FLOAT else [choice.float_suffix]
        return "_".join([self.name, *words, *choice.options, *suffix])

    def format(self, name: str) -> TensorFormat:
        """`name` is in upper case, and begins with the family's."""
        return self.make(self.choice_of(name))

    def make(self, choice: Choice) -> TensorFormat:
        if choice not in self._made:
            description = {key: value for key, value in self.document.items() if key not in _ABOUT_THE_FAMILY}
            for option in choice.options:
                description = merged(description, {**self.options[option], **_ABOUT_THE_OPTION})
            if not self.is_trusted:
                check_schema(description, "family", "")
            if choice.float_suffix != _USUAL_FLOAT and not _has_any_float(description):  # an option has chosen the type
                return self.make(replace(choice, float_suffix=_USUAL_FLOAT))
            for name, tensor in description["tensors"].items():
                if tensor["dtype"] == ANY_FLOAT:
                    dtype = FLOAT_SUFFIXES[choice.float_suffix]
                    description = merged(description, {"tensors": {name: {"dtype": dtype}}})
            values = dict(zip(self.parameters, choice.values, strict=True))
            self._made[choice] = parse_tensor_format(self.name_of(choice), self.name, self.title, description, values)
        return self._made[choice]

    def choice_of(self, name: str) -> Choice:
        words, values = name[len(self.name) :].split("_")[1:], []
        for letter, allowed in self.parameters.items():
            by_word = {word_of(letter, value): value for value in allowed}
            if letter in self.any_size and words and re.fullmatch(f"{letter}[1-9][0-9]{{0,3}}", words[0]):
                size = min(int(words[0][1:]), LARGEST_MULTIPLE)
                by_word[word_of(letter, size)] = size
            if not words or words[0] not in by_word:
                sizes = f"from 1 to {LARGEST_MULTIPLE}" if letter in self.any_size else f"one of {', '.join(by_word)}"
                raise self._refusal(name, f"its {letter} is {sizes}")
            values.append(by_word[words.pop(0)])
        takes_suffix = self.takes_any_float and bool(words) and words[-1] in FLOAT_SUFFIXES
        suffix = words.pop() if takes_suffix else _USUAL_FLOAT
        if len(set(words) & set(self.options)) < len(words):
            valid = [*self.options, *(FLOAT_SUFFIXES if self.takes_any_float else ())]
            raise self._refusal(name, f"its suffixes are {', '.join(valid)}" if valid else "it takes no suffix")
        if rivals := self._rivals(words):
            raise self._refusal(name, f"{' and '.join(rivals)} do not go together")
        return Choice(tuple(values), tuple(each for each in self.options if each in words), suffix)

    def has(self, name: str) -> bool:
        try:
            self.choice_of(name)
        except ContractError:
            return False
        return True

    def _refusal(self, name: str, rule: str) -> ContractError:
        asked = {match[1]: int(match[2]) for match in re.finditer(r"_([A-Z])([0-9]{1,9})(?![^_])", name)}

        def nearest(letter: str) -> int | str:
            wanted = asked.get(letter, _USUAL_VALUES[letter])
            return min(self.parameters[letter], key=lambda size: abs(size - wanted) if isinstance(size, int) else inf)

        values = tuple(map(nearest, self.parameters))
        floats = FLOAT_SUFFIXES if self.takes_any_float else (_USUAL_FLOAT,)
        names = [
            self.name_of(Choice(values, each.options, suffix))
            for each in self.choices()
            if each.values == values
            for suffix in floats
        ]
        best = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        return ContractError(f"unknown format {name!r}; did you mean {best!r}? In {self.title}, {rule}")


def word_of(letter: str, value: int | str) -> str:
    return CHANNEL if value == CHANNEL else f"{letter}{value}"


def family_of(name: str, families: Mapping[str, Family]) -> Family | None:
    """The one with the longest name that begins this format's. An engine's that has such a member comes first."""
    fitting = [family for family in families.values() if f"{name}_".startswith(f"{family.name}_")]
    own = [family for family in fitting if not family.is_trusted and family.has(name)]
    return max(own or fitting, key=lambda family: len(family.name), default=None)


def parse_family(name: str, data: Json, known: Mapping[str, Family], is_trusted: bool) -> Family:
    """An engine's is tried with every option, each parameter's values, and its examples."""
    if "like" in data:
        if data["like"].upper() not in known:
            raise ContractError(f"like: {unknown_name('earlier family', data['like'], known)}")
        inherited = merged(known[data["like"].upper()].document, {"title": None, "description": None})
        # An option is itself a patch, whose nulls must last until it is applied.
        options = known[data["like"].upper()].options
        options = {name: patch for name, patch in options.items() if patch.get("inherited", True)}
        options |= data.get("options", {})
        data = merged(inherited, data) | {"options": options}
    family = Family(name, data, is_trusted)
    if not is_trusted:
        for choice in family.samples():
            family.make(choice)
        for example in family.examples:
            family.format(example)
    return family

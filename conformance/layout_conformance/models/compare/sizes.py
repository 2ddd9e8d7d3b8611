"""The numbers that a recipe takes from a model's settings. They have Python's spelling, and are never run as code."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from contract_fixtures import ContractError

_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
}
_NODES = (ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.BinOp, ast.Compare, ast.BoolOp, ast.UnaryOp)
_SYMBOLS = (ast.Load, ast.Or, ast.USub, *_OPERATIONS)


class UnknownSizeError(ContractError):
    """A number that the settings do not give."""


@lru_cache(maxsize=1024)
def parse_size(text: str) -> ast.expr:
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        if all(isinstance(node, _NODES + _SYMBOLS) for node in ast.walk(tree)):
            return tree
    except (SyntaxError, ValueError, RecursionError):
        pass
    raise ContractError(f"{text!r} is no number; write numbers and keys of config.json with + - * / // == < >= or")


def check_size(text: str, where: str) -> str:
    """Returns the text, if it is an expression."""
    try:
        parse_size(text)
    except ContractError as error:
        raise ContractError(f"{where}: {error}") from None
    return text


@dataclass(frozen=True)
class RecipeSizes:
    named: Mapping[str, str]  # a recipe's own names, each for an expression
    settings: Mapping[str, Any]

    def given(self, **numbers: int | None) -> "RecipeSizes":
        return replace(self, settings={**self.settings, **numbers})

    def number(self, text: str) -> float:
        number: float = self.value(text, _as_number)
        return number

    def value(self, text: str, taken: Callable[[Any], Any] = lambda value: value) -> Any:
        """Returns an expression's value, which may also be a key's text or list."""
        try:
            return taken(self._value(parse_size(text)))
        except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
            raise UnknownSizeError(f"the settings do not give `{self.named.get(text, text)}`") from None

    def optional(self, text: str) -> int | None:
        """Returns a whole number, if the settings give it. So a condition on a key that is absent is false."""
        try:
            return int(self.number(text))
        except UnknownSizeError:
            return None

    def filled(self, text: str) -> str:
        """Returns the text with the number for each expression in braces."""
        return re.sub(r"\{(.*?)\}", lambda found: str(self.optional(found[1])), text)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._value(parse_size(self.named[name])) if name in self.named else self.settings[name]
            case ast.Attribute(table, key):
                return self._value(table)[key]
            case ast.Subscript(table, key):
                return self._value(table)[self._value(key)]
            case ast.UnaryOp(_, operand):
                return -_as_number(self._value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return _OPERATIONS[type(kind)](_as_number(self._value(left)), _as_number(self._value(right)))
            case ast.BoolOp(_, choices):
                return self._first_given(choices)
        raise ValueError

    def _first_given(self, choices: list[ast.expr]) -> Any:
        for choice in choices[:-1]:
            with suppress(LookupError, TypeError):
                if (value := self._value(choice)) is not None:
                    return value
        return self._value(choices[-1])


def _as_number(value: Any) -> float:
    """Returns an int where it can, since configs also write 8.0 or "8" for 8."""
    number = float(value)
    return int(number) if number == int(number) else number

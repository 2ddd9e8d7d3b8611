"""The whole-number arithmetic that a description's sizes and conditions are written in.

It has Python's spelling, but only the operations below exist: a contract file is never run as code.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache

from ...errors import ContractError, unknown_name

Expression = int | str
Variables = Mapping[str, Expression]  # a variable may stand for another, as G does for I when a row is one group

_LARGEST = 1 << 62


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent <= 32:
        raise ArithmeticError
    return int(base**exponent)


_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(expression: Expression, variables: Variables) -> int:
    if isinstance(expression, int):
        return expression
    try:
        return int(_value(_parse(expression), variables))
    except ContractError as error:
        raise ContractError(f"in {expression!r}: {error}") from None
    except (SyntaxError, ValueError, RecursionError, ArithmeticError):
        raise ContractError(
            f"{expression!r} has no value; write whole numbers and variables with + - * // % **, up(a, b), "
            "comparisons and `a if test else b`"
        ) from None


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def _value(node: ast.expr, variables: Variables) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            if name not in variables:
                raise ContractError(unknown_name("variable", name, variables))
            return evaluate(variables[name], variables)
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATIONS:
            result = _OPERATIONS[type(kind)](_value(left, variables), _value(right, variables))
            if abs(result) > _LARGEST:
                raise OverflowError
            return result
        case ast.Call(ast.Name("up"), [size, part], []):
            return -(-_value(size, variables) // _value(part, variables))
        case ast.IfExp(test, if_true, if_false):
            return _value(if_true if _value(test, variables) else if_false, variables)
    raise SyntaxError

"""Formats of several tensors in words, as Markdown, for the normative page and for `explain`."""

import json
from collections.abc import Iterator

from ..formats.tensors.expressions import evaluate
from ..formats.tensors.format import GROUPS, SHUFFLED_GROUPS, TensorFormat, TensorRule
from ..formats.tensors.layout import TensorLayout
from ..formats.tensors.operands import (
    BIAS,
    CODE,
    OUTER_DIVISOR,
    OUTER_OFFSET,
    OUTER_SCALE,
    SIGNED,
    UNSIGNED,
    ZERO,
    Operand,
)
from .checkpoints import config_of
from .describe import table
from .families import FLOAT_SUFFIXES, Family, word_of

LEGEND = """\
**Orders.** The weight is `[O, I]`, `B` is its bits, `G` its group size, and `up(a, b)` is `a / b` rounded up. Each
operand is a grid, and an order lists the digits of an entry's position, most significant first, from the grid's row
`r` and column `c`. `c/8%4` is `(c / 8) % 4`, a digit with no `%` runs as far as it has to, and `~` counts a digit
backwards. Entry `k` is at bit `k · bits` onward of the tensor, lowest bit first, in little-endian words. Digits left of
a `|` number lines, each of which starts on a new word. In a transposed tensor, line `n` is column `n`."""

_LONGEST_LISTED = 16


def describe_tensors(format: TensorFormat) -> str:
    """The tensors and the formula, in whatever layout `format` is the description for."""
    rows = (
        (f"`{rule.name}`", rule.dtype, f"`[{', '.join(map(str, rule.shape))}]`", _holds(format, rule))
        for rule in format.rules
    )
    lines = [
        f"- `weight = {_formula(format)}`",
        *(f"- {text}" for each in format.operands.values() for text in _operand(format, each)),
    ]
    return "\n\n".join([table(("tensor", "dtype", "shape", "holds"), rows), "\n".join(lines)])


def _holds(format: TensorFormat, rule: TensorRule) -> str:
    if rule.holds == GROUPS:
        return "each column's group, `c / G`"
    if rule.holds == SHUFFLED_GROUPS:
        return "each column's group: those of `c / G`, in any order"
    if rule.holds and len(rule.holds) > _LONGEST_LISTED:
        return f"a table, {'usually ' if rule.may_differ else ''}the one in `contract.json`"
    if rule.holds:
        return ", ".join(map(str, rule.holds)) + (" in fixtures, and anything in a weight" if rule.may_differ else "")
    name = next(each.name for each in format.operands.values() if each.place and each.place.tensor == rule.name)
    return f"`{name}`{'; it may also be flat' if rule.may_be_flat else ''}"


def _formula(format: TensorFormat) -> str:
    operands = format.operands
    outer = {OUTER_SCALE: "*", OUTER_DIVISOR: "/", OUTER_OFFSET: "+"}
    scale = " ".join(["scale", *(f"{sign} {name}" for name, sign in outer.items() if name in operands)])
    code = "(code - zero)" if ZERO in operands else CODE
    return f"{code} * {f'({scale})' if ' ' in scale else scale}{' + bias' if BIAS in operands else ''}"


def _operand(format: TensorFormat, operand: Operand) -> Iterator[str]:
    if operand.place is None:
        yield f"`{operand.name}`: always {operand.always}"
        return
    kinds = {UNSIGNED: f"{operand.bits} bits", SIGNED: f"{operand.bits} bits, two's complement"}
    words = [kinds.get(operand.kind, operand.kind)]
    if operand.divisor > 1:
        words.append(f"divided by {operand.divisor}")
    elif operand.table:
        words.append(f"an index into `{operand.table_tensor or ', '.join(f'{each:g}' for each in operand.table)}`")
    if operand.add:
        words.append(f"plus {operand.add}")
    if operand.always is not None:
        words.append(f"always {operand.always}")
    if operand.name != CODE:
        words.append(_extent(format, operand))
    orders = [(condition, text) for condition, text in operand.place.orders if _may_hold(format, condition)]
    texts = [f"`{text}`{f' if `{condition}`' if len(orders) > 1 else ''}" for condition, text in orders]
    unspecified = f". A stored {' or '.join(map(str, operand.reserved))} is unspecified" if operand.reserved else ""
    transposed = ", transposed" if operand.place.transposed else ""
    yield f"`{operand.name}`: {', '.join(words)}; order {', or '.join(texts)}{transposed}{unspecified}"


def _may_hold(format: TensorFormat, condition: int | str) -> bool:
    """For some row length."""
    lengths = (format.elements, format.unit, 2 * format.unit)
    return any(evaluate(condition, {**format.variables, "O": format.standard_rows, "I": in_}) for in_ in lengths)


def _extent(format: TensorFormat, operand: Operand) -> str:
    rows, columns = operand.per
    if rows is None and columns is None:
        return "one for the whole weight"
    if format.is_flat:
        return f"one for each {columns} elements of the flattened weight"
    down = {1: "a row", None: "all rows"}.get(rows, f"{rows} rows")
    return f"one for each {columns} columns of {down}" if columns else f"one for {down}"


def describe_limits(format: TensorFormat) -> str:
    limits = [
        f"`{axis}` is a multiple of {size}"
        for axis, size in (("out", format.rows_multiple), ("in", format.elements))
        if size > 1
    ]
    return f"{' and '.join(limits)}." if limits else "Any shape is allowed."


def describe_member(format: TensorFormat, family: Family) -> str:
    values = ", ".join(f"`{letter}` = {value}" for letter, value in format.variables.items())
    options = [family.options[each].get("description", "") for each in family.choice_of(format.name).options]
    words = [f"{family.title}{f', with {values}' if values else ''}.", family.document.get("description"), *options]
    parts = [" ".join(filter(None, [*words, describe_limits(format)])), describe_tensors(format)]
    if format.checkpoint:
        parts.append(f"A checkpoint's `config.json` has `{json.dumps(config_of(format))}`.")
    return "\n\n".join(parts)


def describe_names(family: Family) -> str:
    parts = [
        f"`_{'`, `_'.join(word_of(letter, each) for each in values)}`" for letter, values in family.parameters.items()
    ]
    parts = [
        f"`_{letter}` with any size" if letter in family.any_size else f"one of {words}" if "," in words else words
        for letter, words in zip(family.parameters, parts, strict=True)
    ]
    if family.options:
        *others, last = (f"`_{option}`" for option in family.options)
        parts.append(f"optionally {', '.join(others)} and {last}" if others else f"optionally {last}")
        rivals = [(other, name) for name, patch in family.options.items() for other in patch.get("not_with", ())]
        parts[-1] += "".join(f", but not `_{first}` with `_{second}`" for first, second in rivals)
    if family.takes_any_float:
        others = [f"`_{suffix}`" for suffix in FLOAT_SUFFIXES if suffix != "F16"]
        parts.append(f"{' or '.join(others)} if the scales are not float16")
    return f"A name is `{family.name}`, then {'; then '.join(parts)}." if parts else ""


def describe_tensor_layout(layout: TensorLayout, format: TensorFormat) -> str:
    stored = format.in_layout(layout)
    heading = f"{format.name} in `{layout.name}`. {layout.description} {describe_limits(stored)}"
    return f"{heading}\n\n{describe_tensors(stored)}"

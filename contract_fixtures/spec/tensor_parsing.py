"""Turn descriptions of formats of several tensors, and of their layouts, into objects, or refuse them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ..arrays import dtype_named
from ..errors import ContractError, unknown_name
from ..formats.tensors.expressions import Expression, Variables, evaluate
from ..formats.tensors.format import SHUFFLED_GROUPS, TensorFormat, TensorRule
from ..formats.tensors.layout import Move, TensorLayout
from ..formats.tensors.operands import (
    BIAS,
    CODE,
    OPERANDS,
    OUTER,
    OUTER_DIVISOR,
    OUTER_OFFSET,
    OUTER_SCALE,
    SCALE,
    SCALE_TYPES,
    SIGNED,
    UNSIGNED,
    ZERO,
    Operand,
    Place,
)
from .parsing import Json, require

CHANNEL = "CHANNEL"  # as a group size: a whole row
_ANYTHING = "anything"  # what a tensor holds that has no part in the weight's values
_IDLE_NUMBER = 2  # in such a tensor of a fixture: with 1, a reader that multiplied by it would pass
_ZERO_STEPS = 8  # between two codes, for the float zero points of fixtures

LARGEST_MULTIPLE, _LARGEST_GROUP = 4096, 1 << 20
_LARGEST_SAMPLE = 1 << 24  # elements of the standard fixture


def parse_tensor_format(
    name: str, family: str, title: str, data: Json, values: Mapping[str, int | str]
) -> TensorFormat:
    variables = {letter: "I" if value == CHANNEL else value for letter, value in values.items()}
    rules = {key: _rule(key, each) for key, each in data["tensors"].items()}
    operands = {}
    for key in (each for each in OPERANDS if each in data["operands"]):
        try:
            operands[key] = _operand(key, data["operands"][key], rules, variables)
        except ContractError as error:
            raise ContractError(f"operands.{key}: {error}") from None
    if ZERO in operands and operands[ZERO].bits > 8:
        operands[ZERO] = _between_codes(operands[ZERO], operands[CODE])
    format = TensorFormat(
        name,
        family,
        title,
        variables,
        rules=tuple(rules.values()),
        operands=operands,
        rows_multiple=_size(data.get("out_multiple", 1), variables, LARGEST_MULTIPLE) or 1,
        elements=_size(data.get("in_multiple", 1), variables, LARGEST_MULTIPLE) or 1,
        is_flat=data.get("flat", False),
        checkpoint=data.get("checkpoint", {}),
    )
    _check_operands(format)
    check_storage(format)
    return format


def _between_codes(zero: Operand, code: Operand) -> Operand:
    """Returns a float zero point, with the values that fixtures give it."""
    require(code.is_integer and zero.always is None, "operands.zero: a float one varies, and goes with integer codes")
    least, greatest = (int(each) * _ZERO_STEPS for each in code.ladder[[0, -1]])
    return replace(zero, samples=tuple(step / _ZERO_STEPS for step in range(least, greatest + 1)))


def _rule(name: str, data: Json) -> TensorRule:
    if data.get("holds") == _ANYTHING:
        is_small = all(isinstance(size, int) for size in data["shape"]) and 0 < math.prod(data["shape"]) <= 256
        require(is_small, f"the tensor {name!r} holds anything, so its shape must be numbers, of 256 elements at most")
        data = {**data, "holds": [_IDLE_NUMBER] * math.prod(data["shape"]), "may_differ": True, "may_be_flat": True}
    holds = tuple(data["holds"]) if isinstance(data.get("holds"), list) else data.get("holds")
    return TensorRule(name, **{**data, "shape": tuple(data["shape"]), "holds": holds})


def _size(expression: Expression, variables: Variables, largest: int) -> int | None:
    """None for a whole axis."""
    if variables.get(str(expression), expression) in ("O", "I"):
        return None
    size = evaluate(expression, variables)
    require(0 < size <= largest, f"{expression!r} must be from 1 to {largest}")
    return size


def _orders(order: str | list[list[str]]) -> tuple[tuple[Expression, str], ...]:
    return ((1, order),) if isinstance(order, str) else tuple((condition, text) for condition, text in order)


def _float_bits(kind: str) -> int:
    """Every float's name has its width first, as float4_e2m1fn has."""
    return int(re.findall("[0-9]+", dtype_named(kind).name)[0])


def _operand(name: str, data: Json, rules: Mapping[str, TensorRule], variables: Variables) -> Operand:
    always = evaluate(data["always"], variables) if "always" in data else None
    require(always is None or name == ZERO, 'only the zero can be "always" one number')
    if "tensor" not in data:
        require(always is not None and len(data) == 1, 'it needs a "tensor" or, for a constant, only "always"')
        require(always is not None and abs(always) <= 256, "a constant is from -256 to 256")
        return Operand(name, None, 1, per=(None, None), add=always or 0, always=always)
    for key in ("tensor", "table"):
        if isinstance(data.get(key), str) and data[key] not in rules:
            raise ContractError(f"{key}: {unknown_name('tensor', data[key], rules)}")
    dtype = dtype_named(rules[data["tensor"]].dtype)
    integer_kind = SIGNED if dtype.name == "int8" else UNSIGNED  # wider integers are packed words
    plain = integer_kind if dtype.kind in "iu" else dtype.name
    kind = data.get("as", plain)
    natural = 8 * dtype.itemsize if kind in (UNSIGNED, SIGNED) else _float_bits(kind)
    bits = evaluate(data.get("bits", natural), variables)
    require(0 < bits <= 8 if kind in (UNSIGNED, SIGNED) else bits == natural, f"a {kind} cannot have {bits} bits")
    table_tensor = data["table"] if isinstance(data.get("table"), str) else None
    table = (rules[table_tensor].holds or ()) if table_tensor else data.get("table")
    if table is not None:
        is_numbers = not any(isinstance(entry, str) for entry in table)
        require(is_numbers and bits <= 8 and len(table) == 1 << bits, f"its table must hold 2 ** {bits} numbers")
    rows, columns = (_size(each, variables, _LARGEST_GROUP) for each in data.get("per", (1, 1)))
    operand = Operand(
        name,
        Place(data["tensor"], _orders(data.get("order", "r c")), data.get("transposed", False)),
        bits,
        kind,
        per=(rows, columns),
        add=evaluate(data.get("add", 0), variables),
        table=tuple(map(float, table)) if table else None,
        table_tensor=table_tensor,
        reserved=tuple(evaluate(each, variables) for each in data.get("reserved", ())),
        always=always,
        may_be_negative=data.get("may_be_negative", False),
    )
    require(abs(operand.add) <= 256 and (operand.is_integer or not operand.add), '"add" is for integers, up to 256')
    require(all(bits <= 8 and 0 <= each < 1 << bits for each in operand.reserved), "a reserved pattern does not exist")
    require(bits > 8 or len(operand.ladder) > (always is None), "too few of its patterns are allowed")
    if "divisor" in data:
        require(name == CODE and operand.is_integer, '"divisor" is for integer codes')
        quotients = tuple((operand.meanings / data["divisor"]).tolist())
        return replace(operand, table=quotients, divisor=data["divisor"])
    return operand


def _check_operands(format: TensorFormat) -> None:
    operands, code, scale = format.operands, format.operands[CODE], format.operands[SCALE]
    require(code.per == (1, 1) and code.bits <= 8, "operands.code: each element has its own, of at most 8 bits")
    zero = operands.get(ZERO)
    is_number = zero is None or zero.is_integer or zero.bits > 8
    require(is_number, "operands.zero: it must be an integer, or a float of 16 or 32 bits")
    require(OUTER_SCALE not in operands or OUTER_DIVISOR not in operands, "a scale is multiplied or divided, not both")
    is_coded = scale.table is not None and OUTER_SCALE in operands and OUTER_OFFSET in operands
    require(is_coded or OUTER_OFFSET not in operands, "operands.outer_offset: it goes with a table of scales")
    for name, operand in operands.items():
        is_float = operand.kind in SCALE_TYPES and (name == SCALE or operand.bits > 8)
        if name not in (CODE, ZERO) and not is_float and not (name == SCALE and is_coded):
            wanted = ", ".join(kind for kind, each in SCALE_TYPES.items() if name == SCALE or each.bytes > 1)
            raise ContractError(f"operands.{name}: it must be one of {wanted}")
        if name in OUTER:
            pairs = zip(operand.per, scale.per, strict=True)
            covers = all(outer is None or (inner and outer % inner == 0) for outer, inner in pairs)
            require(covers, f"operands.{name}: its `per` must be whole blocks of the scale's")
        elif name in (ZERO, BIAS) and operand.place:
            require(operand.per == scale.per, f"operands.{name}: its `per` must be the scale's")
    require(not format.is_flat or (scale.per[0] == 1 and format.group), "a flat format has groups along its one row")
    if any(isinstance(rule.holds, str) for rule in format.rules):
        require(not format.is_flat, "a flat format has no index of groups")
        require(sum(rule.holds == SHUFFLED_GROUPS for rule in format.rules) <= 1, "there is one index of groups")


def check_storage(format: TensorFormat) -> None:
    """Each tensor has one use, and the size that its order needs, in whole groups and at ragged edges."""
    uses = Counter(operand.place.tensor for operand in format.operands.values() if operand.place)
    for rule in format.rules:
        count = uses[rule.name] + bool(rule.holds)
        advice = f'say what it "holds", which may be "{_ANYTHING}"'
        require(count == 1, f"the tensor {rule.name!r} must hold one operand, or else {advice}")
    require(max(uses.values()) == 1, "two operands cannot share a tensor")
    require(format.standard_rows * 3 * format.unit <= _LARGEST_SAMPLE, "its tiles are too large for a fixture")
    in_ = math.lcm(format.unit, format.elements)
    for shape in ((format.standard_rows, 3 * in_), (format.rows_multiple, in_ + format.elements)):
        format.storage(shape)


def parse_tensor_layout(name: str, data: Json, families: Mapping[str, object]) -> TensorLayout:
    for family in data["families"]:
        require(family.upper() in families, f"families: {unknown_name('family', family, families)}")
    moves = {
        operand: Move(
            tuple(each["shape"]),
            _orders(each["order"]),
            transposed=each.get("transposed", False),
            tensor=each.get("tensor"),
            dtype=each.get("dtype"),
        )
        for operand, each in data["operands"].items()
    }
    groups = data.get("groups")
    return TensorLayout(
        name,
        data.get("out_multiple", 1),
        in_multiple=data.get("in_multiple", 1),
        description=data.get("description", ""),
        families=tuple(family.upper() for family in data["families"]),
        bits=tuple(data["bits"]) if "bits" in data else None,
        groups=groups and tuple(None if each == CHANNEL else each for each in groups),
        moves=moves,
        tile_rows=data.get("tile_rows", 1),
        scale_types=tuple(data["scale_types"]) if "scale_types" in data else None,
        may_be_native=data.get("kernel_native", True),
    )

"""Which formats of the contract a module's tensors fit, going by their names, types and shapes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Shape, dtype_named
from contract_fixtures.formats.tensors.expressions import evaluate
from contract_fixtures.formats.tensors.format import TensorFormat, TensorRule
from contract_fixtures.formats.tensors.operands import CODE
from contract_fixtures.spec.checkpoints import key_of, state_of
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.families import FLOAT_SUFFIXES, Choice, Family

from ..checkpoints.tensors import FileEntry
from .stored import DTYPES, PackedModule, read_array

Module = Mapping[str, FileEntry]  # by what follows the module's name in each key
_LONGEST_STATE = 1 << 16


@cache
def _variants(family: Family) -> list[TensorFormat]:
    """One format for each set of options. Parameters change sizes, never names."""
    values = next(family.choices()).values
    return [family.make(choice) for choice in family.choices() if choice.values == values]


def keys_of(format: TensorFormat) -> set[str]:
    """Of every tensor that a checkpoint may hold for a weight."""
    state = {format.checkpoint["state_key"]} if "state_key" in format.checkpoint else set()
    return {key_of(format, rule.name) for rule in format.rules} | state


def code_rule(format: TensorFormat) -> TensorRule:
    place = format.operands[CODE].place
    return next(rule for rule in format.rules if place and rule.name == place.tensor)


def modules_of(
    tensors: Mapping[str, FileEntry], contract: Contract, other_keys: Mapping[str, list[str]]
) -> dict[str, Module]:
    """Those with a tensor of codes, under a name and a type that some family gives them.

    `other_keys` has the names that a checkpoint's method has for tensors, each with the families' names for it.
    """
    if all(tensor.format for tensor in tensors.values()):
        return {}
    variants = [format for family in contract.families.values() for format in _variants(family)]
    keys = sorted({key for format in variants for key in keys_of(format)} | other_keys.keys())
    codes = {(key_of(format, code_rule(format).name), code_rule(format).dtype) for format in variants}
    codes |= {(other, dtype) for key, dtype in codes for other, usual in other_keys.items() if key in usual}
    state_keys = {format.checkpoint["state_key"] for format in variants if "state_key" in format.checkpoint}
    names = (
        name.removesuffix(key)
        for name, tensor in tensors.items()
        for key, dtype in [*codes, *((key, "uint8") for key in state_keys)]
        if name.endswith(key) and DTYPES.get(tensor.type) == dtype
    )
    return {name: {key: tensors[name + key] for key in keys if name + key in tensors} for name in names}


def candidates(module: Module, contract: Contract) -> Iterator[TensorFormat]:
    """Every format whose codes the module has, with the float type that its scales have."""
    types = {DTYPES.get(tensor.type) for tensor in module.values()}
    for family in contract.families.values():
        if key_of(_variants(family)[0], code_rule(_variants(family)[0]).name) in module:
            suffixes = [suffix for suffix, dtype in FLOAT_SUFFIXES.items() if dtype in types and family.takes_any_float]
            for suffix, choice in itertools.product(suffixes or [Choice(()).float_suffix], family.choices()):
                yield family.make(replace(choice, float_suffix=suffix))


def fit(module: Module, format: TensorFormat) -> PackedModule | str:
    """The module as a weight of this format, or why it is none."""
    tensors = {rule.name: module[key] for rule in format.rules if (key := key_of(format, rule.name)) in module}
    shapes: list[Shape] = []
    given = {}
    if state_key := format.checkpoint.get("state_key"):
        if state_key not in module or module[state_key].size > _LONGEST_STATE:
            return f"it has no `{state_key[1:]}`"
        state = state_of(format, read_array(module[state_key], "uint8", 0, module[state_key].size).tobytes())
        if state is None:
            return f"its `{state_key[1:]}` is not that of {format.name}"
        shapes, given = [state[0]], {name: np.array(number, np.float32) for name, number in state[1].items()}
    for rule in format.rules:
        if rule.name not in tensors and rule.name not in given and rule.name not in format.fixed_tensors:
            return f"it has no `{rule.name}`"
        if rule.name in tensors and not _has_type(tensors[rule.name], rule, format):
            return f"its `{rule.name}` is {tensors[rule.name].type}, not {rule.dtype}"
        if rule.holds == ("O", "I") and rule.name in tensors and math.prod(tensors[rule.name].shape) == 2:
            out, in_ = read_array(tensors[rule.name], DTYPES[tensors[rule.name].type], 0, 2)[0].tolist()
            shapes = [(out, in_)]
    if strays := set(module) - keys_of(format):
        return f"it also has `{min(strays)[1:]}`"
    sizes = tuple((name, tensor.shape, tensor.size) for name, tensor in tensors.items())
    found = _shape_of(format, sizes, tuple(shapes))
    if found is None:
        return "its tensors have the shapes " + ", ".join(f"`{name}` {list(shape)}" for name, shape, _ in sizes)
    weight = PackedModule(format, tensors, given, *found)
    return _wrong_contents(weight) or weight


def _has_type(tensor: FileEntry, rule: TensorRule, format: TensorFormat) -> bool:
    """Codes that are one flat run of bytes may be labelled as anything, and loaders cast a shape or an index."""
    if rule.name in format.fixed_tensors and {tensor.type, rule.dtype} <= {"I32", "I64", "int32", "int64"}:
        return True
    is_exponent = (tensor.type, rule.dtype) == ("F8_E8M0", "uint8")
    return DTYPES.get(tensor.type) == rule.dtype or is_exponent or (format.is_flat and rule == code_rule(format))


@cache
def _shape_of(
    format: TensorFormat, sizes: tuple[tuple[str, tuple[int, ...], int], ...], stated: tuple[Shape, ...]
) -> tuple[Shape, int | None] | None:
    """The weight's shape, and the size of its stack. Layers repeat, so few modules need the search."""
    code = code_rule(format)
    code_shape, code_bytes = next((shape, size) for name, shape, size in sizes if name == code.name)
    stack = code_shape[0] if len(code_shape) == len(code.shape) + 1 else None
    per_word = 8 * dtype_named(code.dtype).itemsize / format.params["bits"]
    lengths = {length for _, shape, _ in sizes for length in shape}
    lengths |= {int(length * factor) for length in lengths for factor in (per_word, format.group or 1)}
    room = 8 * code_bytes // (stack or 1) // format.params["bits"]
    guesses = sorted(each for each in itertools.product(lengths, lengths) if room // 4 < math.prod(each) <= room)
    for out, in_ in stated or reversed(guesses):
        if min(out, in_) < 1 or out % format.rows_multiple or in_ % format.elements:
            continue
        variables, rules = {**format.variables, "O": out, "I": in_}, {rule.name: rule for rule in format.rules}
        for name, shape, size in sizes:
            wanted = [evaluate(length, variables) for length in rules[name].shape]
            if format.is_flat and name == code.name:
                is_right = size == math.prod(wanted) * dtype_named(code.dtype).itemsize
            else:
                is_right = _has_shape(shape, wanted, stack, rules[name])
            if not is_right:
                break
        else:
            return (out, in_), stack
    return None


def _has_shape(shape: tuple[int, ...], wanted: list[int], stack: int | None, rule: TensorRule) -> bool:
    """Axes of size 1 move no byte. A stack's weights may share a single number or a table."""
    allowed = [[stack or 1, *wanted]]
    if rule.may_be_flat:
        allowed.append([stack or 1, math.prod(wanted)])
    if rule.holds or math.prod(wanted) == 1:
        allowed.append(wanted)
    return any([n for n in shape if n != 1] == [n for n in each if n != 1] for each in allowed)


def _wrong_contents(weight: PackedModule) -> str | None:
    """What is wrong with the tensors, and the operands, whose contents the format prescribes."""
    format, rows = weight.format, min(weight.tile, weight.each_shape[0])
    try:
        storage = format.storage(weight.each_shape)
    except ContractError as error:
        return str(error)
    for rule in format.rules:
        if rule.holds and not rule.may_differ and rule.name in weight.tensors:
            known = storage.known[rule.name].reshape(-1)
            found = read_array(weight.tensors[rule.name], DTYPES[weight.tensors[rule.name].type], 0, known.size)[0]
            if not np.allclose(np.sort(found) if rule.name == format.group_index else found, known, 1e-6, 1e-7):
                return f"its `{rule.name}` does not hold what {format.name} has there"
    for name, operand in format.operands.items():
        if operand.place and operand.always is not None:
            numbers = weight.grids(0, 0, rows).numbers(name)
            if (numbers != operand.always).any():
                return f"the numbers in its {operand.label} are not all {operand.always}"
    return None

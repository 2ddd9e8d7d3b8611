"""A library subject's `symbol` and `arguments`: which function to call, and with what."""

import ctypes
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import CHECKPOINT, ROW_MAJOR
from contract_fixtures.roles import INPUT_SCALE, Signature
from contract_fixtures.spec.contract import AnyFormat, Contract

from ..errors import ConfigError
from .spec import SubjectSpec

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "{FORMAT}": str,
    "{format}": str.lower,
    "{short}": lambda name: name.lower().replace("_k", "k"),
    "{ggml}": lambda name: re.sub("_k$", "_K", name.lower()),
}
_BUFFERS = ("w", "x", "y")
_OF_A_BUFFER = ("", "_offset", "_byte_offset", "_bytes")
_STRIDES = ("_stride", "_byte_stride")
# A function that has none of these cannot know how many rows there are.
_TELL_THE_ROWS = {"out", "elements", "batch", "w_bytes", "x_bytes", "y_bytes"}
_OF_A_CALL = ("out", "in", "blocks", "elements", "format", "type")
_OF_TENSOR_FORMATS = ("bits", "group")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_FLOATS = {"": ctypes.c_float, "ptr": ctypes.c_void_p}
_TEXTS = {"format": ctypes.c_char_p}
# A narrower parameter reads the low half of a register or stack slot, so one width fits nearly every function.
_INTEGERS = {"": ctypes.c_ssize_t, "i32": ctypes.c_int32, "i64": ctypes.c_int64}


@dataclass(frozen=True)
class Block:
    """What the child needs to know of a format, without loading the contract."""

    elements: int
    bytes: int  # 0 for a format of several tensors
    gguf_type: int | None
    tensors: tuple[str, ...] = ()  # as arguments: "w.scales", "y.scales"
    needed: tuple[str, ...] = ()  # those of them that the function must write
    x_block: tuple[int, int] = (1, 4)  # the elements and bytes of one of `x`. With no bytes, it has no rows.


@dataclass(frozen=True)
class CSignature:
    names: tuple[str, ...]
    types: tuple[Any, ...]
    takes_one_row: bool  # of the weight, so that it is called for each

    def argument(self, buffer: str, what: str) -> str | None:
        """The name under which it takes a buffer's "offset" or "stride", if it does."""
        return next((name for name in (f"{buffer}_{what}", f"{buffer}_byte_{what}") if name in self.names), None)

    def fill(self, values: Mapping[str, object]) -> list[object]:
        """A tensor that this format does not have is a null pointer."""
        return [values.get(name, None if "." in name or name in _BUFFERS else _constant(name)) for name in self.names]

    def takes_apart(self, buffer: str) -> bool:
        """Whether it has a pointer for each tensor, and not one for all their bytes."""
        return buffer not in self.names


def _constant(name: str) -> int:
    return int(name) if _WHOLE_NUMBER.fullmatch(name) else 0


def block_facts(spec: SubjectSpec, contract: Contract) -> dict[str, Block]:
    blocks = {}
    x_name, x_layout = spec.x_packing or ("F32", ROW_MAJOR)
    x_format = contract.format(x_name)
    x_block = (x_format.elements, x_format.bytes if isinstance(x_format, BlockFormat) and x_layout == ROW_MAJOR else 0)
    for format in map(contract.format, spec.formats):
        written = _tensors(contract.format(spec.to or format.name), spec.layout, contract)
        read = _tensors(format, spec.source_layout, contract) | (written if spec.to is None else {})
        tensors = (*(f"w.{name}" for name in read), *(f"y.{name}" for name in written))
        tensors += tuple(f"x.{name}" for name in _tensors(x_format, x_layout, contract))
        needed = tuple(f"y.{name}" for name, varies in written.items() if varies)
        if isinstance(format, BlockFormat):
            blocks[format.name] = Block(format.elements, format.bytes, format.ggml_type, tensors, needed, x_block)
        else:
            blocks[format.name] = Block(format.elements, 0, None, tensors, needed, x_block)
    return blocks


def _tensors(format: AnyFormat, layout: str, contract: Contract) -> dict[str, bool]:
    """By name, whether it varies from one weight of a shape to another."""
    if isinstance(format, BlockFormat) or contract.is_opaque(layout):
        return {}
    stored = format.in_layout(contract.tensor_layouts.get(layout, contract.layout(CHECKPOINT)))
    return {rule.name: rule.name not in stored.fixed_tensors for rule in stored.rules}


def symbol_for(spec: SubjectSpec, format: str) -> str:
    if spec.symbol is None:
        raise ConfigError(f'{spec.where}.symbol: a library subject needs its function\'s name, such as "f_{{format}}"')

    def spell(placeholder: re.Match[str]) -> str:
        if placeholder[0] not in _SPELLINGS:
            raise ConfigError(f"{spec.where}.symbol: {unknown_name('placeholder', placeholder[0], _SPELLINGS)}")
        return _SPELLINGS[placeholder[0]](format)

    return re.sub(r"\{[^{}]*\}", spell, spec.symbol)


def parse_c_signature(spec: SubjectSpec, signature: Signature, blocks: Mapping[str, Block]) -> CSignature:
    """Raises ConfigError."""
    where = f"{spec.where}.arguments"
    if not signature.pointers:
        raise ConfigError(
            f"{spec.where}.library: a {signature.operation} subject has no fixed C signature; use `command`"
        )
    valid = _valid_names(spec, signature, blocks)
    if spec.arguments is None:
        raise ConfigError(f"{where}: list the function's arguments in order, from: {', '.join(valid)}")
    names = [argument.partition(":")[0] for argument in spec.arguments]
    for name in names:
        if name not in valid and name.startswith("w_") and name.endswith("_stride") and "w" in valid:
            raise ConfigError(f"{where}: only blocks in {ROW_MAJOR} have rows that `{name}` could step over")
        if name not in valid and not _WHOLE_NUMBER.fullmatch(name):
            raise ConfigError(
                f"{where}: {unknown_name(f'{signature.operation} argument', name, valid)}, or a whole number"
            )
    types = [_c_type(where, argument, signature) for argument in spec.arguments]
    _check_buffers(where, names, signature, blocks)
    if missing := [name for name in _declared(spec, signature) if name not in names]:
        raise ConfigError(f"{where}: the subject declares `{missing[0]}`, and {missing[0]!r} is missing")
    if not _has_rows_of_x(blocks) and "batch" not in names and spec.limits.max_batch != 1:
        raise ConfigError(f"{where}: packed activations cannot be cut into rows, so add `batch` or `max_batch = 1`")
    if "type" in names and (untyped := [name for name, block in blocks.items() if block.gguf_type is None]):
        raise ConfigError(f"{where}: `type` is a GGUF type id, which {', '.join(untyped)} does not have")
    symbols = {symbol_for(spec, format) for format in blocks}
    if len(symbols) < len(blocks) and not {"format", "type", "bits", "group"} & set(names):
        raise ConfigError(
            f"{spec.where}.symbol: one function cannot tell {len(blocks)} formats apart; put {{format}} in its name, "
            "or `format` or `type` among its arguments"
        )
    takes_one_row = (
        set(signature.pointers) <= set(_BUFFERS) and not signature.settings and not _TELL_THE_ROWS & set(names)
    )
    if takes_one_row and spec.bias:
        raise ConfigError(f"{where}: a function with a `bias` also needs `out`")
    if takes_one_row and not spec.layout == spec.source_layout == ROW_MAJOR and not spec.is_opaque:
        raise ConfigError(f"{where}: without `out` it would be called for each row, and only {ROW_MAJOR} has rows")
    takes_one_row &= not spec.is_opaque
    return CSignature(tuple(names), tuple(types), takes_one_row)


def _buffers(signature: Signature) -> list[str]:
    return [name for name in (*signature.pointers, "y") if name in _BUFFERS]


def _declared(spec: SubjectSpec, signature: Signature) -> list[str]:
    return [name for name in signature.keywords if name in spec.operand_keys]


def _has_rows_of_x(blocks: Mapping[str, Block]) -> bool:
    return all(block.x_block[1] for block in blocks.values())


def _valid_names(spec: SubjectSpec, signature: Signature, blocks: Mapping[str, Block]) -> list[str]:
    buffers = _buffers(signature)
    has_rows = {
        "w": spec.layout == spec.source_layout == ROW_MAJOR,
        "x": _has_rows_of_x(blocks),
        "y": not signature.returns_bytes,
    }
    valid = [buffer + part for buffer in buffers for part in _OF_A_BUFFER + (_STRIDES if has_rows[buffer] else ())]
    valid += [*signature.pointers, *signature.settings, *_OF_A_CALL, *_declared(spec, signature)]
    if "batch" in signature.axes:
        valid.append("batch")
    if signature.takes_stack:
        valid.append("count")
    holders = [
        each for each, is_packed in (("w", "w" in buffers), ("x", True), ("y", signature.returns_bytes)) if is_packed
    ]
    if spec.is_opaque and not signature.returns_bytes:  # only the converter knows their names
        valid += [each for each in spec.arguments or () if each.startswith("w.")]
    valid += [name for block in blocks.values() for name in block.tensors if name[0] in holders]
    if any(not each.bytes for each in blocks.values()):
        valid += _OF_TENSOR_FORMATS
    return list(dict.fromkeys(valid))


def _c_type(where: str, argument: str, signature: Signature) -> Any:
    name, _, width = argument.partition(":")
    if name == "x" and width and "x" in signature.parameters:
        return ctypes.c_void_p
    if name == INPUT_SCALE and width in _FLOATS:
        return _FLOATS[width]
    pointer = (
        ctypes.c_void_p if "." in name or name in (*signature.pointers, *signature.keywords, "y") else _TEXTS.get(name)
    )
    if width not in _INTEGERS or (width and pointer):
        raise ConfigError(f"{where}: {argument!r}: only an integer takes a width, which is :i32 or :i64")
    return pointer or _INTEGERS[width]


def _check_buffers(where: str, names: list[str], signature: Signature, blocks: Mapping[str, Block]) -> None:
    buffers = [pointer for pointer, name in signature.pointers.items() if name in signature.parameters] + ["y"]
    for buffer in buffers:
        if apart := [name for name in names if name.startswith(f"{buffer}.")]:
            _check_tensors(where, buffer, apart, names, blocks)
        elif buffer not in names:
            raise ConfigError(
                f"{where}: the role {signature.operation} takes {', '.join(buffers)}, and {buffer!r} is missing"
            )
        for what in ("offset", "stride"):
            if f"{buffer}_{what}" in names and f"{buffer}_byte_{what}" in names:
                raise ConfigError(f"{where}: give {buffer}_{what} or {buffer}_byte_{what}, not both")


def _check_tensors(where: str, buffer: str, apart: list[str], names: list[str], blocks: Mapping[str, Block]) -> None:
    if whole := [name for name in names if name in (buffer + part for part in _OF_A_BUFFER)]:
        raise ConfigError(f"{where}: give a pointer for each tensor, such as {apart[0]}, or {whole[0]}; not both")
    for format, block in blocks.items():
        if missing := [name for name in block.needed if name.startswith(buffer) and name not in apart]:
            raise ConfigError(f"{where}: for {format} the function must also write {', '.join(missing)}")

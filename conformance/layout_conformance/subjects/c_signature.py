"""A library subject's `symbol` and `arguments`: which function to call, and with what."""

import ctypes
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from contract_fixtures.errors import unknown_name
from contract_fixtures.spec.contract import Contract

from ..errors import ConfigError
from .base import Signature
from .spec import SubjectSpec

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "{FORMAT}": str,
    "{format}": str.lower,
    "{short}": lambda name: name.lower().replace("_k", "k"),
}
_OF_A_BUFFER = ("", "_offset", "_byte_offset", "_bytes")
_OF_A_CALL = ("out", "in", "blocks", "elements", "format", "type")
_POINTERS = {"w": ctypes.c_void_p, "x": ctypes.c_void_p, "y": ctypes.c_void_p, "format": ctypes.c_char_p}
# A narrower parameter reads the low half of a register or stack slot, so one width fits nearly every function.
_INTEGERS = {"": ctypes.c_ssize_t, "i32": ctypes.c_int32, "i64": ctypes.c_int64}


@dataclass(frozen=True)
class Block:
    """What the child needs to know of a format, without loading the contract."""

    elements: int
    bytes: int
    gguf_type: int | None


@dataclass(frozen=True)
class CSignature:
    names: tuple[str, ...]
    types: tuple[Any, ...]

    def fill(self, values: Mapping[str, object]) -> list[object]:
        return [values[name] if name in values else int(name) for name in self.names]


def block_facts(spec: SubjectSpec, contract: Contract) -> dict[str, Block]:
    formats = map(contract.format, spec.formats)
    return {format.name: Block(format.elements, format.bytes, format.ggml_type) for format in formats}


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
    buffers = (*signature.pointers, "y")
    valid = [buffer + part for buffer in buffers for part in _OF_A_BUFFER]
    valid += _OF_A_CALL
    if "batch" in signature.axes:
        valid.append("batch")
    if spec.arguments is None:
        raise ConfigError(f"{where}: list the function's arguments in order, from: {', '.join(valid)}")
    names, types = [], []
    for argument in spec.arguments:
        name, _, width = argument.partition(":")
        if name not in valid and not re.fullmatch(r"-?[0-9]{1,18}", name):
            raise ConfigError(
                f"{where}: {unknown_name(f'{signature.operation} argument', name, valid)}, or a whole number"
            )
        if width not in _INTEGERS or (width and name in _POINTERS):
            raise ConfigError(f"{where}: {argument!r}: only an integer takes a width, which is :i32 or :i64")
        names.append(name)
        types.append(_POINTERS.get(name) or _INTEGERS[width])
    for buffer in buffers:
        if buffer not in names:
            raise ConfigError(
                f"{where}: a {signature.operation} function takes {', '.join(buffers)}, and {buffer!r} is missing"
            )
        if f"{buffer}_offset" in names and f"{buffer}_byte_offset" in names:
            raise ConfigError(f"{where}: give {buffer}_offset or {buffer}_byte_offset, not both")
    if "type" in names and (untyped := [name for name, block in blocks.items() if block.gguf_type is None]):
        raise ConfigError(f"{where}: `type` is a GGUF type id, which {', '.join(untyped)} does not have")
    symbols = {symbol_for(spec, format) for format in blocks}
    if len(symbols) < len(blocks) and not {"format", "type"} & set(names):
        raise ConfigError(
            f"{spec.where}.symbol: one function cannot tell {len(blocks)} formats apart; put {{format}} in its name, "
            "or `format` or `type` among its arguments"
        )
    return CSignature(tuple(names), tuple(types))

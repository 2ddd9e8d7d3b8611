"""Subjects with a C signature, which work on raw pointers. They are ctypes callbacks, so no compiler is needed.

They run in the self-test's own process, so each strays by far less than the guard bytes.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from contract_fixtures import load_contract
from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.roles import SIGNATURES

from ..subjects.base import Subject, Weight
from ..subjects.c_signature import block_facts
from ..subjects.library import LibrarySubject
from ..subjects.memory import POISON
from ..subjects.spec import SubjectSpec
from .engine import INPUT_BLOCK_MAJOR, convert, matmul, read
from .specimen import HONEST, Specimen

_TILE = 8


@dataclass(frozen=True)
class _Habits:
    store: Callable[[Array], Array] = lambda result: result  # from the right result to what is written at `y`
    ignored: str = ""  # a buffer whose offset is not added
    pads_x: bool = False  # whether it reads one activation too many, to multiply it by zero


def _at(address: int, size: int) -> Bytes:
    return np.frombuffer(ctypes.string_at(address, size), np.uint8)


def _native(habits: _Habits, spec: SubjectSpec) -> Subject:
    role = SIGNATURES[spec.role]
    buffers = [*role.pointers, "y"]
    names = ["out", "in", "w_bytes", *buffers, *(f"{name}_byte_offset" for name in buffers)]
    if role.multiplies:
        names.append("batch")

    def function(*numbers: int) -> None:
        given = dict(zip(names, numbers, strict=True))
        at = {name: given[name] + (0 if name == habits.ignored else given[f"{name}_byte_offset"]) for name in buffers}
        weight = Weight(spec.formats[0], spec.layout_read, (given["out"], given["in"]), _at(at["w"], given["w_bytes"]))
        if role.multiplies:
            x = _at(at["x"], 4 * given["batch"] * given["in"]).view(np.float32)
            result = matmul(weight, x.reshape(given["batch"], -1))
            if habits.pads_x:
                result[-1] += 0 * _at(at["x"] + x.nbytes, 4).view(np.float32)
        else:
            result = convert(weight) if role.has_source else read(weight)
        stored = habits.store(result).tobytes()
        ctypes.memmove(at["y"], stored, len(stored))

    callback = ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * len(names))(function)
    described = replace(spec, symbol="function", arguments=tuple(names))
    return LibrarySubject(described, role, block_facts(spec, load_contract()), {"function": callback})


def _whole_tiles(y: Array) -> Array:
    """Each batch row's excess is overwritten by the next, so only the last one's shows."""
    return np.pad(y.reshape(-1), (0, -y.shape[1] % _TILE))


def _one_more(result: Array) -> Array:
    return np.pad(result.reshape(-1), (0, 1))


def _last_tile_untouched(y: Array) -> Array:
    """Storing what the output comes filled with is storing nothing."""
    y[:, y.shape[1] // _TILE * _TILE or y.shape[1] :].view(np.uint8)[...] = POISON
    return y


_SUBJECTS = (
    (HONEST, "through pointers and offsets", ("matmul",), _Habits()),
    ("out-of-bounds", "stores whole tiles of rows", ("matmul",), _Habits(_whole_tiles)),
    ("out-of-bounds", "stores one element too many", ("convert", "decode"), _Habits(_one_more)),
    ("out-of-bounds", "ignores the output's offset", ("matmul",), _Habits(ignored="y")),
    ("out-of-bounds", "ignores the weight's offset", ("matmul",), _Habits(ignored="w")),
    ("reads-past-end", "pads the weights with a zero, but not x", ("matmul",), _Habits(pads_x=True)),
    ("unwritten-rows", "leaves a partial last tile untouched", ("matmul",), _Habits(_last_tile_untouched)),
)


def specimens() -> Iterator[Specimen]:
    for fault, variant, roles, habits in _SUBJECTS:
        for role in roles:
            opened, declares = partial(_native, habits), {"layout": INPUT_BLOCK_MAJOR}
            yield Specimen(fault, variant, role, opened, declares=declares, shown_by="dense/|shape/", level="quick")

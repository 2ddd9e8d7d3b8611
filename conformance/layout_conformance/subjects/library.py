"""Subjects that are functions in a shared library. This runs only in host.py's process."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays, joined

from ..errors import ConfigError
from .base import Ask, Call, Crashed, Refused, Signature, Subject, Violation, Weight
from .c_signature import Block, parse_c_signature, symbol_for
from .guarded import FINITE, Guarded
from .memory import POISON, Arena, argument_copier
from .python import check_unchanged
from .spec import SubjectSpec

# In bytes. They differ, so that an offset applied to the wrong buffer shows too.
_OFFSETS = {"x": 64, "w": 192, "y": 320}


@dataclass(frozen=True, eq=False)
class _Job:
    """One run of the function."""

    call: Call
    weight: list[Guarded]
    around_inputs: int
    fill: int = POISON
    unshifted: str = ""  # a buffer that is passed with an offset of zero


class LibrarySubject(Subject):
    def __init__(
        self, spec: SubjectSpec, signature: Signature, blocks: Mapping[str, Block], library: Any = None
    ) -> None:
        """Raises ConfigError. `library` stands in for the file: ctypes functions by symbol."""
        super().__init__(spec, signature)
        self._blocks, self._c_signature = blocks, parse_c_signature(spec, signature, blocks)
        self._arena, self._place_x = Arena(spec.gets_poison), argument_copier(spec.gets_poison)
        self._around_inputs = POISON if spec.gets_poison else FINITE
        self._gives_floats = not signature.returns_bytes
        names = self._c_signature.names
        self._offsets = {name.partition("_")[0]: name for name in names if name.endswith("_offset")}
        self._misread_offset: dict[str | None, str | None] = {}  # by format
        path = (spec.folder / str(spec.library)).absolute()
        try:
            library = library or _load(path)
        except OSError as error:
            reason = error if path.exists() else f"{path} does not exist"
            raise ConfigError(f"{spec.where}.library: cannot load it: {reason}") from None
        self._functions = {format: self._function(library, format) for format in blocks}

    def _function(self, library: ctypes.CDLL, format: str) -> Any:
        symbol = symbol_for(self.spec, format)
        try:
            function = library[symbol]
        except AttributeError:
            raise ConfigError(
                f"{self.spec.where}.symbol: {self.spec.library} does not export {symbol!r}, for {format}. The function "
                'must not be static or hidden, and in C++ needs extern "C"'
            ) from None
        function.argtypes, function.restype = self._c_signature.types, ctypes.c_int if self.spec.guards else None
        return function

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        around = 0 if weight and weight.among_zeros else self._around_inputs
        originals = self._buffers_of(weight) if weight else {}
        place = partial(self._arena.copy, recycle=recycle)
        copies = [Guarded.copy(name, array, around, place) for name, array in originals.items()]

        def ask(call: Call) -> Arrays:
            calls = _row_by_row(call) if call.batch and "batch" not in self._c_signature.names else [call]
            results = []
            for some in filter(None, (calls[:1], calls[1:])):  # a second call may undo what the first did
                try:
                    results += [self._run(_Job(each, copies, around)) for each in some]
                finally:
                    for copy in copies:
                        check_unchanged(copy.data, originals[copy.name], "weight", copy.name[2:] or DATA)
            return {self.signature.result: np.concatenate(results)}

        try:
            yield ask
        finally:
            copies = []  # the caller may keep `ask`, but the address must be free for the next weight

    def _buffers_of(self, weight: Weight) -> dict[str, Array]:
        if self._c_signature.takes_apart("w"):
            return {f"w.{name}": joined({name: array}) for name, array in weight.arrays.items()}
        return {"w": joined(weight.arrays)}

    def _outputs(self, job: _Job) -> list[Guarded]:
        """Their bytes, one after another, are the result."""
        call, block, packed = job.call, self._blocks[str(job.call.format)], job.call.packed
        if packed and self._c_signature.takes_apart("y"):
            return [
                Guarded.copy(f"y.{each.name}", packed.known.get(each.name, np.full(each.bytes, job.fill, np.uint8)))
                for each in packed.tensors
            ]
        if self._gives_floats:
            size = 4 * math.prod(self.signature.result_shape(call))
        else:
            size = (packed and packed.size) or call.shape[0] * math.ceil(call.shape[1] / block.elements) * block.bytes
        return [Guarded.copy("y", np.full(size, job.fill, np.uint8))]

    def _run(self, job: _Job) -> Array:
        y = self._call(job)
        if self._gives_floats and (left := np.isnan(y)).any():
            # Adding to a NaN leaves it as it was, so only a second call tells accumulating from not writing.
            again = self._call(replace(job, fill=0))[left]
            if (np.isfinite(again) & (again != 0)).any():
                raise Violation("accumulates", "accumulates into its output: the result depends on what `y` held")
        # A result that is made of the poison around an input has the same bytes as one that was never written.
        if (y.view(np.uint8) == POISON).all() and not self._call(replace(job, fill=0)).any():
            raise Violation("unwritten-rows", f"writes nothing to `y`, for a weight of shape {list(job.call.shape)}")
        if job.call.format not in self._misread_offset:
            self._misread_offset[job.call.format] = self._find_misread_offset(job, y)
        if offset := self._misread_offset[job.call.format]:
            raise Violation("out-of-bounds", f"ignores `{offset}` or takes it in another unit: it changes the result")
        return y

    def _find_misread_offset(self, job: _Job, y: Array) -> str | None:
        for buffer, name in self._offsets.items():
            # A function that never gives the same answer twice has some other fault.
            if buffer != "y" and _far(y, self._call(replace(job, unshifted=buffer))) and not _far(y, self._call(job)):
                return name
        return None

    def _call(self, job: _Job) -> Array:
        format, (out, in_), shape = str(job.call.format), job.call.shape, self.signature.result_shape(job.call)
        block, given = self._blocks[format], job.call.arrays.get(self.signature.pointers.get("x", ""))
        outputs = self._outputs(job)
        x = None if given is None else Guarded.copy("x", given, job.around_inputs, self._place_x)
        buffers = [buffer for buffer in (*outputs, x, *job.weight) if buffer]
        values: dict[str, object] = {"out": out, "in": in_, "batch": job.call.batch, "elements": out * in_}
        values |= {"blocks": in_ // block.elements, "format": format.encode(), "type": block.gguf_type}
        if params := job.call.params:
            group = params.get("group", in_)
            values |= {"bits": params["bits"], "group": group, "blocks": math.ceil(in_ / group)}
        for buffer in buffers:
            name = buffer.name
            offset = _OFFSETS[name] if name in self._offsets and name != job.unshifted else 0
            unit = 4 if name == "x" or (name == "y" and self._gives_floats) else 1
            values |= {name: buffer.address - offset, f"{name}_bytes": buffer.data.size}
            values |= {f"{name}_offset": offset // unit, f"{name}_byte_offset": offset}
        try:
            status = self._functions[format](*self._c_signature.fill(values))
        except OSError as error:  # what ctypes makes of a crash on Windows
            raise Crashed(f"crashed on a weight of shape {[out, in_]}: {error}") from None
        for buffer in buffers:
            buffer.check()
        if x and given is not None:
            check_unchanged(x.data, given, "x")
        if status:
            raise Refused(f"returned {status}, which with `guards = true` is a refusal")
        y = joined({buffer.name: buffer.data for buffer in outputs})
        return y.view(np.float32).reshape(shape) if self._gives_floats else y


def _load(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":  # where Python no longer looks on the PATH for the DLLs that a library needs
        for folder in (Path.cwd(), *map(Path, os.get_exec_path())):
            with suppress(OSError):
                os.add_dll_directory(str(folder.absolute()))
    return ctypes.CDLL(str(path))


def _row_by_row(call: Call) -> list[Call]:
    """For a function that takes no batch."""
    rows = ({name: array[row : row + 1] for name, array in call.arrays.items()} for row in range(call.batch))
    return [replace(call, arguments=arguments, batch=1) for arguments in rows]


def _far(a: Array, b: Array) -> bool:
    """Whether two results differ by much more than another order of summation could explain."""
    if a.dtype == np.uint8:
        return not np.array_equal(a, b)
    return not np.allclose(a, b, rtol=0, atol=0.1 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)

"""Subjects that are functions in a shared library. This runs only in host.py's process."""

import ctypes
import math
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays, Bytes, joined
from contract_fixtures.roles import INPUT_SCALE, Signature

from ..errors import ConfigError
from .base import (
    Ask,
    Crashed,
    NotInThisBuild,
    Packed,
    Question,
    Refused,
    Stack,
    Subject,
    Unavailable,
    Violation,
    Weight,
)
from .c_signature import Block, parse_c_signature, symbol_for
from .guarded import FINITE, Guarded
from .memory import POISON, Arena, aligned_copy, argument_copier
from .python import check_unchanged
from .rows import Rows
from .spec import SubjectSpec

_NO_BYTES = np.empty(0, np.uint8)
# In bytes. They differ, so that an offset applied to the wrong buffer shows too.
_OFFSETS = {"x": 64, "w": 192, "y": 320}
# The same for the gap after a row of floats, which keeps its alignment. After a row of blocks comes one block.
_GAPS = {"x": 64, "w": 128, "y": 192}


@dataclass(frozen=True, eq=False)
class _Job:
    """One run of the function."""

    question: Question
    weight: Weight | None
    placed: list[Guarded]  # the weight's buffers
    around_inputs: int
    fill: int = POISON
    trivial: str = ""  # an argument that is passed so as to make no difference: no offset, or no gap between rows


class LibrarySubject(Subject):
    def __init__(
        self,
        spec: SubjectSpec,
        signature: Signature,
        blocks: Mapping[str, Block],
        library: Any = None,
        fences: Container[str] = (),
    ) -> None:
        """Raises ConfigError. `library` stands in for the file: ctypes functions by symbol."""
        super().__init__(spec, signature)
        self._fences = fences
        self._blocks = blocks
        self._c_signature = parse_c_signature(spec, signature, blocks)
        self._arena = Arena(spec.gets_poison)
        self._place_x = argument_copier(spec.gets_poison)
        self._around_inputs = POISON if spec.gets_poison else FINITE
        self._gives_floats = not signature.returns_bytes
        self._is_misread: dict[tuple[str | None, str], bool] = {}  # by format and argument
        path = (spec.folder / str(spec.library)).absolute()
        try:
            library = library or _load(path)
        except OSError as error:
            reason = error if path.exists() else f"{path} does not exist"
            raise ConfigError(f"{spec.where}.library: cannot load it: {reason}") from None
        self._functions = {}
        for format in blocks:
            with suppress(AttributeError):
                self._functions[format] = function = library[symbol_for(spec, format)]
                function.argtypes = self._c_signature.types
                function.restype = ctypes.c_int if spec.guards else None
        if not self._functions and not spec.skips_unsupported:
            raise ConfigError(self._not_exported("symbol", symbol_for(spec, next(iter(blocks)))))
        if spec.setup:
            if not hasattr(library, spec.setup):
                raise ConfigError(self._not_exported("setup", spec.setup))
            library[spec.setup]()

    def _not_exported(self, key: str, symbol: str) -> str:
        return (
            f"{self.spec.where}.{key}: {self.spec.library} does not export {symbol!r}. The function must not be "
            'static or hidden, and in C++ needs extern "C"'
        )

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        around = 0 if weight and weight.among_zeros else self._around_inputs
        originals = self._buffers_of(weight, around) if weight else {}
        place = partial(self._arena.copy, recycle=recycle)
        # In one buffer for all tensors, only the last can end at a page.
        last = list(weight.arrays)[-1] if weight else ""
        copies = [self._placed(name, name[2:] or last, array, around, place) for name, array in originals.items()]

        def ask(question: Question) -> Arrays:
            if question.format not in self._functions:
                missing = self._not_exported("symbol", symbol_for(self.spec, str(question.format)))
                raise (NotInThisBuild if self.spec.skips_unsupported else Unavailable)(
                    f"cannot be called for {question.format}: {missing}"
                )
            if question.packed and question.packed.may_be_smaller:
                return self._written(_Job(question, weight, copies, around), question.packed)
            calls = (
                _row_by_row(question, self.signature)
                if self._is_called_for_each_row and question.batch > 1
                else [question]
            )
            results = []
            for some in filter(None, (calls[:1], calls[1:])):  # a second call may undo what the first did
                try:
                    results += [self._run(_Job(each, weight, copies, around)) for each in some]
                finally:
                    for copy in copies:
                        check_unchanged(copy.data, originals[copy.name], "weight", copy.name[2:] or DATA)
            return {self.signature.result: np.concatenate(results)}

        try:
            yield ask
        finally:
            copies = []  # the caller may keep `ask`, but the address must be free for the next weight

    def _placed(self, pointer: str, name: str, array: Array, around: int, place: Callable[[Bytes], Bytes]) -> Guarded:
        """The buffer of a pointer, which carries the array of that name."""
        if name in self._fences:
            return Guarded.fenced(pointer, array, around)
        return Guarded.copy(pointer, array, around, place)

    def _written(self, job: _Job, room: Packed) -> Arrays:
        """What the function writes of each output: the bytes that do not depend on what was there before."""
        first, second = (self._call(replace(job, fill=fill)) for fill in (POISON, 0))
        sizes = {DATA: first.size}
        if self._c_signature.takes_apart("y"):
            sizes = {tensor.name: tensor.bytes for tensor in room.tensors}
        starts = np.cumsum(list(sizes.values()))[:-1]
        parts = zip(sizes, np.split(first, starts), np.split(first == second, starts), strict=True)
        written = {name: data[is_written] for name, data, is_written in parts if name not in room.known}
        if not any(data.size for data in written.values()):
            raise Refused("writes nothing to `y`")
        return written

    @property
    def _is_called_for_each_row(self) -> bool:
        return self.signature.takes_batch and "batch" not in self._c_signature.names

    def _rows(self, buffer: str, length: int, elements: int, size: int, trivial: str) -> Rows:
        """Of `length` bytes, in floats or blocks of so many elements and bytes."""
        stride = self._c_signature.argument(buffer, "stride")
        gap = 0 if stride in (None, trivial) else _GAPS[buffer] if elements == 1 else size
        return Rows(length, gap, size if elements == 1 and buffer != "w" else 1)

    def _rows_of_weight(self, weight: Weight, trivial: str = "") -> Rows:
        block = self._blocks[weight.format]
        length = weight.shape[1] // block.elements * block.bytes
        if not length or weight.data.size % length:  # several tensors, or a guard's bad input
            return Rows(length)
        return self._rows("w", length, block.elements, block.bytes, trivial)

    def _buffers_of(self, weight: Weight, around: int) -> dict[str, Array]:
        if self._c_signature.takes_apart("w"):
            return {f"w.{name}": joined({name: array}) for name, array in weight.arrays.items()}
        return {"w": self._rows_of_weight(weight).spaced(joined(weight.arrays), around)}

    def _outputs(self, job: _Job) -> tuple[list[Guarded], Rows]:
        """Their bytes, one after another, are the result."""
        packed = job.question.packed
        if packed is None:
            shape = self.result_shape(job.question)
            rows = self._rows("y", 4 * shape[-1], 1, 4, job.trivial)
            return [Guarded.copy("y", rows.spaced(np.full(4 * math.prod(shape), job.fill, np.uint8), FINITE))], rows
        if self._c_signature.takes_apart("y"):
            arrays = {
                f"y.{each.name}": packed.known.get(each.name, np.full(each.bytes, job.fill, np.uint8))
                for each in packed.tensors
            }
        else:
            arrays = {"y": np.full(packed.size or 0, job.fill, np.uint8)}
        rows = Rows((packed.size or 0) // job.question.shape[0])
        return [Guarded.copy(name, array) for name, array in arrays.items()], rows

    def _run(self, job: _Job) -> Array:
        y = self._call(job)
        for name in self._telling_arguments(job):
            if (job.question.format, name) not in self._is_misread:
                # A function that never gives the same answer twice has some other fault.
                is_misread = _far(y, self._call(replace(job, trivial=name))) and not _far(y, self._call(job))
                self._is_misread[job.question.format, name] = is_misread
            if self._is_misread[job.question.format, name]:
                other = ", or reads past the end of a row" if name.endswith("stride") else ""
                raise Violation(
                    "out-of-bounds", f"ignores `{name}` or takes it in another unit{other}: it changes the result"
                )
        if self._gives_floats and (left := np.isnan(y)).any():
            # Adding to a NaN leaves it as it was, so only a second call tells accumulating from not writing.
            again = self._call(replace(job, fill=0))[left]
            if (np.isfinite(again) & (again != 0)).any():
                raise Violation("accumulates", "accumulates into its output: the result depends on what `y` held")
        # A result that is made of the poison around an input has the same bytes as one that was never written.
        if (y.view(np.uint8) == POISON).all() and not self._call(replace(job, fill=0)).any():
            raise Violation(
                "unwritten-rows", f"writes nothing to `y`, for a weight of shape {list(job.question.shape)}"
            )
        return y

    def _telling_arguments(self, job: _Job) -> list[str]:
        """The inputs' offsets, and the strides of those that have several rows."""
        rows_of_x = job.question.batch or job.question.shape[0]
        wanted = [("x", "offset"), ("w", "offset")]
        wanted += [(buffer, "stride") for buffer, rows in (("x", rows_of_x), ("w", job.question.shape[0])) if rows > 1]
        return [name for each in wanted if (name := self._c_signature.argument(*each))]

    def _numbers(self, job: _Job) -> dict[str, object]:
        """The arguments that belong to no buffer."""
        format = str(job.question.format)
        out, in_ = job.question.shape
        block = self._blocks[format]
        values: dict[str, object] = {"out": out, "in": in_, "batch": job.question.batch, "elements": out * in_}
        values |= {"blocks": in_ // block.elements, "format": format.encode(), "type": block.gguf_type}
        if params := job.question.params:
            group = params.get("group", in_)
            values |= {"bits": params["bits"], "group": group, "blocks": math.ceil(in_ / group)}
        if isinstance(job.weight, Stack):
            values["count"] = len(job.weight)
        return values | dict(job.question.settings)

    def _inputs(self, job: _Job) -> tuple[dict[str, Array], dict[str, Rows]]:
        """By pointer, the bytes of the call's arrays, and how their rows lie."""
        carried = {name: pointer for pointer, name in self.signature.pointers.items()}
        data: dict[str, Array] = {}
        for name, array in job.question.arrays.items():
            is_together = name.startswith("x.") and not self._c_signature.takes_apart("x")
            pointer = "x" if is_together else carried.get(name, name)
            data[pointer] = np.concatenate([data.get(pointer, _NO_BYTES), joined({name: array})])
        elements, size = self._blocks[str(job.question.format)].x_block
        if "x" not in data or not size:
            return data, {}
        count = job.question.batch or job.question.shape[0]
        rows = self._rows("x", data["x"].size // count, elements, size, job.trivial)
        return data | {"x": rows.spaced(data["x"], job.around_inputs)}, {"x": rows}

    def _call(self, job: _Job) -> Array:
        outputs, rows_of_y = self._outputs(job)
        data, rows = self._inputs(job)
        rows["y"] = rows_of_y
        placed = job.placed
        if job.weight:
            rows["w"] = self._rows_of_weight(job.weight, job.trivial)
            if job.trivial == self._c_signature.argument("w", "stride"):
                placed = [Guarded.copy("w", joined(job.weight.arrays), job.around_inputs)]
        inputs = []
        for pointer, array in data.items():
            place = self._place_x if pointer == "x" else aligned_copy
            inputs.append(
                self._placed(pointer, self.signature.pointers.get(pointer, pointer), array, job.around_inputs, place)
            )
        buffers = [*outputs, *inputs, *placed]
        values = self._numbers(job)
        for buffer in buffers:
            name = buffer.name
            lie = rows.get(buffer.name, Rows(0))
            offset = 0 if self._c_signature.argument(name, "offset") in (None, job.trivial) else _OFFSETS[name]
            values |= {name: buffer.address - offset, f"{name}_bytes": buffer.data.size}
            values |= {f"{name}_offset": offset // lie.unit, f"{name}_byte_offset": offset}
            values |= {f"{name}_stride": lie.stride // lie.unit, f"{name}_byte_stride": lie.stride}
        if INPUT_SCALE in self._c_signature.names and f"{INPUT_SCALE}:ptr" not in (self.spec.arguments or ()):
            values[INPUT_SCALE] = float(job.question.arrays[INPUT_SCALE][0])
        try:
            status = self._invoke(job, self._c_signature.fill(values), rows)
        except OSError as error:  # what ctypes makes of a crash on Windows
            raise Crashed(f"crashed on a weight of shape {list(job.question.shape)}: {error}") from None
        for buffer in buffers:
            buffer.check()
        for buffer in inputs:
            check_unchanged(buffer.data, data[buffer.name], buffer.name)
        if status:
            raise Refused(f"returned {status}, which with `guards = true` is a refusal")
        y = rows_of_y.gathered(joined({buffer.name: buffer.data for buffer in outputs}), FINITE, "y")
        return y.view(np.float32).reshape(self.result_shape(job.question)) if self._gives_floats else y

    def _invoke(self, job: _Job, arguments: list[Any], rows: Mapping[str, Rows]) -> int:
        """Question the function, once or for each row of the weight, and return its status."""
        function = self._functions[str(job.question.format)]
        names = self._c_signature.names
        status = 0
        if not self._c_signature.takes_one_row:
            return int(function(*arguments) or 0)
        steps = {name: each.stride for name, each in rows.items()}
        if "w" in rows and "x" in rows:  # one row of x serves all rows of the weight, and each gives one number
            steps = {"w": rows["w"].stride, "y": 4}
        moving = [(names.index(name), step) for name, step in steps.items()]
        for _ in range(job.question.shape[0]):
            if status := function(*arguments):
                break
            for index, step in moving:
                arguments[index] += step
        return status or 0


def _load(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":  # where Python no longer looks on the PATH for the DLLs that a library needs
        for folder in (Path.cwd(), *map(Path, os.get_exec_path())):
            with suppress(OSError):
                os.add_dll_directory(str(folder.absolute()))
    return ctypes.CDLL(str(path))


def _row_by_row(question: Question, signature: Signature) -> list[Question]:
    """A question for each row of the batch, for a function that takes none."""

    def row_of(value: Any, row: int) -> Any:
        if isinstance(value, Weight):
            return replace(value, shape=(1, value.shape[1]), data=value.data.reshape(question.batch, -1)[row])
        return value[row : row + 1]

    rows = (
        {name: row_of(question.arguments[name], row) for name in signature.batched} for row in range(question.batch)
    )
    return [replace(question, arguments={**question.arguments, **row}, batch=1) for row in rows]


def _far(a: Array, b: Array) -> bool:
    """Whether two results differ by much more than another order of summation could explain."""
    if a.dtype == np.uint8:
        return not np.array_equal(a, b)
    return not np.allclose(a, b, rtol=0, atol=0.1 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)

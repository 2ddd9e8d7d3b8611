"""Subjects that are Python callables in this process."""

import importlib
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.errors import unknown_name

from ..config.discovery import ConfigError
from ..config.model import SubjectSpec
from .base import Call, Refused, Subject, SubjectError, Violation, Weight
from .memory import Arena, aligned_copy
from .results import as_bytes, as_numbers

Function = Callable[..., Any]
_FRAMES_SHOWN = 4


class PythonSubject(Subject):
    def __init__(self, spec: SubjectSpec, function: Function, prepare: Function | None = None) -> None:
        super().__init__(spec)
        self._function, self._prepare, self._arena = function, prepare, Arena()

    @classmethod
    def from_spec(cls, spec: SubjectSpec) -> "PythonSubject":
        """Import the callables that the config names."""
        return cls(spec, _resolve(spec, "python"), _resolve(spec, "prepare") if spec.prepare else None)

    @contextmanager
    def hold(self, weight: Weight, *, recycle: bool = False) -> Iterator[Call]:
        data = self._arena.copy(weight.data, recycle=recycle)
        held: Any = replace(weight, data=data)
        if self._prepare:
            held = _invoke(self._prepare, held)

        def call(x: Array | None) -> Array:
            if x is None:
                result = _invoke(self._function, held)
            else:
                result = _invoke_on_copy(lambda copy: _invoke(self._function, held, copy), x, "x")
            check_unchanged(data, weight.data, "weight")
            if self.spec.role == "convert":
                return as_bytes(result)
            if x is None:
                return as_numbers(result, weight.shape, "[out, in]")
            return as_numbers(result, (len(x), weight.shape[0]), "[batch, out]")

        try:
            yield call
        finally:
            held = data = None  # type: ignore[assignment]  # the caller may keep `call`, but the kit must let go

    def quantize(self, values: Array, format: str) -> Bytes:
        return as_bytes(_invoke_on_copy(lambda copy: _invoke(self._function, copy, format), values, "values"))

    def load(self, path: str, tensor_name: str) -> Array:
        return as_numbers(_invoke(self._function, path, tensor_name))


def check_unchanged(copy: Array, original: Array, name: str) -> None:
    """Raise Violation if the subject wrote to its input `name`: the weight, or an array of numbers."""
    if copy.tobytes() == original.tobytes():
        return
    after, before = copy.reshape(-1), original.reshape(-1)
    changed = np.flatnonzero(after.view(np.uint8) != np.ascontiguousarray(before).view(np.uint8))
    where = f"{len(changed)} of {after.nbytes} bytes changed, the first at offset {changed[0]}"
    raise Violation("changed-by-use" if name == "weight" else "unknown", f"altered its input `{name}`: {where}")


def _invoke_on_copy(function: Function, array: Array, name: str) -> Any:
    copy = aligned_copy(array)
    result = function(copy)
    check_unchanged(copy, array, name)
    return result


def _invoke(function: Function, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        raise (Refused if isinstance(error, ValueError) else SubjectError)(f"raised {_describe(error)}") from None


def _describe(error: BaseException) -> str:
    """The exception, then the subject's innermost frames and none of the kit's."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "importlib" not in frame.filename][-_FRAMES_SHOWN:]
    lines = [f"{type(error).__name__}: {error}"[:2000]]
    lines += [f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in own]
    return "\n".join(lines)


def _resolve(spec: SubjectSpec, key: str) -> Function:
    where, reference = f"{spec.where}.{key}", getattr(spec, key)
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *attribute.split("."))):
        raise ConfigError(f"{where}: {reference!r} is not of the form 'module:function'")
    _prefer_folder(spec.folder, module_name.split(".")[0])
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            near = [each.name for each in pkgutil.iter_modules([str(spec.folder)])]
            places = "A module must be in that folder, installed, or on the PYTHONPATH"
            raise ConfigError(
                f"{where}: in {spec.folder}, {unknown_name('module', module_name, near)}. {places}"
            ) from None
        raise ConfigError(f"{where}: importing {module_name!r} raised {_describe(error)}") from None
    try:
        function: Function = attrgetter(attribute)(module)
    except AttributeError:
        near = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise ConfigError(f"{where}: in {module_name!r}, {unknown_name('function', attribute, near)}") from None
    if not callable(function):
        raise ConfigError(f"{where}: {reference!r} is a {type(function).__name__}, which cannot be called")
    return function


def _prefer_folder(folder: Path, top_module: str) -> None:
    """Make the config's folder win, even over a module of the same name that something else imported first."""
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    here, loaded = PathFinder.find_spec(top_module, [str(folder)]), sys.modules.get(top_module)
    if here and here.origin and loaded and getattr(loaded, "__file__", None) != here.origin:
        for name in [name for name in sys.modules if name.split(".")[0] == top_module]:
            del sys.modules[name]

"""Subjects that are Python callables in this process."""

import importlib
import pkgutil
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays
from contract_fixtures.errors import unknown_name
from contract_fixtures.roles import INPUT_SCALE, Signature

from ..errors import ConfigError
from .base import Ask, NotInThisBuild, Question, Refused, Skipped, Subject, SubjectError, Violation, Weight
from .fences import fenced_copy
from .memory import Arena, argument_copier, copy_among_zeros
from .results import as_numbers, as_packed
from .spec import SubjectSpec

Function = Callable[..., Any]
_FRAMES_SHOWN = 4


class PythonSubject(Subject):
    def __init__(
        self,
        spec: SubjectSpec,
        signature: Signature,
        function: Function,
        prepare: Function | None = None,
        fences: Container[str] = (),
    ) -> None:
        super().__init__(spec, signature)
        self._fences = fences
        self._function = function
        self._prepare = prepare
        self._arena = Arena(spec.gets_poison)
        self._copiers: dict[str, Callable[[Array], Array]] = defaultdict(partial(argument_copier, spec.gets_poison))

    @classmethod
    def from_spec(cls, spec: SubjectSpec, signature: Signature, fences: Container[str] = ()) -> "PythonSubject":
        """Import the callables that the config names. Raises ConfigError or Skipped."""
        function = partial(_resolve(spec, "python"), **spec.keywords)
        return cls(
            spec,
            signature,
            function,
            partial(_resolve(spec, "prepare"), **spec.prepare_keywords) if spec.prepare else None,
            fences,
        )

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        originals = weight.arrays if weight else {}
        among_zeros = weight is not None and weight.among_zeros
        place = partial(self._arena.copy, recycle=recycle, among_zeros=among_zeros)
        copies = {name: (fenced_copy if name in self._fences else place)(array) for name, array in originals.items()}
        held: Any = weight and replace(weight, params=dict(weight.params)).holding(copies)
        if self._prepare:
            held = _invoke(self.spec, self._prepare, held)

        def ask(question: Question) -> Arrays:
            result = self._call(held, question, among_zeros)
            for name, original in originals.items():
                check_unchanged(copies[name], original, "weight", name)
            signature = self.signature
            if signature.returns_bytes:
                return as_packed(result, question.packed)
            return {signature.result: as_numbers(result, self.result_shape(question), signature.axes_text)}

        try:
            yield ask
        finally:
            held = None  # the caller may keep `ask`, but the kit must let go
            copies = {}

    def _call(self, held: Any, question: Question, among_zeros: bool) -> Any:
        copiers = dict.fromkeys(question.arrays, copy_among_zeros) if among_zeros else self._copiers
        copies = {
            name: (fenced_copy if name in self._fences else copiers[name])(array)
            for name, array in question.arrays.items()
        }
        arguments = {name: _argument(name, value, copies) for name, value in question.arguments.items()}
        keywords = {name: arguments[name] for name in self.signature.keywords if name in arguments}
        values = {"weight": held, "weights": held, "format": question.format, **arguments}
        for name, words in self.signature.settings.items():
            values[name] = words[question.settings[name]] if words else question.settings[name]
        result = _invoke(
            self.spec, partial(self._function, **keywords), *(values[name] for name in self.signature.parameters)
        )
        for name, array in question.arrays.items():
            check_unchanged(copies[name], array, name)
        return result


def _argument(name: str, value: object, copies: Arrays) -> object:
    """What the function gets for an argument, given the copies of all arrays."""
    if isinstance(value, Weight):
        tensors = {key: copies[f"{name}.{key}"] for key in value.tensors}
        return replace(value, params=dict(value.params)).holding(tensors or {DATA: copies[name]})
    if name == INPUT_SCALE:
        return float(copies[name][0])
    return copies[name] if name in copies else str(value)


def check_unchanged(copy: Array, original: Array, name: str, tensor: str = DATA) -> None:
    """Raise Violation if the subject wrote to its input `name`: the weight, or an array of numbers."""
    if copy.tobytes() == original.tobytes():
        return
    after = copy.reshape(-1)
    before = original.reshape(-1)
    changed = np.flatnonzero(after.view(np.uint8) != np.ascontiguousarray(before).view(np.uint8))
    where = f"{len(changed)} of {after.nbytes} bytes changed, the first at offset {changed[0]}"
    if tensor != DATA:
        where += f" of `{tensor}`"
    raise Violation("changed-by-use" if name == "weight" else "altered-input", f"altered its input `{name}`: {where}")


def _invoke(spec: SubjectSpec, function: Function, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # also sys.exit and pytest.fail
        _raise_if_skip(error)
        if spec.skips_unsupported and isinstance(error, NotImplementedError):
            raise NotInThisBuild(f"does not support it: {error}") from None
        raise (Refused if isinstance(error, ValueError) else SubjectError)(f"raised {_describe(error)}") from None


def _raise_if_skip(error: BaseException) -> None:
    """Only an adapter that has imported pytest or unittest can skip, so neither is imported here."""
    pytest = sys.modules.get("pytest")
    unittest = sys.modules.get("unittest")
    if (pytest and isinstance(error, pytest.skip.Exception)) or (unittest and isinstance(error, unittest.SkipTest)):
        raise Skipped(f"asked to be skipped: {error}") from None


def _describe(error: BaseException) -> str:
    """The exception, then the subject's innermost frames and none of the kit's."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "importlib" not in frame.filename][-_FRAMES_SHOWN:]
    lines = [f"{type(error).__name__}: {error}"[:2000]]
    lines += [f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in own]
    return "\n".join(lines)


def _resolve(spec: SubjectSpec, key: str) -> Function:
    where = f"{spec.where}.{key}"
    reference = getattr(spec, key)
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *attribute.split("."))):
        raise ConfigError(f"{where}: {reference!r} is not of the form 'module:function'")
    _prefer_folder(spec.folder, module_name.split(".")[0])
    try:
        module = importlib.import_module(module_name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        _raise_if_skip(error)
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
    here = PathFinder.find_spec(top_module, [str(folder)])
    loaded = sys.modules.get(top_module)
    if here and here.origin and loaded and getattr(loaded, "__file__", None) != here.origin:
        for name in [name for name in sys.modules if name.split(".")[0] == top_module]:
            del sys.modules[name]

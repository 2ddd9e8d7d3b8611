"""The kit's cases, verdicts and diagnoses inside a project's own pytest tests."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.foreign import from_foreign
from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite.real_weights import RealCall, rounded_to
from contract_fixtures.suite.rows import sweep_of

from .config.load import parse_config
from .config.model import Config
from .errors import ConfigError
from .reports.escaping import printable
from .reports.records import case_record
from .reports.text import failure_text
from .roles import ROLES
from .running.cases.probes import judge
from .running.runner import Suite
from .running.trial.bench import Bench
from .running.trial.case import Case, Verdict
from .running.trial.trial import Trial
from .subjects.base import Ask, Subject, Weight
from .subjects.python import PythonSubject

__all__ = ["ConformanceCase", "assert_conforms", "cases"]

Function = Callable[..., Any]

_NAME = "subject"
_TOP_LEVEL_KEYS = ("level", "suite", "bundle", "engine", "contract")
# The test itself is the way to the subject, and there is only one.
_NOT_HERE = ("python", "command", "library", "isolate", "build", "keywords", "prepare_keywords", "variants", "feeds")


class _Slot(Subject):
    """Stands for whichever function a test hands over."""

    current: Subject

    def hold(self, weight: Weight | None, *, recycle: bool = False) -> AbstractContextManager[Ask]:
        return self.current.hold(weight, recycle=recycle)


@dataclass(frozen=True, eq=False)
class _Plan:
    suite: Suite
    slot: _Slot
    prepare: Function | None

    def run(self, case: Case, function: Function, prepare: Function | None) -> None:
        __tracebackhide__ = True
        if not callable(function):
            raise TypeError(f"give the function to check, not a {type(function).__name__}: the kit calls it itself")
        self.slot.current = PythonSubject(self.slot.spec, self.slot.signature, function, prepare or self.prepare)
        for bench in self.suite.benches.values():  # the last test may have had another function, or another device
            bench.learnt.forget()
        verdict = self.suite.run(case)
        if verdict.outcome == "skipped":
            pytest.skip(printable(verdict.message))
        if verdict.outcome == "xfailed":
            pytest.xfail(printable(verdict.reason))
        if verdict.outcome != "passed":
            raise AssertionError(failure_text(case_record(case, verdict)))


@dataclass(frozen=True, eq=False)
class ConformanceCase:
    """`str` of it is its id."""

    id: str
    format: str
    purpose: str = field(repr=False)
    _case: Case = field(repr=False)
    _plan: _Plan = field(repr=False)

    def __str__(self) -> str:
        return self.id

    def check(self, function: Function, *, prepare: Function | None = None) -> None:
        """Raise AssertionError, with the diagnosis, unless the function is right in this case."""
        __tracebackhide__ = True
        self._plan.run(self._case, function, prepare)


def cases(role: str, formats: Iterable[str | Enum] | str, **keys: Any) -> list[ConformanceCase]:
    """The cases of a subject with these config keys, which may include `level`, `suite`, `bundle` and `engine`."""
    plan = _plan("cases()", {"role": role, "formats": formats, **keys})
    return [
        ConformanceCase(f"{each.format}/{each.name}", each.format, each.purpose, each, plan)
        for each in plan.suite.cases
    ]


def assert_conforms(
    function: Function, weight: PackedWeight, x: Any = None, *, int8: bool = False, **keys: Any
) -> None:
    """Hold `function(weight, x)` to `x · Wᵀ` or, without `x`, `function(weight)` to the decoded weight.

    The bound follows from the weight, `x` and the key `precision`. With `int8`, `x` may be rounded to int8 on the way.
    Where that bound is wide enough to hide a lost part of a row, the function is also called with sparse rows.
    """
    __tracebackhide__ = True
    if not isinstance(weight, PackedWeight):
        raise ContractError(f"the weight must be a PackedWeight, not {type(weight).__name__}")
    table = {"role": "decode" if x is None else "matmul", "formats": [weight.format], "layout": weight.layout}
    plan = _plan("assert_conforms()", {**table, "level": "quick", **keys}, weight.contract)
    bench = plan.suite.benches[_NAME, weight.format]
    call = RealCall((weight.to_layout(bench.format.canonical_layout),))
    is_rounded = int8 or bench.accuracy.x_format is not None
    if x is not None:
        rows = rounded_to(_activations(x, weight), bench.accuracy.stages.activations)
        call = replace(call.with_x(rows, (len(rows),)), grade="rounded" if is_rounded else "dense")
    if not np.isfinite(call.expected).all():
        raise ContractError("the weight or x holds NaN or infinity, so there is no right answer")

    def fits_int8(trial: Trial) -> bool:
        return bench.compare(replace(trial.call, grade="rounded"), trial.given, trial.found).holds

    def check() -> Verdict:
        trial = bench.trial(call)
        if trial.holds and (is_rounded or not bench.accuracy.is_tight or not _fails_zeros(trial)):
            return _check_with_sparse_rows(bench, trial)
        verdict = judge(bench, trial)
        if trial.holds or call.grade != "dense" or not fits_int8(trial):
            return verdict
        return replace(verdict, note="The error is within that of int8 activations. If it uses those, pass int8=True.")

    name = f"given/{weight.shape[0]}x{weight.shape[1]}"
    plan.run(bench.case(name, "the test's own inputs get the right answer", check), function, None)


def _fails_zeros(trial: Trial) -> bool:
    return bool((np.abs(trial.answer.expected) > trial.answer.allowed).any())


def _check_with_sparse_rows(bench: Bench, given: Trial) -> Verdict:
    """The verdict on the same weight and batch with rows that hide little, after a pass that may hide much."""
    trial = given
    weight = given.call.weight
    if given.call.x is not None:
        trial = bench.trial(replace(given.call.with_x(*sweep_of(weight, len(given.call.x))), grade="dense"))
    if trial.holds and not _fails_zeros(trial) and weight.decode().any():
        raise ContractError(
            "this weight is so small that zeros would pass under the declared precision, so a pass would show nothing"
        )
    verdict = judge(bench, trial)
    if trial.holds:
        return verdict
    return replace(verdict, note="Its own x passed. This is with rows of few nonzero values.")


def _activations(x: Any, weight: PackedWeight) -> Array:
    rows = np.asarray(from_foreign(x), np.float32)
    if rows.ndim != 2 or rows.shape[1] != weight.shape[1] or not len(rows):
        raise ContractError(f"x has shape {list(rows.shape)}, and must be [batch, in] with in = {weight.shape[1]}")
    return rows


def _as_toml(value: Any) -> Any:
    """What a config file would hold for it."""
    if isinstance(value, Enum) and not isinstance(value, str):
        return value.name
    if isinstance(value, Mapping):
        return {key: _as_toml(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_as_toml(each) for each in value]
    return str(value) if isinstance(value, Path) else value


def _config(where: str, keys: Mapping[str, Any], contract: Contract | None) -> Config:
    for key in _NOT_HERE:
        if key in keys:
            raise ConfigError(f"{where}: `{key}` is for a config file; here the test calls its code itself")
    subject = {key: _as_toml(value) for key, value in keys.items() if key not in _TOP_LEVEL_KEYS}
    table = {key: _as_toml(keys[key]) for key in _TOP_LEVEL_KEYS if key in keys}
    table["subjects"] = {_NAME: {**subject, "python": "the test's own"}}
    return parse_config(table, Path.cwd() / where, where, engine=contract)


def _plan(where: str, keys: dict[str, Any], contract: Contract | None = None) -> _Plan:
    prepare = keys.pop("prepare", None)
    if prepare is not None and not callable(prepare):
        raise ConfigError(f"{where}: `prepare` must be the function itself")
    if isinstance(keys.get("contract"), Contract):
        contract = keys.pop("contract")
    config = _config(where, keys, contract)
    slot = _Slot(config.subjects[_NAME], ROLES[config.subjects[_NAME].role].signature)
    suite = Suite(config, subjects={_NAME: slot})
    slot.spec = replace(slot.spec, accuracy=replace(slot.spec.accuracy, revision=suite.revision))
    return _Plan(suite, slot, prepare)

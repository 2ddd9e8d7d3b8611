"""For a format of several tensors, `load(path, tensor_name)` gets a safetensors folder with its `config.json`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite.plans.loader_folders import (
    MODULE,
    WEIGHT_NAME,
    LoaderFolder,
    folder_contents,
    loader_folders,
)
from contract_fixtures.suite.probes import Inputs

from ..diagnosis.examiner import examine_trial
from ..errors import ConfigError
from ..running.cases.probes import judge
from ..running.trial.bench import Bench, Use
from ..running.trial.case import Case, Cases, Diagnosis, Evidence, Verdict
from ..subjects.base import Call, SubjectError, Violation, Weight

_AS_OUT_BY_IN = {"fix": "Whichever way its tensors lie, a weight is [out, in]."}


def cases(bench: Bench, format: TensorFormat) -> Cases:
    if not format.checkpoint:
        raise ConfigError(
            f"{bench.spec.where}.formats: {format.name} has no `checkpoint` in its contract, so no safetensors folder "
            "can declare it; check it as a decode subject"
        )
    return Cases([_case(bench, format, folder) for folder in loader_folders(format, bench.scope)])


def _case(bench: Bench, format: TensorFormat, folder: LoaderFolder) -> Case:
    def files() -> dict[str, Array]:
        contents = folder_contents(format, folder.weights(format.name, bench.contract), folder.shards)
        return {name: np.frombuffer(data, np.uint8) for name, data in contents.items()}

    def given() -> list[Array]:
        """Not the files, whose bytes depend on the release of safetensors."""
        return [weight.data for weight in folder.weights(format.name, bench.contract).values()]

    def evidence() -> Evidence:
        return Evidence(files(), layout=format.canonical_layout)

    check = partial(_check, bench, format, folder)
    return bench.case(folder.name, folder.purpose, check, given, evidence, work=math.prod(folder.shape))


def _load(bench: Bench, files: Mapping[str, bytes]) -> Array:
    # On Windows a file cannot be removed while the subject still maps it.
    with TemporaryDirectory(prefix="layout-conformance-", ignore_cleanup_errors=True) as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        found = bench.subject.ask(Call({"path": Path(folder).absolute(), "tensor_name": WEIGHT_NAME}))["W"]
        for name, data in files.items():
            if Path(folder, name).is_file() and Path(folder, name).read_bytes() != data:
                raise Violation("changed-by-use", f"altered the file {name} that it was loading")
    return found


@contextmanager
def hold(bench: Bench, format: TensorFormat, given: Weight) -> Iterator[Use]:
    """With each weight in a folder of its own, a loader can be examined as a decoder."""

    def use(_x: Array | None) -> Array:
        found = _load(bench, folder_contents(format, {MODULE: bench.weight_of(given.arrays, given.shape)}))
        if found.shape != given.shape:
            raise SubjectError(f"returned shape {list(found.shape)}, not {list(given.shape)}")
        return found

    yield use


def _check(bench: Bench, format: TensorFormat, folder: LoaderFolder) -> Verdict:
    weights = folder.weights(format.name, bench.contract)
    weight, found = weights[MODULE], _load(bench, folder_contents(format, weights, folder.shards))
    if found.shape != weight.shape:
        seen = f"returns shape {list(found.shape)} for a weight of {list(weight.shape)}"
        fault = "orientation" if found.shape == weight.shape[::-1] else "unknown"
        return Verdict("failed", diagnosis=Diagnosis(fault, f"{seen}; return it as [out, in]", _AS_OUT_BY_IN))
    inputs = Inputs(weight, folder.grade)
    trial = bench.compare(inputs, bench.give(weight), found)

    def examine() -> Diagnosis:
        for module, other in weights.items():
            if bench.compare(Inputs(other, folder.grade), trial.given, found).holds:
                return Diagnosis("wrong-tensor", f"returns {module}.weight when asked for {WEIGHT_NAME}")
        if found.shape == found.T.shape and bench.compare(inputs, trial.given, found.T).holds:
            return Diagnosis("orientation", "returns the transpose of a square weight", _AS_OUT_BY_IN)
        alone = bench.trial(inputs)
        if alone.holds:
            return Diagnosis("wrong-tensor", "loads this weight right alone in a folder, and wrong beside others")
        return examine_trial(bench, alone)

    return replace(judge(bench, trial, examine), evidence=None)

"""For a format of several tensors, `load(path, tensor_name)` gets a safetensors folder with its `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.suite.calls import matrix_call
from contract_fixtures.suite.plans.loader_folders import (
    MODULE,
    WEIGHT_NAME,
    LoaderFolder,
    folder_contents,
    loader_folders,
)

from ..diagnosis.examiner import examine_loading
from ..diagnosis.files.loading import Loading
from ..errors import ConfigError
from ..running.cases.probes import judge
from ..running.trial.bench import Bench
from ..running.trial.case import Case, Cases, Diagnosis, Evidence, Verdict
from ..subjects.base import Question, Violation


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


def load(bench: Bench, files: Mapping[str, bytes]) -> Array:
    # On Windows a file cannot be removed while the subject still maps it.
    with TemporaryDirectory(prefix="layout-conformance-", ignore_cleanup_errors=True) as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        found = bench.ask(Question({"path": Path(folder).absolute(), "tensor_name": WEIGHT_NAME}))["W"]
        for name, data in files.items():
            if Path(folder, name).is_file() and Path(folder, name).read_bytes() != data:
                raise Violation("changed-by-use", f"altered the file {name} that it was loading")
    return found


def _check(bench: Bench, format: TensorFormat, folder: LoaderFolder) -> Verdict:
    weights = folder.weights(format.name, bench.contract)
    weight = weights[MODULE]
    found = load(bench, folder_contents(format, weights, folder.shards))
    if found.shape != weight.shape:
        seen = f"returns shape {list(found.shape)} for a weight of {list(weight.shape)}; return it as [out, in]"
        fault = "orientation" if found.shape == weight.shape[::-1] else "unknown"
        fix = "Whichever way its tensors lie, a weight is [out, in]."
        return Verdict("failed", diagnosis=Diagnosis(fault, seen, {"fix": fix}))
    call = matrix_call(weight, folder.grade)
    trial = bench.compare(call, bench.give(weight), found)
    others = {f"{module}.weight": other for module, other in weights.items() if module != MODULE}
    beside_others = Diagnosis("wrong-tensor", "loads this weight right alone in a folder, and wrong beside others")
    loading = Loading(WEIGHT_NAME, weight.shape, others, lambda: beside_others)
    return replace(judge(bench, trial, partial(examine_loading, bench, trial, loading)), evidence=None)

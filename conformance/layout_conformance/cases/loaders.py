"""Cases for the `load` role: tensors in real GGUF files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.layouts import ROW_MAJOR
from contract_fixtures.loader_files import TENSOR_NAME, FileTensor, LoaderFile, loader_files, write_loader_file
from contract_fixtures.probes import Vectors

from ..config.discovery import ConfigError
from ..diagnosis.examiner import diagnose
from ..diagnosis.faults import Diagnosis
from ..diagnosis.files import diagnose_axes, diagnose_place, diagnose_shape
from ..subjects.base import Call, Subject, SubjectError, Violation, Weight
from .bench import Bench, Trial
from .case import Case, Verdict, case_name
from .values import judge


def loader_cases(bench: Bench, level: str) -> list[Case]:
    spec = bench.spec
    try:
        files = loader_files(bench.format, level, spec.limits, spec.accuracy.precision)
    except ContractError as error:
        raise ConfigError(f"{spec.where}.formats: {error}; check it as a decode subject") from None
    return [
        Case(spec.name, file.format, case_name(file.kind, file.shape), file.purpose, partial(_check, bench, file))
        for file in files
    ]


def _check(bench: Bench, file: LoaderFile) -> Verdict:
    return check_file(bench, file, file.tensors(bench.contract))


def check_file(bench: Bench, file: LoaderFile, tensors: list[FileTensor]) -> Verdict:
    """Write the file, and judge what the subject makes of its tensor TENSOR_NAME."""
    wanted = next(tensor for tensor in tensors if tensor.name == TENSOR_NAME)
    with _scratch_path() as path:
        start = write_loader_file(path, file, tensors)[TENSOR_NAME]
        contents = path.read_bytes()
        found = bench.subject.load(str(path), TENSOR_NAME)
        if path.is_file() and path.read_bytes() != contents:
            raise Violation("changed-by-use", "altered the file that it was loading")
    if found.shape != wanted.shape:
        return Verdict("failed", diagnosis=diagnose_shape(found.shape, wanted.shape))
    weight = wanted.weight
    trial = bench.compare(Vectors(weight, file.grade), bench.give(weight), found.reshape(weight.shape))
    if trial.holds:
        return judge(bench, trial)
    diagnosis = (
        diagnose_axes(trial, wanted.shape)
        or diagnose_place(trial, wanted.shape, np.frombuffer(contents, np.uint8), start, file.alignment)
        or diagnose_values(bench, trial)
    )
    return Verdict("failed", trial.summary(), diagnosis, trial)


def diagnose_values(bench: Bench, trial: Trial) -> Diagnosis:
    """Examine the loader as a decoder, if it also gets this weight wrong as the only matrix in a plain file."""
    if _AsDecoder not in bench.notes:
        bench.notes[_AsDecoder] = replace(bench, subject=_AsDecoder(bench), notes={})
    decoder = bench.notes[_AsDecoder]
    try:
        alone = decoder.trial(trial.vectors)
    except SubjectError:
        return Diagnosis("unknown", f"loads the tensor wrong: {trial.summary()}")
    if alone.holds:
        return Diagnosis("unknown", f"loads these bytes right as a file's only matrix, but here {trial.summary()}")
    return diagnose(decoder, alone)


class _AsDecoder(Subject):
    """A loader that is handed each weight in a file of its own."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(replace(bench.spec, role="decode"))
        self._loader, self._contract = bench.subject, bench.contract

    @contextmanager
    def hold(self, weight: Weight, *, recycle: bool = False) -> Iterator[Call]:
        packed = PackedWeight(weight.format, ROW_MAJOR, weight.shape, weight.data, contract=self._contract)

        def call(_x: Array | None) -> Array:
            found = self.load(str(path), TENSOR_NAME)
            if np.squeeze(found).shape != tuple(size for size in weight.shape if size > 1):
                raise SubjectError(f"returned shape {list(found.shape)}, not {list(weight.shape)}")
            return found.reshape(weight.shape)

        with _scratch_path() as path:
            write_loader_file(path, *plain_file(packed))
            yield call

    def quantize(self, values: Array, format: str) -> Bytes:
        return self._loader.quantize(values, format)

    def load(self, path: str, tensor_name: str) -> Array:
        return self._loader.load(path, tensor_name)


def plain_file(weight: PackedWeight) -> tuple[LoaderFile, list[FileTensor]]:
    """A file of one matrix, whose header needs no padding, so that no idea of the alignment can misplace it."""
    file = LoaderFile("matrix", weight.format, weight.shape, "", header_end=0)
    return file, [FileTensor(TENSOR_NAME, weight.shape, weight)]


@contextmanager
def _scratch_path() -> Iterator[Path]:
    # On Windows a file cannot be removed while the subject still maps it.
    with TemporaryDirectory(prefix="layout-conformance-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, "fixture.gguf")

"""`load(path, tensor_name)` returns a tensor of a GGUF file, decoded and with all its axes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Arrays, Bytes
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.calls import Call, matrix_call
from contract_fixtures.suite.plans.loader_files import (
    TENSOR_NAME,
    FileTensor,
    LoaderFile,
    file_contents,
    loader_files,
    plain_file,
)
from contract_fixtures.suite.plans.loader_folders import MODULE, folder_contents
from contract_fixtures.suite.real_weights import without_disputed_blocks

from ..diagnosis.examiner import examine_loading
from ..diagnosis.files.file_parts import failing_part
from ..diagnosis.files.loading import Loading, other_tensor, wrong_shape
from ..errors import ConfigError
from ..models.checkpoints.matrices import expert_of
from ..models.checkpoints.tensors import Checkpoint, FileEntry
from ..running.cases.model import DECODED_SLAB, slabs
from ..running.cases.probes import judge
from ..running.trial.bench import Bench
from ..running.trial.case import PASSED, Case, Cases, Diagnosis, Evidence, Verdict, first_failure
from ..running.trial.role import Role
from ..subjects.base import Question, Refused, SubjectError, Unavailable, Unsupported, Violation, Weight
from . import load_folder

# A loader returns a whole tensor, which the kit must then hold twice.
MAX_LOADED = 1 << 25
_FILE = "file.gguf"  # in a reproduction


def _cases(bench: Bench) -> Cases:
    if isinstance(bench.format, TensorFormat):
        return load_folder.cases(bench, bench.format)
    if bench.format.ggml_type is None:
        raise ConfigError(
            f"{bench.spec.where}.formats: {bench.format.name} has no `ggml_type` in its contract, so no GGUF file can "
            "hold it; check it as a decode subject"
        )
    return Cases([_case(bench, file) for file in loader_files(bench.format, bench.scope)])


def _case(bench: Bench, file: LoaderFile) -> Case:
    tensors = partial(file.tensors, bench.contract)
    return bench.case(
        file.name,
        file.purpose,
        lambda: _check_planned(bench, file, tensors()),
        lambda: file_contents(file, tensors())[:1],
        lambda: Evidence({_FILE: file_contents(file, tensors())[0]}),
        work=math.prod(file.shape),
    )


def _load(bench: Bench, path: Path, name: str = TENSOR_NAME) -> Array:
    return bench.ask(Question({"path": path.absolute(), "tensor_name": name}))["W"]


@contextmanager
def _on_disk(contents: Bytes) -> Iterator[Path]:
    # On Windows a file cannot be removed while the subject still maps it.
    with TemporaryDirectory(prefix="layout-conformance-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "fixture.gguf")
        path.write_bytes(contents.data)
        yield path


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


class LoaderBench(Bench):
    """With each weight in a file or a folder of its own, a loader can be examined as a decoder."""

    @contextmanager
    def asking(self, given: Weight, recycle: bool = False) -> Iterator[Callable[[Call], Arrays]]:
        def ask(_call: Call) -> Arrays:
            found = _load_alone(self, self.weight_of(given.arrays, given.shape))
            if _without_ones(found.shape) != _without_ones(given.shape):
                raise SubjectError(f"returned shape {list(found.shape)}, not {list(given.shape)}")
            return {"W": found.reshape(given.shape)}

        yield ask


def _load_alone(bench: Bench, weight: PackedWeight) -> Array:
    if isinstance(bench.format, TensorFormat):
        return load_folder.load(bench, folder_contents(bench.format, {MODULE: weight}))
    with _on_disk(file_contents(*plain_file(weight, bench.scope.revision))[0]) as path:
        return _load(bench, path)


def _check_planned(bench: Bench, file: LoaderFile, tensors: list[FileTensor]) -> Verdict:
    try:
        return _check_file(bench, file, tensors)
    except (Unavailable, Unsupported):
        raise
    except SubjectError as error:
        if file.kind == "tail" and isinstance(error, Refused):
            return PASSED
        wanted = next(tensor for tensor in tensors if tensor.name == TENSOR_NAME)
        if _fails_on(bench, *plain_file(wanted.weight, bench.scope.revision)):
            raise
        # It can load this tensor, so the adapter works. As a failure, and not an error, an `xfail` can excuse it.
        return Verdict("failed", str(error), examine=partial(_narrow, bench, file, tensors, must_raise=True))


def _fails_on(bench: Bench, file: LoaderFile, tensors: list[FileTensor], must_raise: bool = True) -> bool:
    try:
        return _check_file(bench, file, tensors).outcome != "passed" and not must_raise
    except (Unavailable, Unsupported):
        raise
    except SubjectError:
        return True


def _narrow(bench: Bench, file: LoaderFile, tensors: list[FileTensor], must_raise: bool = False) -> Diagnosis:
    return failing_part(file, tensors, lambda other: _fails_on(bench, other, other.tensors(bench.contract), must_raise))


def _check_file(bench: Bench, file: LoaderFile, tensors: list[FileTensor]) -> Verdict:
    """Write the file, and judge what the subject makes of its tensor TENSOR_NAME."""
    wanted = next(tensor for tensor in tensors if tensor.name == TENSOR_NAME)
    contents, offsets = file_contents(file, tensors)
    with _on_disk(contents) as path:
        found = _load(bench, path)
        if path.is_file() and path.read_bytes() != contents.tobytes():
            raise Violation("changed-by-use", "altered the file that it was loading")
    others = {tensor.name: tensor.weight for tensor in tensors if tensor is not wanted}
    narrow = partial(_narrow, bench, file, tensors)
    loading = Loading(TENSOR_NAME, wanted.shape, others, narrow, contents, offsets[TENSOR_NAME], file.alignment)
    if found.shape != wanted.shape:
        diagnosis = other_tensor(found, loading) or wrong_shape(found.shape, wanted.shape)
        return Verdict("failed", diagnosis=diagnosis, evidence=lambda: Evidence({_FILE: contents, "actual.bin": found}))
    weight = wanted.weight
    trial = bench.compare(matrix_call(weight, file.grade), bench.give(weight), found.reshape(weight.shape))

    def evidence() -> Evidence:
        saved = bench.evidence(trial.call, trial)
        return replace(saved, arrays={**saved.arrays, _FILE: contents})

    return replace(judge(bench, trial, partial(examine_loading, bench, trial, loading)), evidence=evidence)


def _check_tensor(bench: Bench, model: Checkpoint, tensor: FileEntry, every_expert: bool) -> Verdict:
    if _loads_in_place(bench, model, tensor):
        return first_failure(_load_in_place(bench, tensor))
    parts = slabs(bench, tensor, every_expert, decoded=True, least_rows=2)  # to ggml a matrix of one row is a vector
    return first_failure(
        (where, _check_file(bench, *plain_file(without_disputed_blocks(weight, bench.scope), bench.scope.revision)))
        for where, weight in parts
    )


def _loads_in_place(bench: Bench, model: Checkpoint, tensor: FileEntry) -> bool:
    """A right loader may refuse a split model, or a whole file over one tensor that it does not declare."""
    is_ordinary = model.container == "gguf" and len(model.paths) == 1 and model.record is None
    is_declared = all(each.type in bench.spec.formats for each in model.tensors)
    fits = bench.limits.shape(bench.format, tensor.matrix_shape) == tensor.matrix_shape
    return is_ordinary and is_declared and fits and math.prod(tensor.shape) <= MAX_LOADED


def _load_in_place(bench: Bench, tensor: FileEntry) -> Iterator[tuple[str, Verdict]]:
    format = bench.block_format
    _, in_ = tensor.matrix_shape
    found = _load(bench, tensor.path, tensor.name)
    if _without_ones(found.shape) != _without_ones(tensor.shape):
        yield "the whole tensor", Verdict("failed", "has the wrong shape", wrong_shape(found.shape, tensor.shape))
        return
    found = found.reshape(-1, in_)
    step = max(1, DECODED_SLAB // in_)

    loading = Loading(tensor.name, tensor.shape if len(found) <= step else ())
    with tensor.path.open("rb", buffering=0) as file:
        matrix = expert_of(tensor, file, bench.contract.layout(ROW_MAJOR), None)
        for start in range(0, len(found), step):
            part = found[start : start + step]
            data = matrix.read((range(start, start + len(part)), range(in_ // format.elements)))
            real = PackedWeight(format.name, ROW_MAJOR, (len(part), in_), data, contract=bench.contract)
            call = matrix_call(without_disputed_blocks(real, bench.scope), "wide")
            # The loader saw the disputed blocks as they are, so whatever it made of them is right.
            replaced = (call.weight.data != data).reshape(-1, format.bytes).any(axis=1)
            part.reshape(-1, format.elements)[replaced] = call.expected.reshape(-1, format.elements)[replaced]
            trial = bench.compare(call, bench.give(call.weight), part)
            yield (
                f"rows {start} to {start + len(part) - 1}",
                judge(bench, trial, partial(examine_loading, bench, trial, loading)),
            )


ROLE = Role(
    SIGNATURES["load"],
    _cases,
    LoaderBench,
    call_once=lambda bench: _load_alone(bench, bench.standard_weight()),
    check_tensor=_check_tensor,
    takes_vectors=True,
    can_check=lambda format: isinstance(format, TensorFormat) or format.ggml_type is not None,
)

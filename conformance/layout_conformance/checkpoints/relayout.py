"""Write a model with its weights in other layouts."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.contract import Contract

from .gguf_header import gguf_header
from .matrices import File, Progress, copy_matrix, expert_of, pieces
from .opening import open_checkpoint
from .placement import Placement
from .safetensors_header import safetensors_header
from .tensors import Checkpoint, CheckpointError

_HEADERS = {".gguf": gguf_header, ".safetensors": safetensors_header}


def relayout(
    model: Checkpoint,
    placements: Sequence[Placement],
    output: Path,
    contract: Contract,
    *,
    overwrite: bool = False,
    progress: Progress = int,
) -> None:
    """`output` appears whole or not at all."""
    _check_output(model, output, overwrite)
    tensors = [
        replace(each.tensor, recorded_layout=None if each.layout.is_canonical else each.layout.name)
        for each in placements
    ]
    header, offsets, size = _HEADERS[output.suffix.lower()](model, tensors, contract)
    with _then_renamed(output) as partial:
        with partial.open("xb") as file:
            file.truncate(size)
            for placement in placements:
                _write_tensor(placement, file, offsets[placement.tensor.name], contract, progress)
            file.seek(0)
            file.write(header)  # last, so that what a killed run leaves behind is no model
            file.flush()
            os.fsync(file.fileno())
        del header
        try:
            open_checkpoint(partial, contract)
        except ContractError as error:  # the record can take a header past a limit
            raise CheckpointError(output, f"it could not be opened again, so it was not written: {error}") from None


def _check_output(model: Checkpoint, output: Path, overwrite: bool) -> None:
    if output.exists() and any(output.samefile(path) for path in model.paths):
        raise CheckpointError(output, "this is the source, which is never overwritten; give the output another name")
    if output.suffix.lower() not in _HEADERS:
        raise CheckpointError(output, f"the output's name must end in {' or '.join(_HEADERS)}")
    if output.exists() and not (overwrite and output.is_file()):
        raise CheckpointError(output, "it exists; --force replaces it" if output.is_file() else "it is not a file")


@contextmanager
def _then_renamed(output: Path) -> Iterator[Path]:
    partial = output.with_name(f"relayout-{secrets.token_hex(4)}.partial")
    try:
        try:
            yield partial
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(output, f"it was not written: {error.strerror}") from None


def _write_tensor(placement: Placement, file: File, offset: int, contract: Contract, progress: Progress) -> None:
    tensor = placement.tensor
    with tensor.path.open("rb", buffering=0) as source:
        if tensor.layout == placement.layout.name:
            file.seek(offset)
            for piece in pieces(source, tensor.offset, tensor.size):
                progress(file.write(piece))
            return
        for expert in range(tensor.experts):
            before = expert_of(tensor, source, contract.layout(tensor.layout), expert)
            after = expert_of(replace(tensor, offset=offset), file, placement.layout, expert)
            copy_matrix(before, after, progress)

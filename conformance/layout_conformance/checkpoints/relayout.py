"""Write a model with its weights in other layouts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.atomic import replacing
from contract_fixtures.spec.contract import Contract

from .gguf_header import gguf_header
from .matrices import File, Progress, copy_matrix, expert_of, no_progress, pieces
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
    progress: Progress = no_progress,
) -> None:
    """`output` appears whole or not at all."""
    _check_output(model, output, overwrite)
    tensors = [
        replace(each.tensor, recorded_layout=None if each.layout.is_canonical else each.layout.name)
        for each in placements
    ]
    header = _HEADERS[output.suffix.lower()](model, tensors, contract)
    try:
        with replacing(output) as new:
            with new.open("xb") as file:
                file.truncate(header.file_size)
                for placement in placements:
                    _write_tensor(placement, file, header.offsets[placement.tensor.name], contract, progress)
                file.seek(0)
                file.write(header.data)  # last, so that what a killed run leaves behind is no model
                file.flush()
                os.fsync(file.fileno())
            del header
            _check_opens(new, output, contract)
    except OSError as error:
        raise CheckpointError(output, f"it was not written: {error.strerror}") from None


def _check_opens(new: Path, output: Path, contract: Contract) -> None:
    try:
        open_checkpoint(new, contract)
    except ContractError as error:  # the record can take a header past a limit
        raise CheckpointError(output, f"it could not be opened again, so it was not written: {error}") from None


def _check_output(model: Checkpoint, output: Path, overwrite: bool) -> None:
    if output.exists() and any(output.samefile(path) for path in model.paths):
        raise CheckpointError(output, "this is the source, which is never overwritten; give the output another name")
    if output.suffix.lower() not in _HEADERS:
        raise CheckpointError(output, f"the output's name must end in {' or '.join(_HEADERS)}")
    if output.exists() and not (overwrite and output.is_file()):
        raise CheckpointError(output, "it exists; --force replaces it" if output.is_file() else "it is not a file")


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

"""Write a model with its weights in other layouts."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from contract_fixtures import ContractError
from contract_fixtures.atomic import replacing
from contract_fixtures.spec.contract import Contract

from .gguf_flaws import refuse_flaws
from .gguf_header import SPLIT_KEYS, gguf_header
from .matrices import File, Progress, copy_matrix, expert_of, no_progress, pieces
from .opening import open_checkpoint
from .placement import Destination
from .record import RECORD_KEY
from .safetensors_header import safetensors_header
from .tensors import Checkpoint, CheckpointError

_HEADERS = {".gguf": gguf_header, ".safetensors": safetensors_header}
_MAGIC_BYTES = 9  # by which either container is known


def relayout(
    model: Checkpoint,
    placements: Sequence[Destination],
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
        with replacing(output) as new, new.open("xb") as file:
            if (free := shutil.disk_usage(new).free) < header.file_size:
                raise CheckpointError(output, f"it needs {header.file_size:,} bytes, and the disk has {free:,} free")
            file.truncate(header.file_size)
            _write_at_start(file, header.data)
            _check_opens(new, output, model, contract)
            _write_at_start(file, bytes(_MAGIC_BYTES))  # so that what a killed run leaves behind is no model
            for placement in placements:
                _write_tensor(placement, file, header.offsets[placement.tensor.name], contract, progress)
            _write_at_start(file, header.data[:_MAGIC_BYTES])
            os.fsync(file.fileno())
    except OSError as error:
        raise CheckpointError(output, f"it was not written: {error.strerror}") from None


def lost_metadata(model: Checkpoint, output: Path) -> list[str]:
    """The keys that `output` does not get. Neither container's metadata means anything to readers of the other."""
    own = [key for key in (*model.keys, *model.strings) if key not in (RECORD_KEY, *SPLIT_KEYS)]
    return [*([] if output.suffix.lower() == f".{model.container}" else own), *model.later_keys]


def _write_at_start(file: File, data: bytes | bytearray) -> None:
    file.seek(0)
    file.write(data)
    file.flush()


def _check_opens(new: Path, output: Path, model: Checkpoint, contract: Contract) -> None:
    try:
        opened = open_checkpoint(new, contract)
        # A tensor of a disputed type is still all zeros, so its end looks like a gap.
        refuse_flaws(replace(opened, flaws=tuple(flaw for flaw in opened.flaws if flaw.kind != "offset")), model)
    except ContractError as error:  # the record can take a header past a limit
        why = str(error).removeprefix(f"{new}: ")
        raise CheckpointError(output, f"it could not be opened again, so it was not written: {why}") from None


def _check_output(model: Checkpoint, output: Path, overwrite: bool) -> None:
    if output.exists() and any(output.samefile(path) for path in model.paths):
        raise CheckpointError(output, "this is the source, which is never overwritten; give the output another name")
    if output.suffix.lower() not in _HEADERS:
        raise CheckpointError(output, f"the output's name must end in {' or '.join(_HEADERS)}")
    if output.exists() and not (overwrite and output.is_file()):
        raise CheckpointError(output, "it exists; --force replaces it" if output.is_file() else "it is not a file")


def _write_tensor(placement: Destination, file: File, offset: int, contract: Contract, progress: Progress) -> None:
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

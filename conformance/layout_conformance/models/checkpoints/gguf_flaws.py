"""What makes ggml's own reader refuse a GGUF file that the kit can read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from contract_fixtures.arrays import round_up
from contract_fixtures.gguf_writing import ALIGNMENT_KEY, UINT32

from .tensors import Checkpoint, CheckpointError, FileEntry, Flaw

_GGML_NAME_BYTES, _GGML_DIMENSIONS = 63, 4


def key_flaws(path: Path, key: str, value_type: int) -> Iterator[Flaw]:
    if not key:
        yield Flaw(path, "key", "a metadata key is empty")
    if key == ALIGNMENT_KEY and value_type != UINT32:
        yield Flaw(path, "alignment", f"{ALIGNMENT_KEY} is not a uint32")


def tensor_flaws(tensors: Sequence[FileEntry], data_start: int, alignment: int) -> Iterator[Flaw]:
    """Each tensor must begin where the one before it in the header ends, padded to the alignment."""
    expected: int | None = 0
    for tensor in tensors:
        offset, name = tensor.offset - data_start, f"tensor {tensor.name!r}"
        if offset % alignment:
            yield Flaw(tensor.path, "offset", f"{name} is at offset {offset:,}, which is no multiple of {alignment}")
        elif expected not in (None, offset):
            yield Flaw(
                tensor.path, "offset", f"{name} is at offset {offset:,}, not {expected:,}: a gap, or out of order"
            )
        if len(tensor.name.encode()) > _GGML_NAME_BYTES:
            yield Flaw(tensor.path, "name", f"{name} has a name of over {_GGML_NAME_BYTES} bytes", is_limit=True)
        if len(tensor.shape) > _GGML_DIMENSIONS:
            yield Flaw(tensor.path, "axes", f"{name} has over {_GGML_DIMENSIONS} dimensions", is_limit=True)
        expected = None if tensor.unreadable else round_up(offset + tensor.size, alignment)


def refuse_flaws(checkpoint: Checkpoint, source: Checkpoint) -> None:
    """If the source is past one of ggml's limits too, the model is for an engine that has raised it."""
    raised = {flaw.kind for flaw in source.flaws if flaw.is_limit}
    for flaw in checkpoint.flaws:
        if flaw.kind not in raised:
            raise CheckpointError(flaw.path, f"ggml would refuse it: {flaw.message}")

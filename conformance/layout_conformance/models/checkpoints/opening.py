"""Open a checkpoint of one file or several, and refuse one that is not whole."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from contract_fixtures.gguf_writing import MAGIC
from contract_fixtures.spec.contract import Contract

from .gguf_header import SPLIT_KEYS, read_gguf
from .record import RECORD_KEY, apply_record
from .safetensors_header import read_index, read_safetensors
from .tensors import LFS_POINTER, MAX_TENSORS, Checkpoint, CheckpointError, FileEntry

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def open_checkpoint(path: Path, contract: Contract) -> Checkpoint:
    """A GGUF, any file of a split GGUF, a safetensors file, or the index of several. Only headers are read."""
    try:
        _start_of(path)
        if path.suffix.lower() == ".json":
            return _open_index(path, contract)
        first = _open_file(path, contract)
        if first.integers.get("split.count", 1) <= 1:
            return _joined([first], contract)
        joined = _joined(_splits(path, first.integers["split.count"], contract), contract)
    except OSError as error:
        raise CheckpointError(error.filename or path, f"cannot read it: {error.strerror}") from None
    if (claimed := joined.integers.get("split.tensors.count", len(joined.tensors))) != len(joined.tensors):
        raise CheckpointError(path, f"the split model should have {claimed} tensors, and has {len(joined.tensors)}")
    return joined


def open_shards(paths: Iterable[Path], contract: Contract) -> Checkpoint:
    """The safetensors files of one model, which has no index."""
    return _joined((_open_file(path, contract) for path in paths), contract)


def open_model(path: Path, contract: Contract) -> Checkpoint:
    """A checkpoint that says what its tensors are, so that it can be the source of truth."""
    model = open_checkpoint(path, contract)
    if model.container != "gguf" and model.record is None:
        raise CheckpointError(path, "a source must be a GGUF file or the output of `relayout`; this is safetensors")
    if not model.tensors:
        raise CheckpointError(path, "it has no tensors")
    return model


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        raise CheckpointError(path, "it is not a file" if path.exists() else "there is no such file")
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise CheckpointError(path, "it is a Git LFS pointer, not the model; run `git lfs pull`")
    return start


def _open_file(path: Path, contract: Contract) -> Checkpoint:
    start = _start_of(path)
    if start.startswith(MAGIC):
        checkpoint = read_gguf(path, contract)
    elif start[8:9] == b"{":
        checkpoint = read_safetensors(path, contract)
    else:
        seen = f"its magic is {start[:4]!r}, not {MAGIC!r}" if start else "it is empty"
        raise CheckpointError(path, f"it is neither GGUF nor safetensors: {seen}")
    _check_extents(path, checkpoint.tensors)
    return checkpoint


def _open_index(index: Path, contract: Contract) -> Checkpoint:
    listed, own_keys = read_index(index)
    shards = [_open_file(index.parent / name, contract) for name in sorted(set(listed.values()))]
    for shard in shards:
        if shard.container != "safetensors":
            raise CheckpointError(index, f"{shard.paths[0].name} is not a safetensors file")
    joined = _joined(shards, contract)
    found = {tensor.name: tensor.path.name for tensor in joined.tensors}
    for name in listed | found:
        if name not in listed:
            raise CheckpointError(index, f"it does not list the tensor {name!r}, which is in {found[name]}")
        if found.get(name) != listed[name]:
            raise CheckpointError(index, f"it puts {name!r} in {listed[name]}, which has no such tensor")
    return replace(joined, paths=(*joined.paths, index), later_keys=(*joined.later_keys, *own_keys))


def _check_extents(path: Path, tensors: Iterable[FileEntry]) -> None:
    size, in_order = path.stat().st_size, sorted((each for each in tensors if each.size), key=lambda each: each.offset)
    for tensor in in_order:
        if tensor.offset + tensor.size > size:
            raise CheckpointError(
                path,
                f"tensor {tensor.name!r} ends at byte {tensor.offset + tensor.size:,}, past the end of the file's "
                f"{size:,}; the file is cut short or damaged",
            )
    for earlier, later in pairwise(in_order):
        if earlier.offset + earlier.size > later.offset:
            raise CheckpointError(path, f"the tensors {earlier.name!r} and {later.name!r} overlap; the file is damaged")


def _splits(path: Path, count: int, contract: Contract) -> Iterator[Checkpoint]:
    named = _SPLIT_NAME.fullmatch(path.name)
    if named is None or int(named["count"]) != count:
        raise CheckpointError(path, f"it is one of {count} files, so its name must end like -00001-of-{count:05}.gguf")
    for index in range(count):
        shard_path = path.with_name(f"{named['stem']}-{index + 1:05}-of-{count:05}.gguf")
        shard = _open_file(shard_path, contract)
        if (shard.integers.get("split.no"), shard.integers.get("split.count")) != (index, count):
            raise CheckpointError(shard_path, f"its metadata does not say that it is file {index + 1} of {count}")
        yield shard


def _joined(files: Iterable[Checkpoint], contract: Contract) -> Checkpoint:
    """A record may describe the tensors of any file: a tool that splits a model leaves the metadata in the first."""
    shards: list[Checkpoint] = []
    tensors: dict[str, FileEntry] = {}
    for shard in files:
        shards.append(shard)
        for tensor in shard.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(tensor.path, f"there are two tensors named {tensor.name!r}")
        if len(tensors) > MAX_TENSORS:
            raise CheckpointError(shards[0].paths[0], f"it has more than the limit of {MAX_TENSORS:,} tensors")
    first, records = shards[0], {shard.record: shard.paths[0] for shard in shards if shard.record is not None}
    for record, path in records.items():
        tensors = apply_record(record, path, tensors, contract)
    later_keys = {key for shard in shards for key in shard.keys} - {*first.keys, *SPLIT_KEYS, RECORD_KEY}
    later_keys |= {key for shard in shards for key, text in shard.strings.items() if first.strings.get(key) != text}
    return replace(
        first,
        paths=tuple(path for shard in shards for path in shard.paths),
        tensors=tuple(tensors.values()),
        record=next(iter(records), None),
        later_keys=tuple(sorted(later_keys)),
        flaws=tuple(flaw for shard in shards for flaw in shard.flaws),
    )

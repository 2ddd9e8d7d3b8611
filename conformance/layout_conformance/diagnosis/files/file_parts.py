"""Find the part of a file that a loader fails on, by leaving parts out."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gguf

from contract_fixtures.gguf_writing import ARRAY
from contract_fixtures.suite.plans.loader_files import TENSOR_NAME, FileTensor, LoaderFile

from ...running.trial.case import Diagnosis


def failing_part(file: LoaderFile, tensors: list[FileTensor], fails_on: Callable[[LoaderFile], bool]) -> Diagnosis:
    """The loader is known to fail on `file`, and to load its tensor as the only matrix of a plain file."""
    keys = {name: typed for name, typed in file.metadata().items() if not name.startswith("general.")}
    if name := _first_needed(file, list(keys), fails_on):
        message = (
            f"fails on the key `{name}`, of type {_type_text(*keys[name])}, and loads a file of the keys before it"
        )
        return Diagnosis("metadata", message)
    if (file.alignment or file.header_end) and not fails_on(replace(file, alignment=None, header_end=0)):
        alignment = f"`general.alignment` is {file.alignment}" if file.alignment else "the alignment is the default"
        return _unnamed(f"fails when {alignment} and the header needs this padding, and loads the same tensors without")
    others = {tensor.name: tensor for tensor in tensors if tensor.name != TENSOR_NAME}
    if name := _first_needed(file, list(others), fails_on):
        what = f"{others[name].weight.format} {list(others[name].shape)}"
        return _unnamed(f"fails when the file also has the tensor `{name}`, {what}, and loads this one without it")
    return _unnamed(f"fails on a tensor of {list(file.shape)}, and loads the same bytes as a matrix in a plain file")


def _unnamed(message: str) -> Diagnosis:
    return Diagnosis("unknown", message, {"fix": ""})


def _first_needed(file: LoaderFile, names: list[str], fails_on: Callable[[LoaderFile], bool]) -> str | None:
    """The last of the fewest leading `names` with which it still fails. None if it needs none."""

    def fails_with(count: int) -> bool:
        return fails_on(replace(file, left_out=frozenset(names[count:])))

    if not names or fails_with(0):
        return None
    return names[bisect_left(range(len(names)), True, lo=1, key=fails_with) - 1]


def _type_text(type_id: int, value: Any) -> str:
    name = gguf.GGUFValueType(type_id).name
    return f"{name} of {gguf.GGUFValueType(value[0]).name}" if type_id == ARRAY else name

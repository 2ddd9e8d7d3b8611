"""Name the faults that only a loader can have: wrong axes, and bytes from the wrong place in the file."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, permutations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Bytes, spread
from contract_fixtures.formats.blocks import codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure

_REACH = 1 << 12  # bytes searched on either side of the tensor
_SEARCHED_BYTES = 1 << 15
_CANDIDATES = 64
_OFFSETS_AT_ONCE = 256
_CLOSE = 2.0**-5  # of the envelope. Any precision gets this near, and no other bytes do.


@dataclass(frozen=True, eq=False)
class Loading:
    """What a loader was asked for, and what else was in its file or folder."""

    name: str
    shape: tuple[int, ...]  # with all its axes; none if the trial has only some of its rows
    others: Mapping[str, PackedWeight] = field(default_factory=dict)  # by name
    narrow: Callable[[], Diagnosis] | None = None  # finds what fails, if the weight alone is loaded right
    contents: Bytes | None = None  # of a GGUF file
    start: int = 0  # of the tensor in them
    alignment: int | None = None


@dataclass(frozen=True, eq=False)
class LoadFailure(Failure):
    loading: Loading


def loader(failure: Failure) -> list[LoadFailure]:
    return [failure] if isinstance(failure, LoadFailure) else []


def other_tensor(found: Array, loading: Loading) -> Diagnosis | None:
    for name, weight in loading.others.items():
        if found.size == math.prod(weight.shape):
            envelope = spread(tolerance.envelope(weight), weight.shape[1]).reshape(-1)
            if _is_telling(weight.decode()) and _close(found.reshape(-1), weight.decode().reshape(-1), envelope).all():
                return Diagnosis("wrong-tensor", f"returns the tensor `{name}` when asked for `{loading.name}`")
    return None


def neighbour(failure: LoadFailure) -> Diagnosis | None:
    return other_tensor(failure.trial.found, failure.loading)


def other_type(failure: LoadFailure) -> Diagnosis | None:
    """The tensor's bytes, and those after them, are decoded by the type of another tensor."""
    loading = failure.loading
    own = failure.call.weight.format
    found = failure.trial.found.reshape(-1)
    if loading.contents is None:
        return None
    for weight in (each for each in loading.others.values() if each.format != own):
        format = weight.contract.block_format(weight.format)
        data = loading.contents[loading.start :][: found.size // format.elements * format.bytes]
        if _explains(format, found[: 2 * (data.size // format.bytes) * format.elements], data):
            message = f"decodes a {own} tensor as {format.name}, the type of another in the file"
            return Diagnosis("wrong-format", message)
    return None


def wrong_shape(found: tuple[int, ...], shape: tuple[int, ...]) -> Diagnosis:
    seen = f"returns shape {list(found)} for a tensor of {list(shape)}"
    if sorted(found) == sorted(shape):
        how = "that is GGUF's `ne`, not reversed" if found == shape[::-1] else "the axes are in another order"
        return Diagnosis("orientation", f"{seen}: {how}")
    return Diagnosis("unknown", f"{seen}; return the decoded values with all their axes, outermost first")


def other_axes(failure: LoadFailure) -> Diagnosis | None:
    """The shape is right, and the values are those of the file's bytes taken with the axes in another order."""
    trial = failure.trial
    shape = failure.loading.shape
    for order in list(permutations(range(len(shape))))[1:]:
        as_stored = trial.found.reshape(shape).transpose(order).reshape(trial.answer.expected.shape)
        if not tolerance.outside(as_stored, trial.answer.expected, trial.answer.allowed).any():
            if order == (1, 0, 2):
                return Diagnosis("expert-stride", "takes the experts' rows in turn; each expert's rows lie together")
            stored = [shape[axis] for axis in order]
            return Diagnosis("orientation", f"reads a tensor of {list(shape)} as {stored}, then transposes it")
    return None


def other_place(failure: LoadFailure) -> Diagnosis | None:
    """The values are the right decoding of other bytes of the file."""
    trial = failure.trial
    shape = failure.loading.shape
    contents = failure.loading.contents
    start = failure.loading.start
    alignment = failure.loading.alignment
    if contents is None or not trial.found.any():
        return None  # every run of padding would fit
    weight = trial.call.weight
    experts = shape[0] if len(shape) == 3 else 1
    format = weight.contract.block_format(weight.format)
    stride = weight.data.size // experts
    # A read may run past the end of the file, and what it gets there is not known.
    stop = min(start + weight.data.size + _REACH, start + _SEARCHED_BYTES, contents.size)
    unit_bytes = format.size((1, min(format.unit, shape[-1])))
    windows = sliding_window_view(contents, unit_bytes)
    offsets = np.arange(max(0, start - _REACH), stop - unit_bytes + 1)
    places = []
    for expert, values in enumerate(trial.found.reshape(experts, -1)):
        nearest = offsets[np.argsort(np.abs(offsets - start - expert * stride), kind="stable")]
        alike = islice(_openings(format, values, windows, nearest), _CANDIDATES)
        matches = (at for at in alike if _explains(format, values, contents[at : at + stride]))
        if (place := next(matches, None)) is None:
            return None
        places.append(place)
    shifts = [place - start - expert * stride for expert, place in enumerate(places)]
    if len(set(shifts)) > 1:
        message = (
            f"starts the experts at bytes {[place - start for place in places]} of the tensor; each takes {stride}"
        )
        return Diagnosis("expert-stride", message)
    if shifts[0]:
        declared = f"declares an alignment of {alignment}" if alignment else "has the default alignment of 32"
        message = f"reads the tensor from byte {places[0]}, not {start}, of a file that {declared}"
        return Diagnosis("file-offset", message, {"shift": shifts[0]})
    return None


def _openings(format: BlockFormat, values: Array, windows: Bytes, offsets: Array) -> Iterator[int]:
    """Those of the offsets whose window of the file decodes to the first of the values."""
    for first in range(0, len(offsets), _OFFSETS_AT_ONCE):
        some = offsets[first : first + _OFFSETS_AT_ONCE]
        expected, envelope = (each.reshape(len(some), -1) for each in _decoded(format, windows[some].reshape(-1)))
        yield from some[_close(values[: expected.shape[1]], expected, envelope).all(axis=1)].tolist()


def as_decoder(failure: LoadFailure) -> Diagnosis:
    """The loader's fault as a decoder, if it also gets this weight wrong as the only matrix in a plain file."""
    alone = failure.bench.trial(failure.call)
    if not alone.holds:
        return failure.examine(failure.bench, alone)
    if failure.loading.narrow:
        return failure.loading.narrow()
    seen = failure.trial.answer.summary()
    return Diagnosis("unknown", f"loads these bytes right as a file's only matrix, but here {seen}")


def _is_telling(values: Array) -> bool:
    """Padding decodes to zeros, as many faults do, so a quarter of the values must be others."""
    return bool(4 * np.count_nonzero(np.isfinite(values) & (values != 0)) >= values.size)


def _explains(format: BlockFormat, values: Array, data: Bytes) -> bool:
    expected, envelope = _decoded(format, data)
    enough = 2 * expected.size >= values.size and _is_telling(expected)
    return bool(enough and _close(values[: expected.size], expected, envelope).all())


def _decoded(format: BlockFormat, data: Bytes) -> tuple[Array, Array]:
    """The values of the whole blocks in `data`, and the envelope of each, flat."""
    blocks = data[: data.size // format.bytes * format.bytes].reshape(-1, format.bytes).copy()
    envelope = spread(codec.envelope(format, blocks), format.elements)
    return codec.decode(format, blocks).reshape(-1), envelope.reshape(-1)


def _close(found: Array, expected: Array, envelope: Array) -> Array:
    with np.errstate(all="ignore"):
        close: Array = (np.abs(found - expected) <= _CLOSE * envelope) | ~(np.isfinite(found) | np.isfinite(expected))
    return close

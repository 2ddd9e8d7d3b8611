"""Subjects whose arithmetic is right, and that remember, change or accept what they should not."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..subjects.base import Subject, Weight
from ..subjects.python import Function
from ..subjects.spec import SubjectSpec
from .engine import INPUT_BLOCK_MAJOR, QUANTIZED, convert, grid, guard, matmul, multiply, padded, read, sizes
from .specimen import Specimen, calling, in_process

_NATIVE = {"layout": INPUT_BLOCK_MAJOR}
_HONEST: dict[str, Function] = {"convert": convert, "decode": read, "matmul": matmul}
_SLOTS = 64


def _kept(weight: Weight) -> Weight:
    """A copy, which lets go of the caller's buffer."""
    return replace(weight, data=weight.data.copy())


def by_address(weight: Weight) -> Hashable:
    return weight.data.ctypes.data, weight.data.size


def _cached(key: Callable[[Weight], Hashable], spec: SubjectSpec) -> Subject:
    cache: dict[Hashable, Weight] = {}
    return in_process(spec, lambda weight, *x: _HONEST[spec.role](cache.setdefault(key(weight), _kept(weight)), *x))


def _ring_of_slots(spec: SubjectSpec) -> Subject:
    """A handle is a slot's number, and the slots are reused while their handles are still held."""
    slots: dict[int, Weight] = {}
    uploads = count()

    def upload(weight: Weight) -> int:
        slot = next(uploads) % _SLOTS
        slots[slot] = _kept(weight)
        return slot

    return in_process(spec, lambda slot, *x: _HONEST[spec.role](slots[slot], *x), upload)


def _repacks_at_batch_one() -> Function:
    repacked: list[Weight] = []

    def kernel(weight: Weight, x: Array) -> Array:
        if len(x) > 1:
            return matmul(weight, x)
        if not any(weight is each for each in repacked):
            weight.data[:] = convert(weight)
            repacked.append(weight)
        return matmul(replace(weight, layout=INPUT_BLOCK_MAJOR), x)

    return kernel


def _caches_x(spec: SubjectSpec) -> Subject:
    cache: dict[Hashable, Array] = {}
    return in_process(
        spec, lambda values, x: multiply(values, cache.setdefault((x.ctypes.data, x.shape), x.copy())), read
    )


def _keeps_workspace(spec: SubjectSpec) -> Subject:
    sums: dict[Hashable, Array] = {}

    def kernel(values: Array, x: Array) -> Array:
        y = multiply(values, x)
        sums[y.shape] = sums.get(y.shape, 0) + y
        return sums[y.shape]

    return in_process(spec, kernel, read)


def _reuses_buffer(spec: SubjectSpec) -> Subject:
    earlier = np.zeros(1, np.float32)

    def decode(weight: Weight) -> Array:
        nonlocal earlier
        values = read(weight)
        values[:, -1], earlier = np.resize(earlier, len(values)), values.reshape(-1).copy()
        return values

    return in_process(spec, decode)


def _converts_in_place(weight: Weight) -> Bytes:
    weight.data[:] = convert(weight)
    return weight.data


def _scribbles_on_x(weight: Weight, x: Array) -> Array:
    y = matmul(weight, x)
    x *= 127
    return y


def _pads_short_buffers(role: str, weight: Weight, *x: Array) -> Array:
    out, blocks = grid(weight)
    result: Array = _HONEST[role](
        guard(replace(weight, data=padded(weight.data, out * blocks * sizes(weight.format)[1]))), *x
    )
    return result


def _drops_partial_blocks(weight: Weight, x: Array) -> Array:
    in_ = grid(weight)[1] * sizes(weight.format)[0]
    return matmul(guard(replace(weight, shape=(weight.shape[0], in_))), x[:, :in_])


def specimens() -> Iterator[Specimen]:
    stale = partial(Specimen, "stale-weight", declares=_NATIVE, shown_by="stale/")
    unguarded = partial(Specimen, "no-refusal", declares={"guards": True, **_NATIVE})
    for role in _HONEST:
        yield stale("a cache keyed by address and length", role, partial(_cached, by_address))
        yield stale(f"a ring of {_SLOTS} slots", role, _ring_of_slots)
        yield unguarded("pads a short buffer", role, calling(partial(_pads_short_buffers, role)), shown_by="short/")
    yield stale("a cache keyed by the first bytes", "matmul", partial(_cached, lambda w: (w.shape, bytes(w.data[:16]))))
    yield unguarded("drops a partial block", "matmul", calling(_drops_partial_blocks), QUANTIZED, shown_by="ragged/")

    changed = partial(Specimen, "changed-by-use")
    yield changed(
        "batch 1 repacks the caller's bytes", "matmul", lambda spec: in_process(spec, _repacks_at_batch_one())
    )
    yield changed(
        "batch 1 repacks the prepared weight",
        "matmul",
        lambda spec: in_process(spec, _repacks_at_batch_one(), _kept),
        shown_by="reuse/",
    )
    yield changed("converts in place", "convert", calling(_converts_in_place), declares=_NATIVE)
    yield Specimen("altered-input", "scales x in place", "matmul", calling(_scribbles_on_x))
    yield Specimen("stale-activations", "x is cached by address", "matmul", _caches_x)
    yield Specimen("accumulates", "a workspace is cleared only when it is resized", "matmul", _keeps_workspace)
    yield Specimen("unwritten-memory", "a reused buffer's last column is never set", "decode", _reuses_buffer)

"""Faults in how a writer stores blocks. Each is named by a repair that puts the answer right."""

from dataclasses import replace
from itertools import permutations

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array, Bytes, spread
from contract_fixtures.formats.blocks import arranging, codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.blocks.packing import Planes
from contract_fixtures.formats.floats import FLOAT_TYPES
from contract_fixtures.formats.layout import ROW_MAJOR, Layout
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.spec.contract import AnyFormat
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.calls import Call

from ...running.trial.approximation import Approximates
from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.expectations import NoWeight
from ...wrong_layout import declared_text, find_layout
from ..observe.failure import Failure, written
from ..observe.observation import Written

_MOST_FIELDS = 5  # whose every order is tried


def written_blocks(failure: Failure) -> list[Written]:
    """How blocks are stored does not depend on what they hold."""
    return [each for each in written(failure) if not each.answer.grids and not failure.needs_content]


def no_weight(failure: Failure) -> list[Failure]:
    return [failure] if isinstance(failure.trial.answer, NoWeight) else []


def _stored(seen: Written) -> tuple[BlockFormat, Bytes]:
    """The format, and the blocks in canonical order."""
    assert isinstance(seen.format, BlockFormat)
    return seen.format, seen.answer.canonical.data.reshape(-1, seen.format.bytes)


def _other_format(bench: Bench, call: Call, data: Bytes) -> Diagnosis | None:
    own = bench.target.format
    for other in bench.contract.formats.values():
        shape = call.weight.shape
        if other is own or other.codebook or shape[1] % other.elements or other.size(shape) != data.size:
            continue
        weight = PackedWeight(other.name, ROW_MAJOR, shape, data, contract=bench.contract)
        if Approximates(weight, call.expected, bench.scope.revision, call.grade).is_near:
            is_codec = own.is_float and other.size(shape) == own.size(shape)
            return Diagnosis(
                "wrong-float-codec" if is_codec else "wrong-format", f"writes {other.name}, not {own.name}"
            )
    return None


def other_size(failure: Failure) -> Diagnosis:
    """For an answer that is no weight of its format."""
    reason = failure.trial.answer.summary()
    if isinstance(failure.bench.target.format, TensorFormat):
        return Diagnosis("wrong-tensors", reason)
    return _other_format(failure.bench, failure.call, failure.trial.found) or Diagnosis("unknown", reason)


def other_format(seen: Written) -> Diagnosis | None:
    return _other_format(seen.bench, seen.trial.call, seen.answer.written.data)


def other_layout(seen: Written) -> Diagnosis | None:
    format, _ = _stored(seen)
    shape = seen.weight.shape
    declared = seen.bench.target.layout

    def fits(layout: Layout) -> bool:
        data = arranging.restore(format, layout, shape, seen.answer.written.data)
        return seen.is_repaired_by(codec.decode(format, data.reshape(-1, format.bytes)))

    real = find_layout(seen.bench.contract, format, shape[0], declared, fits)
    if real is None:
        return None
    message = f"writes the blocks in {real.text}, and not in {declared_text(declared, format, real)}"
    return Diagnosis("wrong-layout", message, {"layout": real.names[0]} if real.names else {})


def field_order(seen: Written) -> Diagnosis | None:
    format, blocks = _stored(seen)
    for order in list(permutations(format.fields))[1:] if len(format.fields) <= _MOST_FIELDS else ():
        repaired = np.empty_like(blocks)
        start = 0
        for field in order:
            field.of(repaired)[...] = blocks[:, start : start + field.bytes]
            start += field.bytes
        if seen.is_repaired_by(codec.decode(format, repaired)):
            names = ", ".join(field.name for field in order)
            return Diagnosis("field-offset", f"writes a block's fields in the order {names}")
    return None


def bf16_scales(seen: Written) -> Diagnosis | None:
    format, blocks = _stored(seen)
    if not format.codes or format.scale.type.name != "f16":
        return None
    bf16 = FLOAT_TYPES["bf16"]
    scale_only = replace(format, scale=replace(format.scale, type=bf16))
    both = replace(scale_only, min=format.min and replace(format.min, type=bf16))
    # bf16's own rounding may cost another step.
    if any(seen.is_repaired_by(codec.decode(each, blocks), slack=2) for each in (scale_only, both)):
        return Diagnosis("wrong-float-codec", "writes its scales as bf16, not fp16")
    return None


def low_codes(format: AnyFormat) -> int | None:
    """How many codes the low plane has, if a format keeps high bits apart from it."""
    packing = format.codes.packing if isinstance(format, BlockFormat) and format.codes else None
    return 1 << packing.planes[0].width if isinstance(packing, Planes) and len(packing.planes) > 1 else None


def high_bits(seen: Written) -> Diagnosis | None:
    format, _ = _stored(seen)
    low = low_codes(format)
    terms = seen.terms
    if low is None or format.codes is None or terms.codes is None:
        return None
    codes = [terms.codes.astype(np.intp) % low + high for high in range(0, format.codes.packing.limit, low)]
    choices = terms.multipliers * format.codes.meanings[codes] + terms.offsets
    best = np.take_along_axis(choices, np.abs(choices - seen.expected).argmin(axis=0)[None], axis=0)
    if seen.is_repaired_by(best):
        return Diagnosis("high-bits", "writes the right low bits of each code, and wrong high bits")
    return None


def sub_scales(seen: Written) -> Diagnosis | None:
    """The codes are right under the best scale and min for each sub-block, and not under those for each block."""
    format, blocks = _stored(seen)
    if format.sub_scales is None:
        return None
    values = seen.terms.values.reshape(len(blocks), -1)
    subs = np.split(format.sub_scales.read(blocks), 2 if format.sub_scales.with_mins else 1, axis=1)
    scales = spread(subs[0].astype(float), format.elements)
    mins = spread(subs[-1].astype(float), format.elements)

    def refitted(terms: list[Array], run: int) -> Array:
        design = np.stack(terms, axis=-1).reshape(-1, run, len(terms))
        return np.asarray(design @ (np.linalg.pinv(design) @ seen.expected.reshape(-1, run, 1)))

    # The last term takes up a wrong bias in the codes. A near miss is doubt enough.
    by_block = refitted([scales * values, mins, scales], format.elements).reshape(seen.expected.shape)
    if not tolerance.outside(by_block, seen.expected, 2 * seen.allowed).any():
        return None
    if seen.is_repaired_by(refitted([values, np.ones_like(values)] if format.min else [values], seen.terms.run)):
        return Diagnosis("sub-scales", "writes the right codes under wrong sub-scales")
    return None

"""Faults in how a quantizer stores its numbers. A name needs a repair that puts two of its outputs right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import numpy as np

from contract_fixtures.arrays import Array, spread
from contract_fixtures.formats.blocks import arranging, codec
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.blocks.packing import Planes
from contract_fixtures.formats.blocks.parts import Integers
from contract_fixtures.formats.field import Field
from contract_fixtures.formats.floats import FLOAT_TYPES
from contract_fixtures.formats.layout import ROW_MAJOR, Layout
from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ...running.trial.expectations import DecodesTo
from ...wrong_layout import find_layout

_MOST_FIELDS = 5


@dataclass(frozen=True)
class _Suspect:
    fault: str
    message: str
    repaired_by: Callable[[DecodesTo], bool]
    layout: str | None = None


def repaired_fault(contract: Contract, failed: DecodesTo, sample: DecodesTo) -> Diagnosis | None:
    for suspect in _suspects(contract, failed, sample):
        if suspect.repaired_by(failed) and suspect.repaired_by(sample):
            return Diagnosis(suspect.fault, suspect.message, {"layout": suspect.layout} if suspect.layout else {})
    return None


def _suspects(contract: Contract, failed: DecodesTo, sample: DecodesTo) -> Iterator[_Suspect]:
    """Those with the fewest free choices come first."""
    format = sample.format
    others = [other for other in contract.formats.values() if other is not format and not other.codebook]
    for other in others:
        fault = "wrong-float-codec" if format.is_float and other.bytes == format.bytes else "wrong-format"
        yield _Suspect(fault, f"writes {other.name}, not {format.name}", partial(_in_format, other))
    if not (failed.is_whole and sample.is_whole):
        return
    real = find_layout(
        contract, format, len(sample.values), contract.layout(ROW_MAJOR), lambda layout: _in_layout(layout, sample)
    )
    if real:
        message = f"writes the blocks in {real.text}; a quantizer's output is ROW_MAJOR"
        yield _Suspect("wrong-layout", message, partial(_in_layout, contract.layout(real.names[0])), real.names[0])
    for order in list(permutations(format.fields))[1:] if len(format.fields) <= _MOST_FIELDS else ():
        message = f"writes a block's fields in the order {', '.join(field.name for field in order)}"
        yield _Suspect("field-offset", message, partial(_in_field_order, order))
    if format.codes and format.scale.type.name == "f16":
        yield _Suspect("wrong-float-codec", "writes its scales as bf16, not fp16", _with_bf16_scales)
    factor = float(np.sum(sample.decoded * sample.values, dtype=float) / np.sum(sample.values**2, dtype=float))
    if abs(factor - 1) > 0.01 and factor:
        message = f"writes values that are all about {factor:.3g} times the input"
        yield _Suspect("constant-factor", message, lambda e: _fits(e, e.decoded / factor))
    if format.codes is None:
        return
    yield _Suspect("scale-sign", "writes a scale, sub-scale or min with the wrong sign", _with_other_signs)
    yield from _code_suspects(format.codes, sample)
    if format.sub_scales and not _with_refitted(sample, whole_blocks=True):
        yield _Suspect("sub-scales", "writes the right codes under wrong sub-scales", _with_refitted)


def _fits(answer: DecodesTo, decoded: Array, slack: float = 1) -> bool:
    return not tolerance.outside(decoded.reshape(answer.values.shape), answer.values, slack * answer.allowed).any()


def _in_format(format: BlockFormat, answer: DecodesTo) -> bool:
    return DecodesTo(format, answer.values, answer.data, answer.revision).is_near


def _in_layout(layout: Layout, answer: DecodesTo) -> bool:
    out, in_ = answer.values.shape
    if not layout.holds(answer.format, out):
        return False
    return replace(answer, data=arranging.restore(answer.format, layout, (out, in_), answer.data)).is_near


def _in_field_order(order: tuple[Field, ...], answer: DecodesTo) -> bool:
    blocks, start = np.empty_like(answer.blocks), 0
    for field in order:
        field.of(blocks)[...] = answer.blocks[:, start : start + field.bytes]
        start += field.bytes
    return _fits(answer, codec.decode(answer.format, blocks))


def _with_bf16_scales(answer: DecodesTo) -> bool:
    format, bf16 = answer.format, FLOAT_TYPES["bf16"]
    scale_only = replace(format, scale=replace(format.scale, type=bf16))
    both = replace(scale_only, min=format.min and replace(format.min, type=bf16))
    # bf16's own rounding may cost another step.
    return any(_fits(answer, codec.decode(each, answer.blocks), slack=2) for each in (scale_only, both))


def terms_of(answer: DecodesTo) -> tuple[Array, Array, Array]:
    """The multiplier, the code's value and the offset of every element, each `[blocks, elements]`."""
    multipliers, values, offsets = codec.terms(answer.format, answer.blocks)
    offsets = np.zeros_like(multipliers) if offsets is None else offsets
    return spread(multipliers, values.shape[1]), values, spread(offsets, values.shape[1])


def _with_other_signs(answer: DecodesTo) -> bool:
    multipliers, values, offsets = terms_of(answer)
    runs = codec.terms(answer.format, answer.blocks[:1]).multipliers.size * len(values)
    wanted, allowed = answer.values.reshape(values.shape), answer.allowed.reshape(values.shape)
    signed = (a * multipliers * values + b * offsets for a in (1, -1) for b in (1, -1))
    wrong = [tolerance.outside(each, wanted, allowed).reshape(runs, -1).any(axis=1) for each in signed]
    return not np.all(wrong, axis=0).any()


def _code_suspects(codes: Integers, sample: DecodesTo) -> Iterator[_Suspect]:
    limit = codes.packing.limit
    planes = codes.packing.planes if isinstance(codes.packing, Planes) else ()
    low = 1 << planes[0].width if planes else limit

    def read(answer: DecodesTo) -> Array:
        return codes.packing.read(answer.blocks).astype(np.intp)

    def decoded_with(answer: DecodesTo, others: Array) -> Array:
        multipliers, _, offsets = terms_of(answer)
        decoded: Array = multipliers * codes.meanings[others] + offsets
        return decoded.reshape(answer.values.shape)

    def with_moved(modulus: int, answer: DecodesTo) -> bool:
        found = read(answer)
        return _fits(answer, decoded_with(answer, found - found % modulus + found[:, places] % modulus))

    def with_best_high_bits(answer: DecodesTo) -> bool:
        choices = np.array([decoded_with(answer, read(answer) % low + high) for high in range(0, limit, low)])
        return bool((np.abs(choices - answer.values).min(axis=0) <= answer.allowed).all())

    # For each element, the place whose low bits most often equal those of the code that the element should have.
    multipliers, _, offsets = terms_of(sample)
    ideal = (sample.values.reshape(multipliers.shape) - offsets) / multipliers
    wanted = np.abs(ideal[..., None] - codes.meanings).argmin(axis=-1) % low
    found = read(sample) % low
    agreements = [(wanted == code).T.astype(np.float32) @ (found == code) for code in range(low)]
    places = np.sum(agreements, axis=0).argmax(axis=1)
    moved = np.flatnonzero(places != np.arange(len(places)))
    if moved.size and len(set(places)) == len(places):
        message = f"stores the code of element {moved[0]} in the place of element {places[moved[0]]}, and so on"
        for modulus in (limit, low):  # whole codes, or their low plane alone
            yield _Suspect("code-order", message, partial(with_moved, modulus))
    if len(planes) > 1:
        yield _Suspect("high-bits", "writes the right low bits of each code, and wrong high bits", with_best_high_bits)


def _with_refitted(answer: DecodesTo, whole_blocks: bool = False) -> bool:
    """Whether the codes are right under the best scale and min for each sub-block, or just for each block."""
    format = answer.format
    assert format.sub_scales is not None
    multipliers, values, _ = codec.terms(format, answer.blocks)
    columns = [values, np.ones_like(values)]
    if whole_blocks:  # keep the sub-scales; the last column takes up a wrong bias in the codes
        subs = np.split(format.sub_scales.read(answer.blocks), 2 if format.sub_scales.with_mins else 1, axis=1)
        scales, mins = (spread(each.astype(float), format.elements) for each in (subs[0], subs[-1]))
        columns = [scales * values, mins, scales]
    elif format.min is None:
        columns = [values]
    design = np.stack(columns, axis=-1).astype(float)
    design = design.reshape(len(values) if whole_blocks else multipliers.size, -1, len(columns))
    fitted = design @ (np.linalg.pinv(design) @ answer.values.reshape(len(design), -1, 1))
    return _fits(answer, fitted, slack=2 if whole_blocks else 1)  # a near miss there is doubt enough

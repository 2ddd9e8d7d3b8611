"""Zero points that have the wrong value, or end up in the wrong place."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Array, Arrays

from .specimen import Specimen
from .tensor_conventions import MARLIN_SCALES, PLAIN, Conventions, reordered, split_lines
from .tensor_engine import Engine
from .tensor_parts import AWQ, CT, CT_ZP, MARLIN, MLX, NBITS, NBITS_ZP, V1, V1_3_BITS, V2, V2_ACT, FormatTraits, Parts
from .tensor_roles import Variant
from .tensor_rounding import Divide, fit
from .tensor_values import zero_values


def _all_zero(parts: Parts) -> Array:
    return np.zeros(parts.scales.shape, np.float32)


def _not_read(parts: Parts) -> Array:
    return np.full(parts.scales.shape, parts.dialect.middle_code, np.float32)


def _lifted(parts: Parts) -> Parts:
    return replace(parts, zeros=np.maximum(zero_values(parts), 1).astype(np.int32))


def _fitted_as_v2(values: Array, dialect: FormatTraits, divide: Divide) -> Parts:
    return replace(fit(values, replace(dialect, family="GPTQ_V2"), divide), dialect=dialect)


def _as_floats(lines: Array, _bits: int, count: int) -> Array:
    """An fp16 for each zero point, from a buffer that zeros follow."""
    data = np.zeros(2 * len(lines) * count, np.uint8)
    data[: lines.size] = lines.reshape(-1)
    return data.view(np.float16).reshape(len(lines), count)


def _signed(parts: Parts) -> Array:
    zeros = zero_values(parts)
    return np.where(zeros < 8, zeros, zeros - 16)


def _high_nibble_first(lines: Array, bits: int, count: int) -> Array:
    return reordered(split_lines(lines, bits, 2 * lines[0].nbytes), (1, 0))[:, :count]


def _not_transposed(parts: Parts) -> Array:
    zeros = zero_values(parts)
    return zeros.T.reshape(zeros.shape)


def _with_biases_negated(tensors: Arrays) -> Arrays:
    return {**tensors, "biases": -tensors["biases"]}


def _values() -> Iterator[Specimen]:
    as_v1, as_v2 = Conventions(v2_offset=1), Conventions(v1_offset=0)
    variant = Variant("zero-point", "v1's +1 is applied to v2", Engine(reads=as_v1))
    yield from variant.readers(V2, V2_ACT)
    yield variant.mover(V2, layout=MARLIN)
    yield variant.translator(V2, to=AWQ)
    variant = Variant("zero-point", "v1's +1 is left out", Engine(reads=as_v2))
    yield from variant.readers(V1, V1_3_BITS)
    yield variant.mover(V1, layout=MARLIN)
    yield variant.translator(V1, to=V2)
    variant = Variant("zero-point", "v1 is written as v2", Engine(writes=as_v2))
    yield variant.quantizer(V1, V1_3_BITS)
    yield variant.translator(AWQ, to=V1)
    variant = Variant("zero-point", "v2 is written as v1", Engine(writes=as_v1))
    yield variant.quantizer(V2)
    yield variant.translator(AWQ, to=V2)

    variant = Variant("zero-point", "an absent one is taken as 0", Engine(zeros=_all_zero))
    yield from variant.readers(CT, NBITS)
    yield variant.translator(CT, to=V2)
    variant = Variant("zero-point", "0 is lifted to 1 on reading", Engine(after_unpacking=_lifted))
    yield from variant.readers(V2, AWQ)
    yield variant.mover(AWQ, layout=MARLIN)
    variant = Variant("zero-point", "0 is lifted to 1 on writing", Engine(before_packing=_lifted), "out-of-range")
    yield variant.translator(AWQ, V2, to=V1)
    engine = Engine(fit=_fitted_as_v2, before_packing=_lifted)
    yield Variant("zero-point", "0 is lifted to 1 after the codes are made", engine).quantizer(V1)
    engine = Engine(reads=Conventions(split_zeros=_as_floats))
    yield from Variant("zero-point", "packed ones are read as floats", engine).readers(NBITS_ZP)
    yield from Variant("zero-point", "stored ones are ignored", Engine(zeros=_not_read)).readers(V1, CT_ZP, NBITS_ZP)
    yield from Variant("zero-point", "read as signed nibbles", Engine(zeros=_signed)).readers(CT_ZP)

    variant = Variant("wrong-offset", "biases have the wrong sign", Engine(after_packing=_with_biases_negated))
    yield variant.translator("Q4_0", to=MLX)
    yield variant.quantizer(MLX)


def _orders() -> Iterator[Specimen]:
    name, how = "Marlin's are permuted but not interleaved", Conventions(marlin_zeros=MARLIN_SCALES)
    yield Variant("zero-order", name, Engine(writes=how)).mover(AWQ, V2, CT_ZP, layout=MARLIN)
    yield from Variant("zero-order", name, Engine(reads=how)).readers(AWQ, layout=MARLIN)
    name, how = "AWQ's alone are in plain order", Conventions(awq_zeros=PLAIN)
    variant = Variant("zero-order", name, Engine(reads=how))
    yield from variant.readers(AWQ)
    yield variant.translator(AWQ, to=V2)
    yield variant.mover(AWQ, layout=MARLIN)
    yield Variant("zero-order", name, Engine(writes=how)).quantizer(AWQ)
    engine = Engine(reads=Conventions(split_zeros=_high_nibble_first))
    yield from Variant("zero-order", "the high nibble is read first", engine).readers(NBITS_ZP)
    yield from Variant("zero-order", "their grid is not transposed", Engine(zeros=_not_transposed)).readers(CT_ZP)


def specimens() -> Iterator[Specimen]:
    yield from _values()
    yield from _orders()

"""Which values of a weight another format can hold exactly, and so what a converter between the two is held to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...arrays import Array
from ...fixtures import fixture
from ...formats.anatomy import Terms
from ...formats.blocks.format import BlockFormat
from ...formats.floats import FloatType
from ...formats.tensors.format import TensorFormat
from ...formats.tensors.operands import BIAS, CODE, OUTER_OFFSET, SCALE, ZERO
from ...spec.contract import AnyFormat, Contract
from ...weight import PackedWeight
from ..large import own_shapes
from ..plan import edge_shapes, plan
from ..probes import KINDS, Probe
from ..scope import Limits, Scope
from ..steps import Grouping, grouping

# The contents that a quantizer can be held to. It need not keep the scales of the others.
_ORDINARY_CONTENTS = ("wide", "narrow")
_LARGEST_JUDGED = 1 << 21  # elements, for a conversion that is not exact
REQUANTIZING_SINCE = 3  # the revision from which such a conversion also gets a quantizer's cases


@dataclass(frozen=True, eq=False)
class Conversion:
    source: AnyFormat
    target: AnyFormat
    contract: Contract

    @property
    def limits(self) -> Limits:
        return Limits(self.target.rows_multiple, self.target.elements)

    @cached_property
    def is_exact(self) -> bool:
        """Whether it can lose nothing but to the ends of the target's ranges, such as GPTQ v1's for a zero point."""
        rows, unit = math.lcm(self.source.standard_rows, self.target.standard_rows), self.source.unit
        shape = self.limits.shape(self.source, (rows, 3 * math.lcm(unit, self.target.unit)))
        weight = fixture(self.source.name, shape, contract=self.contract).canonical
        return bool(self.held_exactly(weight, in_any_range=True).all())

    def probes(self, scope: Scope) -> list[Probe]:
        probes = list(plan(self.source, scope, multiplies=False).probes)
        for shape in edge_shapes(self.target, replace(scope, limits=scope.limits & _limits_of(self.source))):
            probes.append(Probe("edge", self.source.name, shape))
        if not self.is_exact:
            probes = [each for each in probes if KINDS[each.kind].content in _ORDINARY_CONTENTS]
            own = own_shapes(self.source, scope)
            probes = [
                each for each in probes if math.prod(each.shape) <= _LARGEST_JUDGED or each.shape in own
            ] or probes
        return scope.select(probes)

    def held_exactly(self, weight: PackedWeight, *, in_any_range: bool = False) -> Array:
        """Bool `[out, in]`, for a canonical weight: whether the target can keep each element's whole group."""
        source, target = self.source, self.target
        if target.name == source.name:
            return np.ones(weight.shape, bool)
        if target.is_float:
            return _is_number_of(target.scale_type, weight.decode().astype(np.float64), in_any_range)
        ladder = _source_ladder(source)
        if ladder is None or not _has_free_scales(target):
            return np.zeros(weight.shape, bool)
        index = weight.arrays[source.group_index] if isinstance(source, TensorFormat) and source.group_index else None
        same_groups = (
            isinstance(source, TensorFormat) and isinstance(target, TensorFormat) and source.group == target.group
        )
        offered = grouping(target, weight.shape, index if same_groups else None)
        with np.errstate(all="ignore"):
            return _held(target, offered, ladder, source.terms(weight.arrays, weight.shape), in_any_range)

    def within_range(self, weight: PackedWeight) -> PackedWeight:
        """The weight, with one good group's scale and zero point in each group that the target cannot keep."""
        held, format = self.held_exactly(weight), self.source
        if held.all() or not held.any():
            return weight
        if isinstance(format, BlockFormat):
            blocks, good = weight.data.reshape(-1, format.bytes).copy(), held.reshape(-1, format.elements).all(axis=1)
            blocks[~good] = np.resize(blocks[good], (np.count_nonzero(~good), format.bytes))
            return PackedWeight(weight.format, weight.layout, weight.shape, blocks, contract=weight.contract)
        grids = format.unpack(weight.arrays, weight.shape)
        entries, changed = grids.entries(SCALE), {}
        for name in (each for each in (ZERO, SCALE, BIAS) if each in format.storage(weight.shape).placements):
            changed[name] = grids[name].copy()
            changed[name].flat[np.unique(entries[~held])] = grids[name].flat[entries[held][0]]
        arrays = format.pack(grids.with_patterns(changed))
        return PackedWeight(weight.format, weight.layout, weight.shape, arrays, contract=weight.contract)


def _limits_of(format: AnyFormat) -> Limits:
    return Limits(format.rows_multiple, format.elements)


def _source_ladder(format: AnyFormat) -> Array | None:
    """Every value that its codes can have."""
    if isinstance(format, TensorFormat):
        return format.operands[CODE].ladder
    return np.unique(format.codes.meanings[format.codes.allowed]).astype(np.float64) if format.codes else None


def _has_free_scales(format: AnyFormat) -> bool:
    """Whether each group's scale is a float of its own. An outer scale can be 1."""
    if isinstance(format, BlockFormat):
        return format.codes is not None and format.sub_scales is None
    return OUTER_OFFSET not in format.operands


def _is_number_of(kind: FloatType, numbers: Array, in_any_range: bool) -> Array:
    mantissas, exponents = np.frexp(np.abs(numbers))
    bits = kind.mantissa_bits + 1
    if in_any_range:
        return np.asarray(np.ldexp(mantissas, bits) % 1 == 0)
    lowest = kind.exponents[0] + 1
    is_fine = np.ldexp(mantissas, bits - np.maximum(lowest - exponents, 0)) % 1 == 0
    is_in_range = (exponents <= kind.exponents.stop) & ((exponents >= lowest) | kind.has_subnormals)
    if kind.bytes == 1 and kind.mantissa_bits:  # whose last pattern is NaN
        is_in_range &= np.abs(numbers) < (2 - 2.0**-kind.mantissa_bits) * 2.0 ** kind.exponents[-1]
    return np.asarray(is_fine & is_in_range & ((numbers != 0) | bool(kind.mantissa_bits)))


def _held(target: AnyFormat, offered: Grouping, ladder: Array, terms: Terms, in_any_range: bool) -> Array:
    """The codes carry over, times a power of two and plus a shift. Scale and offset must make up for that."""
    groups = offered.groups.reshape(-1)
    member = np.empty(groups.max() + 1, np.intp)
    member[groups] = np.arange(len(groups))
    multipliers, offsets = (each.reshape(-1)[member] for each in (terms.multipliers, terms.offsets))
    differs = (terms.multipliers != multipliers[offered.groups]) | (terms.offsets != offsets[offered.groups])
    factor = target.scale.factor if isinstance(target, BlockFormat) else 1.0
    held = np.zeros(len(member), bool)
    for gain in (1.0, 2.0, 0.5):  # ggml doubles the table of FP4
        scales = multipliers / gain
        fits = _is_number_of(target.scale_type, scales / factor, in_any_range) & (
            target.scale_type.signed | (scales >= 0)
        )
        shifts = offered.ladder - gain * ladder[0]
        shifts = shifts[np.isin(gain * ladder + shifts[:, None], offered.ladder).all(axis=1)]
        if len(shifts):
            held |= fits & _offsets_fit(target, offered, scales, offsets, shifts, in_any_range)
    held[groups[differs.reshape(-1)]] = False
    return np.asarray(held[offered.groups])


def _offsets_fit(
    target: AnyFormat, offered: Grouping, scales: Array, offsets: Array, shifts: Array, in_any_range: bool
) -> Array:
    """Of each group, with its codes shifted by one of `shifts`."""
    steps = np.where(offsets == 0, 0, offsets / scales)
    if not offered.has_offset:
        return np.isin(steps, shifts)
    if isinstance(target, TensorFormat) and BIAS not in target.operands:
        zeros = target.operands[ZERO].ladder
        if in_any_range:
            zeros = np.union1d(zeros, offered.ladder)
        return np.isin(-steps, np.subtract.outer(zeros, shifts))
    kind = target.operands[BIAS].float_type if isinstance(target, TensorFormat) else target.scale_type
    return _is_number_of(kind, offsets - scales * shifts[0], in_any_range)

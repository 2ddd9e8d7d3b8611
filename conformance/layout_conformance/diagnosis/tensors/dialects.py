"""Which other format, layout or order the same tensors would be right for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Array, Arrays, Shape
from contract_fixtures.formats.layout import Layout
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import BIAS, CODE, OUTER_DIVISOR, OUTER_SCALE, SCALE, ZERO
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.families import Choice

from ...running.trial.case import Diagnosis
from ..observe.observation import Observation


@dataclass(frozen=True, eq=False)
class Dialect:
    """Another way to take a weight's tensors."""

    fault: str
    contrast: str  # to follow "reads" or "writes"
    grids: Grids
    details: dict[str, str]

    @property
    def is_near(self) -> bool:
        """Or it is another family that happens to fit, and a measurement says more."""
        return self.fault != "wrong-format"


def dialects(
    format: TensorFormat, layout: Layout, arrays: Arrays, shape: Shape, contract: Contract
) -> Iterator[Dialect]:
    """Those that have the same operands, in tensors that are large enough."""
    own = format.in_layout(layout)
    for other_layout in contract.tensor_layouts.values():
        if other_layout is not layout and other_layout.holds(format):
            contrast = f"{format.name} in {other_layout.name}, not {layout.name}"
            if grids := _taken_for(own, format.in_layout(other_layout), arrays, shape):
                yield Dialect("wrong-layout", contrast, grids, {"layout": other_layout.name})
    for other in _relatives(format, contract):
        if layout.holds(other) and (grids := _taken_for(own, other.in_layout(layout), arrays, shape)):
            fault, contrast = _difference(format, other)
            yield Dialect(fault, contrast, grids, {"format": other.name})


def _relatives(format: TensorFormat, contract: Contract) -> Iterator[TensorFormat]:
    """Of the same bits and group size, its own family first."""
    chosen = contract.families[format.family].choice_of(format.name)
    wanted = {"B": format.params["bits"], "G": format.group or "CHANNEL", "R": format.operands[SCALE].per[0]}
    found = []
    for family in contract.families.values():
        values = tuple(wanted[letter] for letter in family.parameters)
        suffix = chosen.float_suffix if family.takes_any_float else Choice(()).float_suffix
        found += [family.make(replace(each, float_suffix=suffix)) for each in family.choices() if each.values == values]
    own = (format.params, BIAS in format.operands, ZERO in format.operands)
    alike = (
        each
        for each in found
        if each is not format and (each.params, BIAS in each.operands, ZERO in each.operands) == own
    )
    yield from sorted(alike, key=lambda other: -len(_names(other) & _names(format)) - _same_options(format, other))


def _names(format: TensorFormat) -> set[str]:
    return {rule.name for rule in format.rules}


def _same_options(format: TensorFormat, other: TensorFormat) -> bool:
    return format.name.removeprefix(format.family) == other.name.removeprefix(other.family)


def _taken_for(own: TensorFormat, other: TensorFormat, arrays: Arrays, shape: Shape) -> Grids | None:
    """Each operand of `other` is read from the first bytes of the tensor that holds it in `own`."""
    tensors = {name: operand.place.tensor for name, operand in own.operands.items() if operand.place}
    tensors.setdefault(OUTER_SCALE, tensors.get(OUTER_DIVISOR, ""))
    tensors.setdefault(OUTER_DIVISOR, tensors[OUTER_SCALE])
    with suppress(ContractError):
        storage = other.storage(other.checked_shape(shape))
        taken = {**storage.known, **{name: arrays[name] for name in {own.group_index} & {other.group_index} if name}}
        for name, placement in storage.placements.items():
            tensor = placement.tensor
            source = arrays.get(tensors.get(name, ""))
            if source is None or source.nbytes < tensor.bytes or other.operands[name].always is not None:
                return None
            data = np.ascontiguousarray(source).reshape(-1).view(np.uint8)[: tensor.bytes]
            taken[tensor.name] = data.view(tensor.numpy_dtype).reshape(tensor.shape)
        return other.unpack(taken, shape)
    return None


def _difference(format: TensorFormat, other: TensorFormat) -> tuple[str, str]:
    """The fault, if the two differ in one respect, and the words for both."""
    own_words = format.title.split()
    other_words = other.title.split()
    if own_words == other_words:
        contrast = f"{other.name}, not {format.name}"
    else:
        contrast = f"{other.title}, not {own_words[-1] if own_words[:-1] == other_words[:-1] else format.title}"
    zeros = [each.operands.get(ZERO) for each in (format, other)]
    differences = {
        "zero-point": len({zero and (zero.add, zero.place is None) for zero in zeros}) > 1,
        "group-index": format.group_index != other.group_index,
        "global-scale": (OUTER_DIVISOR in format.operands) != (OUTER_DIVISOR in other.operands)
        or (OUTER_SCALE in format.operands) != (OUTER_SCALE in other.operands),
        "codebook": format.operands[CODE].table != other.operands[CODE].table,
        "wrong-format": _orders(format) != _orders(other),
    }
    faults = [fault for fault, differs in differences.items() if differs]
    return faults[0] if len(faults) == 1 else "wrong-format", contrast


def _orders(format: TensorFormat) -> object:
    code = format.operands[CODE]
    return code.kind, code.place and (code.place.orders, code.place.transposed)


def find_dialect(candidates: Iterator[Dialect], fits: Callable[[Grids], bool]) -> Dialect | None:
    return next((each for each in candidates if fits(each.grids)), None)


def dialect_read(read: Observation) -> Dialect | None:
    """The one that a reader's wrong answer is right for, or that a converter wrote."""
    bench = read.bench
    shape = read.weight.shape
    assert isinstance(bench.format, TensorFormat)
    arrays = bench.target.weight(read.trial.found, shape).arrays if bench.writes_layout else read.trial.given.arrays

    def fits(grids: Grids) -> bool:
        values: Array = grids.decode()
        if bench.writes_layout:
            return np.array_equal(values, read.weight.decode())
        sizes = np.repeat(grids.envelope(), shape[1] // grids.envelope().shape[1], axis=1)
        return read.is_matrix(values, read.rounding * sizes.astype(np.float64) + read.floor)

    return find_dialect(
        dialects(bench.format, bench.contract.layout(bench.layout), arrays, shape, bench.contract), fits
    )


def as_diagnosis(dialect: Dialect, verb: str) -> Diagnosis:
    reasons = {
        "zero-point": "the two differ in their zero points",
        "group-index": "the two differ in whether `g_idx` says a column's group",
        "global-scale": "the two differ in how the global scale is applied",
        "codebook": "the two differ in their table of values",
    }
    reason = f": {reasons[dialect.fault]}" if dialect.fault in reasons else ""
    return Diagnosis(dialect.fault, f"{verb} {dialect.contrast}{reason}", dialect.details)


def other_dialect(read: Observation) -> Diagnosis | None:
    dialect = dialect_read(read)
    return as_diagnosis(dialect, read.bench.verb) if dialect and dialect.is_near else None

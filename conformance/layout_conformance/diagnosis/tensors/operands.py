"""Find which operand of a format of several tensors is misread, by giving all its entries one value.

If that cures the failure whichever value it is, the entries are taken from the wrong places.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array, Shape, round_up
from contract_fixtures.errors import first_few
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import CODE, SCALE, ZERO
from contract_fixtures.suite import tolerance

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...subjects.base import SubjectError
from ..observe.failure import Failure, read_tensors
from ..observe.location import locate
from ..observe.matching import TELLING
from ..observe.observation import Observation, once_for_each
from ..observe.reduce import fails
from .group_fit import MOVER, READER, GroupFit

_MOST_TRACED = 1 << 17  # elements
_LENGTHS_TRIED = 16
_FAULT_OF_OPERAND = {ZERO: "zero-point", SCALE: "wrong-scale"}


@dataclass(frozen=True, eq=False)
class _Operands:
    read: Observation

    @property
    def format(self) -> TensorFormat:
        assert isinstance(self.read.bench.format, TensorFormat)
        return self.read.bench.format

    @cached_property
    def grids(self) -> Grids:
        return self.format.unpack(self.read.weight.arrays, self.read.weight.shape)

    @property
    def others(self) -> list[str]:
        """The stored operands besides the code."""
        return [name for name in self.format.storage(self.grids.shape).placements if name != CODE]

    def alike(self, names: Iterable[str], at: int = 0) -> dict[str, Array]:
        return {
            name: np.full_like(self.grids[name], self.grids[name].flat[at % self.grids[name].size]) for name in names
        }

    def again(self, patterns: dict[str, Array], padding: int | None = None) -> Observation:
        arrays = self.format.pack(self.grids.with_patterns(patterns), padding)
        return self.read.again(self.read.bench.weight_of(arrays, self.grids.shape))

    def is_right(self, patterns: dict[str, Array]) -> bool:
        try:
            return not self.again(patterns).wrong.any()
        except SubjectError:
            return False

    def is_misplaced(self, name: str, wrong: Array) -> bool:
        """The very values that were wrong are right once they are everywhere."""
        donors = np.flatnonzero(wrong) if self.grids[name].size == wrong.size else np.arange(self.grids[name].size)
        return all(self.is_right(self.alike([name], int(at))) for at in donors[[0, len(donors) // 2, -1]])


def _whole_shapes(bench: Bench, shape: Shape) -> tuple[list[str], list[Shape]]:
    """What is partial or padded at a shape and, if anything is, the next two at which nothing is."""
    used = [(bench.format, bench.contract.layout(bench.layout_read))]
    if bench.signature.returns_bytes:
        used.append((bench.target.format, bench.target.layout))
    stored = [format.in_layout(layout) for format, layout in used if isinstance(format, TensorFormat)]

    def edges(at: Shape) -> list[str]:
        return sorted({edge for each in stored for edge in each.edges(at)})

    if not edges(shape):
        return [], []
    rows = round_up(shape[0], math.lcm(*(each.row_tile for each in stored)))
    unit = math.lcm(*(each.unit for each in stored))
    first = math.ceil(shape[1] / unit)
    longer = (bench.limits.shape(bench.format, (rows, count * unit)) for count in range(first, first + _LENGTHS_TRIED))
    return edges(shape), [each for each in dict.fromkeys(longer) if not edges(each)][:2]


def _only_at(shape: Shape, edges: list[str], whole: Shape) -> str:
    return f"is wrong at {list(shape)}, where {' and '.join(edges)}, and right at {list(whole)}"


def at_whole_shape(failure: Failure) -> list[Observation]:
    """The wrong matrix or, if it has edges, any wrong one without them, where no padding mixes in."""
    return [_at_whole_shape(read) for read in read_tensors(failure)]


@once_for_each
def _at_whole_shape(read: Observation) -> Observation:
    others = (read.of_fixture(shape, "wide") for shape in _whole_shapes(read.bench, read.weight.shape)[1])
    return next((other for other in others if other.wrong.any()), read)


def ragged_edge(read: Observation) -> Diagnosis | None:
    operands = _Operands(read)
    bench = read.bench
    edges, whole = _whole_shapes(bench, read.weight.shape)
    if not whole:
        return None
    how = _only_at(read.weight.shape, edges, whole[0])
    is_canonical = bench.layout_read == operands.format.canonical_layout
    if is_canonical and not np.array_equal(operands.again({}, 0).found, read.found, equal_nan=True):
        return Diagnosis("ragged-edge", f"takes padding for data: it {how}")
    return Diagnosis("ragged-edge", f"{how}; {locate(read)}")


def only_at_edges(failure: Failure) -> Diagnosis | None:
    """The same for a writer, or for a kernel whose matrix is right or misleads."""
    bench = failure.bench
    probe = failure.call.probe
    if probe is None:
        return None
    edges, whole = _whole_shapes(bench, probe.shape)
    if not whole or any(fails(bench, replace(probe, shape=shape)) is not False for shape in whole):
        return None
    return Diagnosis("ragged-edge", _only_at(probe.shape, edges, whole[0]))


@once_for_each
def _fit(read: Observation) -> GroupFit:
    operands = _Operands(read)
    side = MOVER if read.bench.writes_layout else READER
    return GroupFit(operands.grids, read.columns, read.found, read.allowed, read.rounding, side, operands.is_misplaced)


def read_groups(failure: Failure) -> list[GroupFit]:
    """Those whose codes are right."""
    return [fit for read in at_whole_shape(failure) if (fit := _fit(read)).has_right_codes]


@once_for_each
def _flattened(read: Observation) -> Observation:
    """The same codes, with one scale and one zero point for all."""
    operands = _Operands(read)
    return operands.again(operands.alike(operands.others))


def cured_by_plain_operand(read: Observation) -> Diagnosis | None:
    operands = _Operands(read)
    for name in (each for each in _FAULT_OF_OPERAND if each in operands.others):
        operand = operands.format.operands[name]
        lowest = operand.allowed[0] if name == ZERO else operand.patterns(np.ones(1))[0]
        if operands.is_right({name: np.full_like(operands.grids[name], lowest)}):
            message = f"is wrong, and right once all of {operand.label} is {operand.numbers(np.array([lowest]))[0]:g}"
            return Diagnosis(_FAULT_OF_OPERAND[name], f"{message}; {locate(read)}")
    return None


def group_sources(read: Observation) -> Diagnosis | None:
    """Each wrong element is its own code under the scale and zero point of another group."""
    if _flattened(read).wrong.any():
        return None
    operands = _Operands(read)
    terms = read.terms
    groups = operands.grids.entries(SCALE)
    if not operands.is_right(operands.alike(operands.others, int(groups[:, read.columns][read.wrong][0]))):
        return None
    members = np.unique(groups, return_index=True)[1]
    scales, offsets = (each.reshape(-1)[members] for each in (terms.multipliers, terms.offsets))
    example = ""
    for row, at in np.argwhere(read.wrong)[:64]:
        column = read.columns[at]
        near = np.abs(terms.values[row, column] * scales + offsets - read.found[row, at]) <= 2 * read.allowed[row, at]
        if near.sum() == 1:
            own, other = (
                divmod(int(each), operands.grids.scales.shape[1]) for each in (groups[row, column], near.argmax())
            )
            example = f": W[{row}, {column}] gets those at {list(other)} of their grid, not those at {list(own)}"
            break
    index = f", as if `{operands.format.group_index}` were another" if operands.format.group_index else ""
    return Diagnosis("group-index", f"gives some elements the scale and zero point of another group{index}{example}")


def code_values(seen: Observation) -> Diagnosis | None:
    """With one scale throughout, each code always gives one value, and for some it is not the format's."""
    read = _flattened(seen)
    if not read.wrong.any():
        return None
    flat = _Operands(read)
    terms = read.terms
    assert terms.codes is not None
    codes = terms.codes[:, read.columns]
    scale = terms.multipliers[0, 0]
    offset = terms.offsets[0, 0]
    changes = []
    operand = flat.format.operands[CODE]
    for code in np.unique(codes[read.wrong]):
        here = codes == code
        found = read.found[here]
        slack = 2 * read.allowed[here] + read.rounding * np.abs(found)
        if not np.isfinite(found).all() or tolerance.outside(found, np.median(found), slack).any():
            return None
        changes.append(f"code {code} as {(np.median(found) - offset) / scale + 0:.5g}, not {operand.meanings[code]:g}")
    if len(np.unique(read.found)) < 2 or np.bincount(codes.reshape(-1)).max() < TELLING:
        return None
    fault = "codebook" if operand.table else "code-values"
    return Diagnosis(fault, f"reads {flat.format.name} {'; '.join(first_few(changes, 3))}")


def code_places(seen: Observation) -> Diagnosis | None:
    """Spell each element's index in the lowest and the highest code, one binary digit a weight, and read it back."""
    read = _flattened(seen)
    if not read.wrong.any():
        return None
    operands = _Operands(seen)
    flat = _Operands(read)
    operand = flat.format.operands[CODE]
    shape = flat.grids[CODE].shape
    ends = operand.patterns(operand.ladder[[0, -1]])
    count = math.prod(shape)
    if not all(flat.is_right({CODE: np.full(shape, code, np.uint8)}) for code in ends):
        return None
    where = f"{operand.label}: {locate(read)}"
    miswired = Diagnosis("miswired-bits", f"is right while all codes are alike, and mixes up the bits of {where}")
    if count > _MOST_TRACED:
        return None
    own = np.arange(count).reshape(flat.grids.shape)[:, read.columns]
    sources = np.zeros_like(own)
    middle = read.terms.multipliers[0, 0] * operand.ladder[[0, -1]].mean()
    for digit in range((count - 1).bit_length()):
        found = flat.again({CODE: ends[np.arange(count).reshape(shape) >> digit & 1]}).found
        sources |= ((found - read.terms.offsets[0, 0] - middle) * read.terms.multipliers[0, 0] > 0).astype(int) << digit
    guess = read.weight.decode().reshape(-1).take(sources, mode="clip")
    if tolerance.outside(read.found, guess, 2 * read.allowed.max()).any():
        return miswired
    moved = np.argwhere(sources != own)
    in_ = flat.grids.shape[1]
    if not len(moved):
        return miswired
    # The examples are from three rows if a whole row comes from others, and else from three columns.
    axis = 0 if (sources // in_ != own // in_).all(axis=1).any() else 1
    picks = moved[np.unique(moved[:, axis], return_index=True)[1][:3]]
    these, those = (", ".join(f"[{at // in_}, {at % in_}]" for at in each[tuple(picks.T)]) for each in (own, sources))
    message = f"takes the codes of {operand.label} in another order: elements {these} get those of {those}"
    if ZERO in operands.others and not operands.is_right(operands.alike({CODE, *operands.others} - {ZERO})):
        message += f"; and it misreads {operands.format.operands[ZERO].label} too"
    return Diagnosis("code-order", message)

"""Find what a failure needs, by changing one thing at a time: the kind of input, the batch, `in`, `out`, and `x`."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.plan import fit
from contract_fixtures.suite.plans.quantize import QuantizerProbe, quantizer_call
from contract_fixtures.suite.probes import Probe

from ...running.trial.bench import Bench, Reduction
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ...subjects.base import SubjectError, Violation

EXAMINED_IN_FULL = 2  # causes, for one subject and format

_LARGE = 1 << 21  # numbers in a weight, in `x` or in a result
_MOST_WORK = 1 << 21
_OWN_PASSES = 2  # what it costs the kit to make and judge a probe, in calls of the subject
_CURED = 16  # times smaller that an error must become, as a share of its bound, for a change to have cured it
_MOST_ERRORS = 2  # each may cost a restart, or a timeout

# The sizes that are tried: those at which kernels change path, and their neighbours. `in` counts blocks.
_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33, 64, 65)
_SIZES = {"batch": _COUNTS, "in": (*_COUNTS, 128, 129), "out": (*_COUNTS, 128, 129, 256, 257, 511, 512, 513)}

_MULTIPLES = (2, 3, 4, 8, 16, 32, 64, 128)

_OF_SIZE_ALONE = ("thin", "large", "fenced", "sweep")  # kinds whose weights are ordinary
_INPUTS_OF_KIND = {
    "subnormal": "scales are subnormal or zero",
    **dict.fromkeys(("extreme", "half-range", "patterns"), "scales are very large or very small"),
    "reuse": "the batch changes from call to call",
    "uneven": "the blocks of x differ in size",
    "zeros": "x has blocks or rows of zeros",
    "one-signed": "x has one sign",
    "outliers": "one activation is far larger than its neighbours",
    **dict.fromkeys(("between", "natural"), "activations fall between int8 codes"),
    "saturated": "the largest codes meet the largest activations",
    "sums": "the weights are exact in every precision",
}
_VALUES_OF_KIND = {
    "mirrored": "a block has its extreme in both signs",
    "one-sided": "a block's values have one sign",
    "zeros": "a block is all zeros",
    "blank": "all values are zero",
    "small": "a block's scale is subnormal",
    "carries": "a scale is just below a power of two",
    "peaks": "a block's peak has certain sizes",
    "constant": "a block's values are all alike",
    "tiny": "a block is too small for any scale",
    "faint": "all weights are small",
}


def is_costly(probe: Probe | None) -> bool:
    """Each call may then take a tenth of a second, so the subject is asked less."""
    return probe is not None and _size(probe) > _LARGE // 2


def trial_of(bench: Bench, probe: Probe) -> Trial:
    """Of a costly probe's first call alone, if that is wrong."""
    call = (
        quantizer_call(probe, bench.contract) if isinstance(probe, QuantizerProbe) else make_call(probe, bench.contract)
    )
    if call.x is not None and len(call.batches) > 1 and is_costly(probe):
        first = bench.trial(call.with_x(call.x[: call.batches[0]], call.batches[:1]))
        if not first.holds:
            return first
    return bench.trial(call)


def fails(bench: Bench, probe: Probe) -> bool | None:
    """None if that is not known, since the subject need not answer for inputs that no case has."""
    known = bench.learnt.fails
    if probe not in known:
        errors = sum(outcome is None for outcome in known.values())
        if errors >= _MOST_ERRORS or not bench.spec.affords(probe.work) or not probe.can_be_judged:
            return None
        try:
            known[probe] = not trial_of(bench, probe).holds
        except (SubjectError, Violation):
            known[probe] = None
    return known[probe]


def _size(probe: Probe) -> int:
    return max(math.prod(probe.shape), (probe.batch or 1) * max(probe.shape))


def _work(probe: Probe) -> int:
    """Roughly, in elements decoded. A read-back takes a row of x for every column."""
    rows = probe.shape[1] if probe.is_identity else probe.batch or 0
    calls = math.ceil(rows / probe.batch) if probe.batch else 1
    return (calls + _OWN_PASSES) * math.prod(probe.shape) + rows * max(probe.shape)


def _value(probe: Probe, axis: str) -> int:
    return {"out": probe.shape[0], "in": probe.shape[1], "batch": probe.batch or 0}[axis]


def _moved(probe: Probe, axis: str, value: int) -> Probe:
    sizes = {each: value if each == axis else _value(probe, each) for each in _SIZES}
    return replace(probe, shape=(sizes["out"], sizes["in"]), batch=sizes["batch"] or None)


def _axes(probe: Probe) -> list[str]:
    return [axis for axis in _SIZES if _value(probe, axis)]


def _step(bench: Bench, probe: Probe, axis: str) -> int:
    """A row of floats, or of some formats of several tensors, may end anywhere."""
    return bench.format.unit if axis == "in" and probe.shape[1] % bench.format.unit == 0 else 1


def _ladder(bench: Bench, probe: Probe, axis: str) -> list[Probe]:
    """The probe at each size of one axis, from the smallest."""
    own = _value(probe, axis)
    step = _step(bench, probe, axis)
    values = {own, 1 << own.bit_length() - 1, *(size * step for size in _SIZES[axis])}
    if axis == "in":
        values |= {count * bench.format.unit for count in (1, 2, 3)}
    fitted = {fit(_moved(probe, axis, value), bench.format, bench.limits) for value in values}
    affordable = (each for each in fitted if each == probe or _work(each) <= max(_MOST_WORK, _work(probe)))
    return sorted(affordable, key=lambda each: _value(each, axis))


def needs_content(reduction: Reduction) -> bool:
    """Whether ordinary weights of this shape are right."""
    return "kind" in reduction.kept and reduction.probe.kind not in _OF_SIZE_ALONE


def needs_many_rows(reduction: Reduction) -> bool:
    """Whether a costly probe fails for the count of its rows, and not for its batch or its content."""
    kept = reduction.kept
    return is_costly(reduction.probe) and "out" in kept and "batch" not in kept and not needs_content(reduction)


def reduced(bench: Bench, trial: Trial) -> Reduction | None:
    """Many failing cases come to one probe, which is then examined once. None if it needs this very weight or `x`."""
    ordinary = bench.ordinary_probes
    if failing := next((probe for probe in ordinary if fails(bench, probe)), None):
        return Reduction(failing)
    if trial.call.probe and is_costly(trial.call.probe):
        bench.learnt.fails[trial.call.probe] = True
    batch = next(iter(trial.first_wrong()[1].batches), None)
    own = trial.call.probe or replace(ordinary[0], shape=trial.call.weight.shape, batch=batch)
    for kept, probe in _between(ordinary[0], own, batch):
        if probe == trial.call.probe or (_size(probe) <= max(_LARGE, _size(own)) and fails(bench, probe)):
            for axis in (each for each in _axes(probe) if each in kept):
                probe = _nearest_to(bench, probe, axis, _value(ordinary[0], axis))
            bench.learnt.fails[probe] = True
            return Reduction(probe, kept)
    return None


def needs_the_same(bench: Bench, trial: Trial, earlier: Reduction) -> bool:
    """Whether the failure goes when what an earlier one needed is made ordinary."""
    probe = trial.call.probe
    ordinary = bench.ordinary_probes[0]
    if probe is None or not earlier.kept or "kind" in earlier.kept:
        return False
    for axis in earlier.kept:
        probe = _moved(probe, axis, _value(ordinary, axis))
    return _size(probe) <= _LARGE and fails(bench, probe) is False


def _between(ordinary: Probe, own: Probe, batch: int | None) -> Iterator[tuple[tuple[str, ...], Probe]]:
    """Mixtures of two probes, those with least of the second first. `batch` is that of its first wrong call."""
    coordinates = (*_axes(own), "kind")
    for count in range(1, len(coordinates) + 1):
        for kept in combinations(coordinates, count):
            probe = replace(own, shape=ordinary.shape, batch=ordinary.batch) if "kind" in kept else ordinary
            for axis in (each for each in _axes(own) if each in kept):
                probe = _moved(
                    probe, axis, batch if batch and axis == "batch" and "kind" not in kept else _value(own, axis)
                )
            # One long axis is affordable only beside short ones. The batch goes last: it makes a read-back quick.
            for axis in (each for each in ("out", "in", "batch") if each in _axes(own) and each not in kept):
                if _size(probe) > max(_LARGE, _size(own)):
                    probe = _moved(probe, axis, min(_value(probe, axis), _value(own, axis)))
            yield kept, probe


def _nearest_to(bench: Bench, probe: Probe, axis: str, usual: int) -> Probe:
    """A failing probe whose size along the axis is near the usual one.

    With few rows or blocks, different faults look alike. So a larger size is preferred, and the second that fails.
    """
    ladder = sorted(
        _ladder(bench, probe, axis), key=lambda each: (_value(each, axis) < usual, abs(_value(each, axis) - usual))
    )
    return list(islice((each for each in ladder if each == probe or fails(bench, each)), 2))[-1]


def with_conditions(bench: Bench, reduction: Reduction, trial: Trial, diagnosis: Diagnosis) -> Diagnosis:
    probe = reduction.probe
    needs = []
    passing = []
    is_brief = is_costly(probe) or bench.rounds or len(bench.learnt.causes) > EXAMINED_IN_FULL
    for axis in [] if trial.answer.is_wrong_only_as_a_whole else _axes(probe):
        ladder = _ladder(bench, probe, axis)
        # Under every rule that is looked for, the smallest size or one of the three largest passes.
        ends = [_smallest_telling(axis, ladder)] if is_brief else [ladder[0], *ladder[-3:]]
        if axis not in reduction.kept and all(fails(bench, each) for each in ends):
            continue
        outcomes = {_value(each, axis): fails(bench, each) for each in ladder}
        outcomes = dict(sorted((outcomes | _near_the_limit(bench, probe, axis, outcomes)).items()))
        wrong, right = ([value for value, failed in outcomes.items() if failed is wanted] for wanted in (True, False))
        if rule := _rule(axis, wrong, right, _step(bench, probe, axis), axis in reduction.kept):
            needs.append(rule)
            passing.append(f"{axis} = {min(right, key=lambda value: abs(value - _value(probe, axis)))}")
    notes = [f"only when {' and '.join(needs)}", f"right at {' or '.join(passing)}"] if needs else []
    kinds = _VALUES_OF_KIND if isinstance(probe, QuantizerProbe) else _INPUTS_OF_KIND
    if "kind" in reduction.kept and probe.kind in kinds:
        needs.append(kinds[probe.kind])
        notes += [f"when {needs[-1]}", "ordinary inputs pass"]
    if cures := _cures_in_x(bench, trial):
        needs += cures
        notes.append(f"{probe.name} passes once x {' or '.join(cures.values())}")
    conditions: dict[str, Any] = {"needs": needs, "measured_on": probe.name, **_smallest(bench, reduction)}
    note = f" ({'; '.join(notes)})" if notes else ""
    return replace(diagnosis, message=diagnosis.message + note, details={**diagnosis.details, "conditions": conditions})


def _near_the_limit(bench: Bench, probe: Probe, axis: str, outcomes: dict[int, bool | None]) -> dict[int, bool | None]:
    """Whether more sizes fail, if the first that does lies far above the ladder. A limit is mostly a power of two."""
    first_wrong = min((value for value, failed in outcomes.items() if failed), default=0)
    last_right = max((value for value in outcomes if value < first_wrong), default=first_wrong)
    # A row's ladder is in blocks, and reaches far enough.
    if axis == "in" or last_right < _SIZES[axis][-1] or first_wrong < 1.5 * last_right:
        return {}
    sizes = ((1 << power) + side for power in range(first_wrong.bit_length()) for side in (-1, 0, 1))
    fitted = {fit(_moved(probe, axis, size), bench.format, bench.limits) for size in sizes if size > last_right}
    between = sorted((each for each in fitted if _value(each, axis) < first_wrong), key=lambda each: _value(each, axis))
    tried = {}

    def is_wrong(each: Probe) -> bool:
        tried[_value(each, axis)] = fails(bench, each)
        return bool(tried[_value(each, axis)])

    bisect_left(between, True, key=is_wrong)
    return tried


def _smallest_telling(axis: str, ladder: list[Probe]) -> Probe:
    """That a single row or block passes says little."""
    return ladder[0] if axis == "batch" or len(ladder) == 1 else ladder[1]


def _rule(axis: str, wrong: list[int], right: list[int], step: int, is_kept: bool) -> str | None:
    """What all the sizes that failed have in common, and none that passed."""
    if not wrong or not right:
        return None
    below = [value for value in right if value < wrong[0]]
    above = [value for value in right if value > wrong[-1]]
    among = [value for value in right if value > wrong[0]]
    # Nearly every fault needs a second row or block, which is not worth saying.
    is_bounded = bool(below) and (is_kept or axis == "batch")
    bound = f"{axis} is above {below[-1]}" if is_bounded else None
    if not among:
        return bound
    for multiple in (step * each for each in _MULTIPLES if len(among) > 1):
        if all(value % multiple for value in wrong) and not any(value % multiple for value in among):
            is_bounded = is_bounded and any(value % multiple for value in below)
            return f"{f'{bound} and' if is_bounded else f'{axis} is'} no multiple of {multiple}"
    for multiple in (step * each for each in reversed(_MULTIPLES) if len(wrong) > 2):
        if not any(value % multiple for value in wrong) and all(value % multiple for value in among):
            is_bounded = is_bounded and not all(value % multiple for value in below)
            return f"{f'{bound} and' if is_bounded else f'{axis} is'} a multiple of {multiple}"
    if above == among and (is_kept or len(above) > 2):
        if wrong[0] == wrong[-1]:
            return f"{axis} is {wrong[0]}"
        return f"{f'{bound} and' if is_bounded else f'{axis} is'} below {above[0]}"
    return f"{axis} has certain sizes, such as {', '.join(map(str, wrong[:4]))}" if is_kept else None


def _cures_in_x(bench: Bench, trial: Trial) -> dict[str, str]:
    """What the failure needs of `x`, each with the change that showed it."""
    x = trial.call.x
    if x is None or _size_of(trial) > _LARGE // 4:
        return {}
    variants: list[tuple[str, str, Array]] = [
        ("x has negative values", "is made positive", np.abs(x)),
        ("x has positive values", "is made negative", -np.abs(x)),
        ("x has zeros", "has no zeros", np.where(x == 0, np.abs(x).max(), x)),
        ("x is large enough", "is 256 times smaller", x / 256),
        ("x is small enough", "is 256 times larger", x * 256),
    ]
    most_share = min(1, (trial.answer.share or 0) / _CURED) / 2
    cures = {}
    for need, cure, other in variants:
        try:
            changed = not np.array_equal(other, x) and bench.trial(trial.call.with_x(other))
        except (SubjectError, Violation):
            break
        # A pass shows nothing if the bound has grown to cover the error.
        if changed and changed.holds and (changed.answer.share or 0) < most_share:
            cures[need] = cure
    return cures


def _size_of(trial: Trial) -> int:
    return math.prod(trial.call.weight.shape) * max(1, len(trial.call.batches))


def _smallest(bench: Bench, reduction: Reduction) -> dict[str, Any]:
    """The smallest probe that fails, and the one that passes and is most like it."""
    smallest = reduction.probe
    for axis in _axes(smallest):
        smallest = next(each for each in _ladder(bench, smallest, axis) if each == smallest or fails(bench, each))
    neighbours = []
    for axis in _axes(smallest):
        ladder = _ladder(bench, smallest, axis)
        at = ladder.index(smallest)
        neighbours += [(abs(index - at), axis not in reduction.kept, index, each) for index, each in enumerate(ladder)]
    nearest = [each[-1] for each in sorted(neighbours, key=lambda each: each[:3]) if 0 < each[0] <= 3]
    if "kind" in reduction.kept:
        nearest.insert(0, replace(bench.ordinary_probes[0], shape=smallest.shape, batch=smallest.batch))
    passing = next((each for each in nearest if fails(bench, each) is False), None)
    return {"smallest_failing": smallest.name, "nearest_passing": passing.name if passing else None}

"""Hold the codes that a quantizer chose against those that the scales it stored call for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite.steps import usable_codes

from ...running.trial.case import Diagnosis
from ..observe.failure import Failure, written
from ..observe.margins import HARDLY_ANY, NEARLY_ALL
from ..observe.observation import Written, once_for_each

NEAREST = 0.62  # steps from the ideal: half, and room for a scale that was rounded after the codes were made
_BEYOND = 1.6  # steps past the last code, which no choice of scale that fits the block asks for
_SHORTEST_RUN = 16  # a shorter one says too little, so whole rows are taken
_FEWEST_PLACES = 4
# By how far the codes of positive and of negative values are off.
_WAYS_TO_ROUND = {(-0.5, -0.5): "down", (0.5, 0.5): "up", (-0.5, 0.5): "toward zero", (0.5, -0.5): "away from zero"}
_WHOLE_STEP = 0.95  # with room for a rounded scale
_STRAYS = 0.02  # the share of values that need not follow a rule
_CLEAR = 0.35  # steps from a code, within which no rounding of the scale changes the nearest
_REFITTED = 0.75  # as NEAREST, with room for a scale that is itself fitted
_SAME_SHIFT = 0.2  # steps by which small and large values may be moved differently
_SAME_SCALE = 0.1  # as a share of it
_FEW_CODES = 4  # steps, with which every code is at or beside an end


@dataclass(frozen=True)
class Choices:
    """Each array has a row for each sub-block that went wrong. A code counts as its rank among the format's values."""

    ladder: Array
    has_table: bool
    wanted: Array
    decoded: Array
    multipliers: Array
    values: Array  # of the codes chosen
    offsets: Array
    ideal_values: Array

    @cached_property
    def chosen(self) -> Array:
        return self.ranks(self.values)

    @cached_property
    def ideal(self) -> Array:
        """The rank that each value calls for, which may lie between two codes or beyond all."""
        return self.ranks(self.ideal_values)

    @property
    def top(self) -> int:
        return len(self.ladder) - 1

    @cached_property
    def errors(self) -> Array:
        return np.asarray(self.chosen - np.clip(self.ideal, 0, self.top))

    @cached_property
    def usual(self) -> dict[float, float]:
        """The code that is written in place of each nearest one. Empty unless that is always one and the same."""
        is_clear = np.abs(self.ideal - np.rint(self.ideal)) < _CLEAR
        nearest = np.rint(np.clip(self.ideal, 0, self.top))[is_clear]
        chosen = self.chosen[is_clear]
        if len(np.unique(chosen)) < min(3, self.top + 1):
            return {}  # one code for everything is no table
        usual = {}
        for code in np.unique(nearest):
            written = chosen[nearest == code]
            if (written != np.median(written)).mean() > HARDLY_ANY:
                return {}
            usual[code] = np.median(written) if len(written) >= _FEWEST_PLACES else code
        return usual

    @property
    def moves(self) -> dict[float, float]:
        return {code: to for code, to in self.usual.items() if to != code}

    def ranks(self, values: Array) -> Array:
        below = np.clip(np.searchsorted(self.ladder, values) - 1, 0, self.top - 1)
        return np.asarray(below + (values - self.ladder[below]) / np.diff(self.ladder)[below])

    def example(self) -> str:
        at = np.unravel_index(np.nan_to_num(np.abs(self.chosen - self.ideal)).argmax(), self.wanted.shape)
        return f"{self.wanted[at]:.5g} comes back as {self.decoded[at] + 0:.5g}"


@once_for_each
def _choices(seen: Written) -> Choices:
    format = seen.format
    terms = seen.terms
    ladder = usable_codes(format)
    run = terms.run if terms.run >= _SHORTEST_RUN else seen.weight.shape[1]
    shown = seen.expected != 0 if seen.answer.is_on_average or not seen.wrong.any() else seen.wrong
    runs = np.any(shown.reshape(-1, run), axis=1)
    arrays = (
        seen.expected,
        seen.found,
        terms.multipliers,
        terms.values,
        terms.offsets,
        terms.ideal_values(seen.expected),
    )
    return Choices(ladder, terms.has_table, *(each.reshape(-1, run)[runs] for each in arrays))


def chosen_codes(failure: Failure) -> list[Choices]:
    """Of a writer that had codes to choose."""
    return [_choices(seen) for seen in written(failure) if failure.is_of_rounding and not seen.format.is_float]


def unfit_scale(choices: Choices) -> Diagnosis | None:
    """Where a right code exists it was chosen, so the scale is all that can be wrong."""
    has_no_scale = ~np.any(choices.multipliers != 0, axis=1)
    if has_no_scale.all():
        return Diagnosis("quantizer-scale", f"stores a scale of zero for values that are not: {choices.example()}")
    ideal = choices.ideal[~has_no_scale]
    errors = choices.errors[~has_no_scale]
    beyond = np.maximum(-ideal, ideal - choices.top)
    is_far = beyond.max() > _BEYOND
    if (np.abs(errors[beyond <= 0] if is_far else errors) > NEAREST).any():
        return None
    if (beyond <= 0).mean() < HARDLY_ANY and (np.abs(errors) > NEAREST).any():
        return None
    how = "too small for its block's extremes" if beyond.max() > 0.5 else "too large, so that few codes are used"
    what = "scale or min" if choices.offsets.any() else "scale"
    return Diagnosis("quantizer-scale", f"takes the nearest codes under a {what} that is {how}: {choices.example()}")


def clipping(choices: Choices) -> Diagnosis | None:
    """Values in the middle of the range get the nearest code, and those at an end do not."""
    missed = np.abs(choices.errors) > NEAREST
    ideal = choices.ideal
    right = ideal[~missed & np.isfinite(ideal)]
    if not missed.any() or (np.maximum(-ideal, ideal - choices.top) > _BEYOND).any():
        return None
    is_outer = (np.abs(ideal - choices.top / 2) > choices.top / 4) | (choices.top < _FEW_CODES)
    is_end = (ideal >= right.max(initial=0) - 1) | (ideal <= right.min(initial=choices.top) + 1)
    is_inward = choices.errors * (ideal - choices.top / 2) < 0
    if not (is_outer & is_end & is_inward)[missed].all():
        return None
    wraps = np.abs(choices.errors).max() > choices.top / 2
    how = "lets the code of an extreme value wrap round" if wraps else "clamps its codes before the format's last one"
    return Diagnosis("clipping", f"{how}: {choices.example()}")


def _inner(choices: Choices) -> tuple[Array, Array]:
    """The error of each code that no clamp can have moved, and how many codes its value is from zero."""
    inner = (
        (choices.ideal > 1) & (choices.ideal < choices.top - 1)
        if choices.top > _FEW_CODES
        else np.isfinite(choices.ideal)
    )
    return choices.errors[inner], (choices.ideal - choices.ranks(np.zeros(1)))[inner]


def _shifts(choices: Choices) -> tuple[float, float] | None:
    """How far the codes of positive and of negative values are off, to half a step, if nothing else matters."""
    errors, sizes = _inner(choices)
    sides = [side for side in (sizes > 0, sizes < 0) if side.any()]
    if not sides or any((np.abs(errors[side] - errors[side].mean()) > NEAREST).mean() > _STRAYS for side in sides):
        return None
    for side in sides:  # a slightly wrong scale also moves each code by little, but the large ones by more
        is_large = np.abs(sizes[side]) > np.median(np.abs(sizes[side]))
        if (
            choices.top > _FEW_CODES
            and abs(errors[side][is_large].mean() - errors[side][~is_large].mean()) > _SAME_SHIFT
        ):
            return None
    positive, negative = (round(2 * float(errors[side].mean())) / 2 for side in (sides[0], sides[-1]))
    return positive, negative


def rounding(choices: Choices) -> Diagnosis | None:
    """Each code is its value's neighbour on one side, which is not always the nearer."""
    errors, sizes = _inner(choices)
    missed = np.abs(errors[np.abs(errors) > NEAREST])
    if missed.size <= _STRAYS * errors.size or (missed > _WHOLE_STEP).mean() > NEARLY_ALL:
        return None  # codes that are a whole step off were shifted, not rounded
    for (positive, negative), how in _WAYS_TO_ROUND.items():
        if (np.abs(errors - np.where(sizes > 0, positive, negative)) > NEAREST).mean() <= _STRAYS:
            return Diagnosis("quantizer-rounding", f"rounds {how}: {choices.example()}")
    return None


def shifted_codes(choices: Choices) -> Diagnosis | None:
    positive, negative = _shifts(choices) or (0, 0)
    if positive == negative and abs(positive) > 1:
        return Diagnosis("wrong-offset", f"writes every code {positive:+g} from the nearest: {choices.example()}")
    if not 0 < max(abs(positive), abs(negative)) <= 1:
        return None
    how = {
        (1.0, 1.0): "writes the code above the nearest, as with a bias that is one too large",
        (-1.0, -1.0): "writes the code below the nearest, as with a bias that is one too small",
    }.get((positive, negative), "takes a neighbour of the nearest code for values of one sign")
    return Diagnosis("quantizer-rounding", f"{how}: {choices.example()}")


def another_scale(choices: Choices) -> Diagnosis | None:
    """The codes are the nearest under some other scale and min."""
    values = choices.values
    wanted = choices.wanted
    is_inner = (choices.chosen > 0) & (choices.chosen < choices.top)  # the others may be clamped
    used = is_inner | (choices.top < _FEW_CODES)
    basis = np.stack([values, np.full_like(values, choices.offsets.any() or choices.ladder[0] >= 0)], axis=2)
    fit = np.linalg.pinv(basis * used[..., None]) @ (wanted * used)[..., None]
    scales = fit[:, 0]
    mins = fit[:, 1]
    missed = ~(np.abs(choices.chosen - np.clip(choices.ranks((wanted - mins) / scales), 0, choices.top)) < _REFITTED)
    is_telling = np.ptp(np.where(used, values, np.median(values, axis=1, keepdims=True)), axis=1) > 0
    if is_telling.mean() < 0.5 or missed[is_telling].mean() > _STRAYS:
        return None
    ratios = (choices.multipliers[:, :1] / scales)[is_telling]
    if np.abs(ratios - 1).max() < _SAME_SCALE and choices.offsets.any():
        return Diagnosis("quantizer-scale", f"stores another min than it made the codes with: {choices.example()}")
    ratio = ratios.reshape(-1)[np.abs(ratios - 1).argmax()]
    message = f"stores another scale than it made the codes with, such as {ratio + 0:.3g} times that one"
    return Diagnosis("quantizer-scale", f"{message}: {choices.example()}")


def neighbours(choices: Choices) -> Diagnosis | None:
    """Most codes give way to the next one. This needs neither a long ladder nor an even one."""
    moves = choices.moves
    if 2 * len(moves) <= len(choices.usual) or any(abs(to - code) != 1 for code, to in moves.items()):
        return None
    return Diagnosis("quantizer-rounding", f"takes a neighbour of the nearest code: it {_changes(choices)}")


def other_codes(choices: Choices) -> Diagnosis | None:
    """In place of each right code it always writes one and the same other."""
    moves = choices.moves
    if not moves:
        return None
    lowest = max((to for code, to in moves.items() if to > code), default=0)
    highest = min((to for code, to in moves.items() if to < code), default=choices.top)
    if len(moves) > 1 and lowest < highest and all(to == np.clip(code, lowest, highest) for code, to in moves.items()):
        return Diagnosis("clipping", f"clamps its codes before the format's last one: {choices.example()}")
    return Diagnosis("codebook" if choices.has_table else "code-values", _changes(choices))


def _changes(choices: Choices) -> str:
    """The first few moves, in the values that the codes stand for."""
    pairs = np.interp(list(choices.moves.items())[:3], np.arange(choices.top + 1), choices.ladder)
    changes = ", and ".join(f"{stored + 0:g} where {meant + 0:g} is right" for meant, stored in pairs)
    return f"stores {changes}"

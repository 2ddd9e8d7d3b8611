"""Solve for the scale and the zero point that each group's values call for, and hold them against the stored ones.

The values are what a reader made of the tensors, or what a writer was to put into them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.floats import FLOAT_TYPES
from contract_fixtures.formats.tensors.grids import Grids
from contract_fixtures.formats.tensors.operands import BIAS, CODE, OUTER, OUTER_OFFSET, SCALE, ZERO

from ...running.trial.case import Diagnosis

_FEWEST_VALUES = 4  # of a group, for two unknowns
_WHOLE_SHIFT = 0.1  # how far from a whole number of binades a factor may be measured
_OTHER_HALF = {"float16": ("bfloat16", FLOAT_TYPES["bf16"]), "bfloat16": ("float16", FLOAT_TYPES["f16"])}

# Whether an operand's entries are wrong for their place alone. It gets the name, and which of them are wrong.
IsMisplaced = Callable[[str, Array], bool]
_BETTER = 1.5  # times nearer that fitted scales must come. Rounding alone leaves both about as far.
_WHOLE_STEP = 0.25  # how far from a whole number a zero point may be measured


@dataclass(frozen=True)
class Side:
    """How to speak of what the values call for, beside what is stored."""

    verb: str
    example: str

    def says(self, place: str, needed: str, stored: float) -> str:
        return self.example.format(place=place, needed=needed, stored=f"{stored:.5g}")


READER = Side("uses", "{place} gets {needed}, not {stored}")
MOVER = Side("writes", READER.example)  # a converter between layouts
WRITER = Side("writes codes that need", "{place} needs {needed}, and it stores {stored}")


@dataclass(frozen=True, eq=False)
class GroupFit:
    """Arrays of one axis have an entry for each scale."""

    grids: Grids
    columns: Array  # that `values` and `allowed` have
    values: Array
    allowed: Array
    rounding: float  # the relative error of the values
    side: Side
    is_misplaced: IsMisplaced

    @cached_property
    def _groups(self) -> Array:
        return self.grids.entries(SCALE)[:, self.columns].reshape(-1)

    def _part(self, name: str) -> Array:
        return self.grids.by_element(name)[:, self.columns].reshape(-1)

    @cached_property
    def _counts(self) -> Array:
        return np.bincount(self._groups, minlength=self.grids.scales.size)

    def _mean(self, values: Array) -> Array:
        return np.asarray(np.bincount(self._groups, values.reshape(-1), len(self._counts)) / self._counts)

    @cached_property
    def _steps(self) -> Array:
        return np.asarray(self._part(CODE) - self._part(ZERO))

    @cached_property
    def _centred(self) -> Array:
        has_offset = ZERO in self.grids.format.operands or BIAS in self.grids.format.operands
        return self._steps - self._mean(self._steps)[self._groups] if has_offset else self._steps

    @cached_property
    def _spread(self) -> Array:
        return np.sqrt(self._mean(self._centred**2))

    @cached_property
    def telling(self) -> Array:
        return np.asarray((self._counts >= _FEWEST_VALUES) & (self._spread > 0))

    @cached_property
    def stored(self) -> Array:
        return self.grids.scales.reshape(-1).astype(np.float64)

    @cached_property
    def scales(self) -> Array:
        return np.asarray(self._mean(self._centred * self.values.reshape(-1)) / self._spread**2)

    @cached_property
    def offsets(self) -> Array:
        """What is added to `(code − zero) · scale`."""
        if self._centred is self._steps:
            return np.zeros_like(self.scales)
        return np.asarray(self._mean(self.values) - self.scales * self._mean(self._steps))

    @cached_property
    def noise(self) -> Array:
        sizes = np.sqrt(self._mean(self.values**2)) + np.abs(self.scales) * self.grids.format.peak
        return np.asarray(np.sqrt(self._mean(self.allowed**2)) / 2 + self.rounding * sizes / 4)

    @cached_property
    def has_right_codes(self) -> bool:
        """Whether some scale and offset for each group explain the values, and much better than the stored ones."""
        if not np.isfinite(self.values).all() or not self.telling.any():
            return False
        fitted = self.scales[self._groups] * self._steps + self.offsets[self._groups]
        left, before = (
            np.sqrt(self._mean((self.values.reshape(-1) - each) ** 2))[self.telling]
            for each in (fitted, self.grids.decode()[:, self.columns].reshape(-1))
        )
        noise = self.noise[self.telling]
        is_better = np.linalg.norm(left / noise) < np.linalg.norm(np.nan_to_num(before / noise, nan=1e9)) / _BETTER
        return bool((left <= 2 * noise).all() and is_better)

    def scales_differ(self, guess: Array) -> Array:
        return np.asarray(~(np.abs(self.scales - guess.reshape(-1)) * self._spread <= self.noise) & self.telling)

    @property
    def mean_steps(self) -> Array:
        return self._mean(self._steps)

    def of_groups(self, name: str) -> Array:
        return self._mean(self._part(name))


def wrong_offsets(fit: GroupFit) -> Diagnosis | None:
    errors = fit.offsets - fit.of_groups(BIAS) + (fit.scales - fit.stored) * fit.mean_steps
    wrong = (np.abs(errors) > fit.noise) & fit.telling
    if not wrong.any():
        return None
    return (_wrong_biases if BIAS in fit.grids.format.operands else _wrong_zeros)(fit, errors, wrong)


def _place(fit: GroupFit, at: int) -> str:
    row, column = np.unravel_index(at, fit.grids.scales.shape)
    if fit.grids.format.is_flat:
        return f"group {column}"
    return f"{'row' if fit.grids.format.operands[SCALE].per[0] == 1 else 'tile row'} {row}, group {column}"


def _source(fit: GroupFit, used: Array, stored: Array, at: int) -> str:
    """Where a value came from, if only one place has it."""
    near = np.flatnonzero(np.isclose(stored, used[at], rtol=2.0**-12, atol=0))
    return f", which belongs to {_place(fit, int(near[0]))}" if len(near) == 1 else ""


def _scale_guesses(grids: Grids) -> Iterator[tuple[str, str, Array]]:
    """A fault, the words for the scales that it gives, and those."""
    operands = grids.format.operands
    right = grids.scales.astype(np.float64)
    plain = grids.numbers(SCALE)
    scale = operands[SCALE]
    outer = [name for name in OUTER if name in operands]
    yield "scale-sign", f"the size of {scale.label} without its sign", np.abs(right)
    for name in outer:
        if name == OUTER_OFFSET:
            yield "global-scale", f"scales without {operands[name].label}", right - grids.on_grid_of_scales(name)
            continue
        factor = grids.on_grid_of_scales(name).astype(np.float64)
        label = operands[name].label
        is_divisor = name != OUTER[0]
        yield "global-scale", f"{scale.label} without {label}", plain
        ways = {f"multiplied by {label}, which divides": factor, f"divided by {label} twice": factor**-2}
        if not is_divisor:
            ways = {f"divided by {label}, which multiplies": 1 / factor, f"multiplied by {label} twice": factor**2}
        yield from (("global-scale", f"{scale.label} {how}", plain * by) for how, by in ways.items())
    columns = np.arange(right.shape[1])
    if scale.per[1] and len(columns) > 1:
        yield "group-index", f"one entry of {scale.label} for a whole row", right[:, 0 * columns]
        for times in (2, 4):
            yield "group-index", f"groups of {times * scale.per[1]}, not {scale.per[1]}", right[:, columns // times]
    if scale.bits == 8:
        patterns = grids[SCALE].astype(np.float64)
        words = f"the stored byte of {scale.label} as a plain integer"
        yield "wrong-scale", f"{words}, still encoded", patterns
        yield "wrong-scale", words, grids.with_outer(patterns)
    if scale.kind in _OTHER_HALF:
        name, kind = _OTHER_HALF[scale.kind]
        other = kind.decode(np.ascontiguousarray(grids[SCALE])).astype(np.float64)
        yield "wrong-float-codec", f"the {scale.kind} of {scale.label} widened as {name}", other
    yield "wrong-scale", f"the reciprocal of {scale.label}, which multiplies", 1 / right


def _worst_scale(fit: GroupFit, wrong: Array) -> tuple[int, str]:
    """Its index, and the words for it."""
    at = int(np.argmax(wrong * np.abs(fit.scales - fit.stored) / fit.noise.clip(np.finfo(float).tiny)))
    return at, fit.side.says(_place(fit, at), f"{fit.scales[at]:.5g}", fit.stored[at])


def misapplied_scales(fit: GroupFit) -> Diagnosis | None:
    """A known mistake predicts every scale."""
    grids = fit.grids
    wrong = fit.scales_differ(fit.stored)
    if not wrong.any():
        return None
    for fault, words, guess in _scale_guesses(grids):
        if not fit.scales_differ(np.broadcast_to(guess, grids.scales.shape)).any():
            return Diagnosis(fault, f"{fit.side.verb} {words}: {_worst_scale(fit, wrong)[1]}")
    factor = float(np.median((fit.scales / fit.stored)[wrong]))
    if not factor or fit.scales_differ(factor * fit.stored).any() or fit.telling.sum() < 2:
        return None
    kind = grids.format.scale_type
    shift = np.log2(abs(factor))
    if not kind.mantissa_bits and abs(shift - round(shift)) < _WHOLE_SHIFT:
        words = f"{grids.format.operands[SCALE].label} with an exponent bias of {kind.bias - round(shift)}"
        return Diagnosis("wrong-scale", f"{fit.side.verb} {words}, not {kind.bias}")
    return Diagnosis("constant-factor", f"{fit.side.verb} every scale times {factor:.5g}", {"factor": factor})


def wrong_scales(fit: GroupFit) -> Diagnosis | None:
    grids = fit.grids
    wrong = fit.scales_differ(fit.stored)
    if not wrong.any():
        return None
    scale = grids.format.operands[SCALE]
    at, example = _worst_scale(fit, wrong)
    for name in (each for each in (SCALE, *OUTER) if each in grids.format.operands):
        if grids[name].size > 1 and fit.is_misplaced(name, wrong):
            label = grids.format.operands[name].label
            fault = "scale-order" if name == SCALE else "global-scale"
            source = _source(fit, fit.scales, fit.stored, at)
            return Diagnosis(fault, f"{fit.side.verb} the entries of {label} in another order: {example}{source}")
    return Diagnosis(
        "wrong-scale", f"has the right codes, and {fit.side.verb} other scales than {scale.label} gives: {example}"
    )


def _wrong_zeros(fit: GroupFit, errors: Array, wrong: Array) -> Diagnosis:
    zero = fit.grids.format.operands[ZERO]
    stored = fit.of_groups(ZERO)
    at = int(wrong.argmax())
    used = stored - errors / fit.stored
    slack = np.maximum(fit.noise / np.abs(fit.stored), _WHOLE_STEP)
    telling = fit.telling & (fit.stored != 0)

    def is_all(guess: Array | float) -> bool:
        return bool((np.abs(used - guess) <= slack)[telling].all())

    def shown(number: float) -> str:
        is_whole = abs(number - np.round(number)) < _WHOLE_STEP and abs(number) < 1e6
        return f"{np.round(number) + 0:.0f}" if is_whole else f"{number:.3g}"

    example = fit.side.says(_place(fit, at), shown(used[at]), stored[at])
    if is_all(used[at]):
        meant = f"and not those of {zero.label}" if zero.place else f"where the format has {zero.always}"
        return Diagnosis("zero-point", f"{fit.side.verb} a zero point of {shown(used[at])} everywhere, {meant}")
    if is_all(stored + used[at] - stored[at]):
        how = f"{shown(abs(used[at] - stored[at]))} {'above' if used[at] > stored[at] else 'below'}"
        return Diagnosis("zero-point", f"{fit.side.verb} zero points that are all {how} what {zero.label} stands for")
    if zero.place and fit.is_misplaced(ZERO, wrong):
        return Diagnosis("zero-order", f"{fit.side.verb} the zero points of {zero.label} in another order: {example}")
    if np.ptp(stored[wrong]) == 0:
        return Diagnosis(
            "zero-point", f"{fit.side.verb} a zero point of {shown(used[at])} where {zero.label} has {stored[at]:g}"
        )
    return Diagnosis("zero-point", f"has the right codes and scales, and {fit.side.verb} other zero points: {example}")


def _wrong_biases(fit: GroupFit, errors: Array, wrong: Array) -> Diagnosis:
    label = fit.grids.format.operands[BIAS].label
    stored = fit.of_groups(BIAS)
    at = int(wrong.argmax())
    example = fit.side.says(_place(fit, at), f"{stored[at] + errors[at]:.5g}", stored[at])
    for term in (stored, fit.stored):
        factor = np.median((errors / term)[wrong])
        if (np.abs(errors - factor * term) <= 2 * fit.noise)[fit.telling].all():
            what = f"{1 + factor:.3g} times {label}" if term is stored else f"{label} {factor:+.3g} times the scale"
            return Diagnosis("wrong-offset", f"{fit.side.verb} {what}: {example}")
    how = "in another order" if fit.is_misplaced(BIAS, wrong) else "with other values"
    return Diagnosis("wrong-offset", f"has the right codes and scales, and {fit.side.verb} {label} {how}: {example}")

"""Measure the activations that a kernel really multiplies by, and name what it does to them.

One `x` meets many weights of one shape. With more of their rows than columns, the results give away what `x` became.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array, Shape
from contract_fixtures.spec.contract import Contract
from contract_fixtures.stream import Stream

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ..observe.failure import Failure, kernel
from ..observe.location import listing
from ..observe.margins import ROUGHLY, WELL, is_small_beside

_LONGEST_ROW = 1280
_MOST_WEIGHTS = 160
_RUN = 16  # the shortest that a kernel gives an int8 scale of its own
_FIT = 24  # weights with a min are much alike, so another x explains a good part of any error
_HALF_STEP = 0.6  # and room for the measurement's own noise
_ONE_STEP = 1.2  # the same for a rounding in the wrong direction
_SEVERAL_STEPS = 1.6
_FOUR_BIT_STEP = 18  # in steps of int8
_SAME_GAIN = 2.0**-6  # two gains that differ by less differ only by a scale's rounding to bf16
_NO_GAIN = 2.0**-12
_LOST = 1e-5  # of the peak: what is measured of an activation that was not used at all


@dataclass(frozen=True, eq=False)
class _Gauge:
    bench: Bench
    weights: list[PackedWeight]
    sizes: Array  # of each row of the weights
    matrix: Array  # their rows, each at size 1
    inverse: Array

    def used(self, x: Array) -> Array | None:
        """None if no other `x` explains the errors."""
        found = np.hstack([self.bench.answer(weight, x.astype(np.float32)) for weight in self.weights]) / self.sizes
        errors = found - x @ self.matrix.T
        change = errors @ self.inverse.T
        residual = np.linalg.norm(errors - change @ self.matrix.T)
        # Results near zero are explained by an x near zero, whatever made them so.
        size = np.clip(np.linalg.norm(found), np.linalg.norm(errors) / 10_000, np.linalg.norm(errors))
        return x + change if residual < size / _FIT else None

    def steps_off(self, x: Array) -> Array:
        """How far each activation was moved, in int8 steps of its row's peak."""
        known = self.bench.learnt.activations
        key = (self.weights[0].shape, self.bench.among_zeros, x.tobytes())
        if key not in known:
            known[key] = self.used(x)
        used = known[key]
        return np.zeros_like(x) if used is None else (used - x) / np.abs(x).max(axis=1, keepdims=True) * 127


def _gauge(bench: Bench, out: int, in_: int) -> _Gauge | None:
    count = math.ceil((1.5 * in_ + 16) / out)
    if in_ > _LONGEST_ROW or in_ % _RUN or count > _MOST_WEIGHTS or out > _LONGEST_ROW:
        return None
    return _Gauge(bench, *_many_weights(bench.format.name, (out, in_), count, bench.contract))


@lru_cache(maxsize=2)  # a kernel that changes x is examined for each kind of x, mostly at one shape
def _many_weights(
    format: str, shape: Shape, count: int, contract: Contract
) -> tuple[list[PackedWeight], Array, Array, Array]:
    weights = [fixture(format, shape, seed=seed, contract=contract).canonical for seed in range(count)]
    values = np.vstack([weight.decode() for weight in weights]).astype(np.float64)
    sizes = np.linalg.norm(values, axis=1)
    matrix = values / sizes[:, None]
    inverse = np.linalg.solve(matrix.T @ matrix, matrix.T)
    return weights, sizes, matrix, inverse


def of_plain_x(failure: Failure) -> list[Failure]:
    return [] if failure.bench.operands.x_format else kernel(failure)


def other_activations(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    trial = failure.trial
    x = trial.first_wrong()[1].x
    gauge = None if x is None else _gauge(bench, *trial.call.weight.shape)
    if x is None or gauge is None or (used := gauge.used(x)) is None:
        return None
    at = np.unravel_index(np.abs(used - x).argmax(), x.shape)
    is_lost = abs(used[at]) < _LOST * np.abs(x).max()
    example = f"x[{at[0]}, {at[1]}] is {x[at]:.5g}, and it used {0 if is_lost else used[at]:.4g}"
    # Every run has the same peak in both signs, so that every way to find a scale finds the right one.
    codes = Stream("fractions").below(2000, x.size).reshape(x.shape) / 8 - 125
    codes[:, 0::_RUN] = 127
    codes[:, 1::_RUN] = -127
    step = 2.0 ** np.floor(np.log2(np.abs(x).max() / 127))
    moved = gauge.steps_off(codes * step)
    if np.abs(moved).max() <= _HALF_STEP:
        return _under_other_peaks(gauge, x, used, example)
    if np.abs(moved).max() <= _ONE_STEP or _is_coarser(codes, moved):
        return Diagnosis("activation-rounding", f"rounds activations {_direction(codes, moved)}: {example}")
    gains = _gains(codes, codes + moved)
    if gains is not None and (np.minimum(np.abs(gains), np.abs(gains - 1)) < _SAME_GAIN).all():
        lost = listing(np.any(np.abs(moved) > 2 * _HALF_STEP, axis=0))
        return Diagnosis("activation-values", f"takes column{lost} of x for zeros: {example}")
    if gains is not None and (gains > -_NO_GAIN).all():
        return Diagnosis(
            "activation-scale", f"gives activations a wrong scale, even when all peaks are alike: {example}"
        )
    return Diagnosis("activation-values", f"reads the weights right, and changes x: {example}")


def _is_coarser(codes: Array, moved: Array) -> bool:
    """Small and large values are moved alike, each by no more than a step of four bits."""
    small = np.abs(codes) < 64
    return bool(np.abs(moved).max() <= _FOUR_BIT_STEP and np.abs(moved[small]).max() > 0.75 * np.abs(moved).max())


def _direction(codes: Array, moved: Array) -> str:
    if np.abs(moved).max() > _SEVERAL_STEPS:
        return f"more coarsely than to int8, by up to {np.abs(moved).max():.0f} steps"
    of_positive, of_negative = (np.sign(np.round(3 * moved[side].mean())) for side in (codes > 0, codes < 0))
    return {
        (-1, -1): "down",
        (1, 1): "up",
        (-1, 1): "toward zero",
        (1, -1): "away from zero",
        (0, 1): "up if they are negative",
        (-1, 0): "down if they are positive",
    }.get((of_positive, of_negative), "to other codes than the nearest")


def _gains(x: Array, used: Array) -> Array | None:
    """For each run that is not all zeros, the one factor that it was multiplied by, if every run has one."""
    x = x.reshape(-1, _RUN)
    used = used.reshape(-1, _RUN)
    x, used = x[np.any(x != 0, axis=1)], used[np.any(x != 0, axis=1)]
    gains = (x * used).sum(axis=1) / (x * x).sum(axis=1)
    return gains if is_small_beside(used - gains[:, None] * x, used - x, ROUGHLY) else None


def _under_other_peaks(gauge: _Gauge, x: Array, used: Array, example: str) -> Diagnosis:
    """Activations are right while all peaks are alike. Either the peaks matter, or some test skips a part of `x`."""
    gains = _gains(x, used)
    if gains is not None and np.abs(gains - 1).max() < _SAME_GAIN:
        return Diagnosis("activation-scale", f"keeps the scale of a block of activations with too few bits: {example}")
    errors = np.abs(used - x)
    changed = errors > WELL * errors.max()
    if np.abs(used[changed]).max() < _SAME_GAIN * errors.max():  # lost, as under the scale of a block of zeros
        levels = Stream("levels").choice(np.array([0.25, 0.5, 1]), x.size // _RUN).repeat(_RUN).reshape(x.shape)
        signs = Stream("signs").choice(np.array([-1, 1]), x.size).reshape(x.shape)
        uneven = levels * signs * np.abs(x).max()
        by_block = np.where(np.arange(x.shape[1]) // 32 % 3 == 1, uneven / 4, uneven)
        by_block[:, 256:512] /= 2
        if np.abs(gauge.steps_off(by_block)).max() <= 2 * _HALF_STEP:
            row = int(np.any(changed, axis=1).argmax())
            return Diagnosis(
                "activation-values", f"skips some activations, such as column{listing(changed[row])}: {example}"
            )
    how = (
        "another block's scale"
        if gains is not None and gains.min() > _NO_GAIN
        else "a scale that does not fit its peak"
    )
    message = f"gives a block of activations {how}, and is right when all have the same peak in both signs: {example}"
    return Diagnosis("activation-scale", message)

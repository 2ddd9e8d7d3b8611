"""Every tolerance, and the rule for how far a right result may be from the reference: `t · (|x| · Eᵀ)`."""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, spread
from ..formats.protocol import Format
from ..weight import PackedWeight
from .revisions import NEWEST_REVISION, in_revision

PRECISIONS = ("f32", "f16", "bf16")

# Each tolerance is a table from the suite revision that set it to its value.
# log2 of t for each of PRECISIONS, then of what is added for activations that do not survive rounding.
EXPONENTS = {
    "narrow": {1: (-10, -10, -10, -10)},
    "wide": {1: (-19, -8, -5, -6)},
    "dense": {1: (-19, -7, -6, -4)},
}
# A quantizer's error, in steps between codes.
STEPS_ALLOWED = {1: 1.25}
# And as a share of the block's peak: with two to four codes a step would let zeros or halved values pass.
PEAK_SHARE_ALLOWED = {1: 0.45}

LONG_ROW = 1024
FP16_STEP = 2.0**-24


@dataclass(frozen=True)
class Accuracy:
    """What a subject is held to: the arithmetic that it declares, under the tolerances of one suite revision."""

    precision: str = "f32"
    approximate: bool = False
    revision: int = NEWEST_REVISION


def tolerance(grade: str, accuracy: Accuracy, in_: int = 1) -> float:
    """`t` for a row of EXPONENTS. Rounding errors add like a random walk, so a long dense row's grows as its root."""
    exponents = in_revision(EXPONENTS[grade], accuracy.revision)
    growth = math.sqrt(max(1, in_ / LONG_ROW)) if grade == "dense" else 1.0
    t: float = 2.0 ** exponents[PRECISIONS.index(accuracy.precision)] * growth
    if accuracy.approximate:
        t += 2.0 ** exponents[-1]
    return t


def envelope(weight: PackedWeight) -> Array:
    """`E` as float32 `[out, runs]`."""
    format: Format = weight.contract.format(weight.format)
    return format.envelope(weight.arrays, weight.shape, weight.contract.layout(weight.layout))


def bounds(weight: PackedWeight, x: Array | None, grade: str, accuracy: Accuracy) -> Array:
    """The error allowed in each element of `x · Wᵀ` or, without `x`, of the decoded weight. Float64."""
    return bounds_at(weight, x, applied_tolerance(weight, x, grade, accuracy), accuracy.precision)


def applied_tolerance(weight: PackedWeight, x: Array | None, grade: str, accuracy: Accuracy) -> float:
    """The `t` that these inputs are held to."""
    if x is None and accuracy.precision == "f32" and weight.contract.format(weight.format).is_float:
        return 0.0
    if grade == "narrow" and (weight.decode().view(np.uint32) & 0xFFFF).any():
        grade = "wide"  # an engine's own table of values may need more than 8 bits
    return tolerance(grade, accuracy, weight.shape[1])


def bounds_at(weight: PackedWeight, x: Array | None, t: float, precision: str) -> Array:
    by_run = envelope(weight).astype(np.float64)
    if x is None:
        allowed = spread(by_run * t, weight.shape[1])
    else:
        sizes = np.abs(x, dtype=np.float64)
        run = weight.shape[1] // by_run.shape[1]
        allowed = t * ((sizes.reshape(-1, run) @ np.ones(run)).reshape(len(x), -1) @ by_run.T)
    if precision == "f16":  # each weight and each product may be rounded to fp16's smallest step
        allowed += FP16_STEP * (2 if x is None else (sizes.sum(axis=1) + np.count_nonzero(x, axis=1))[:, None])
    return allowed


def outside(found: Array, expected: Array, allowed: Array) -> Array:
    """Which elements break the rule. One that is not finite always does."""
    with np.errstate(all="ignore"):
        wrong: Array = ~(np.abs(found - expected) <= allowed) | ~np.isfinite(found)
    return wrong


def share(found: Array, expected: Array, allowed: Array) -> Array:
    """Each element's error as a share of its bound."""
    with np.errstate(all="ignore"):
        error = np.abs(found - expected)
        shares: Array = np.fmin(error / allowed, np.inf)  # a NaN becomes infinity
        shares[error == 0] = 0
    return shares

"""The one rule for how far a right result may be from the reference: `|y − reference| ≤ t · (|x| · Eᵀ)`."""

import math
from dataclasses import dataclass

import numpy as np

from . import codec
from .arrays import Array
from .weight import PackedWeight, canonical_bands

PRECISIONS = ("f32", "f16", "bf16")

# log2 of t for each of PRECISIONS, then of what is added for activations that do not survive rounding.
EXPONENTS = {
    "narrow": (-10, -10, -10, -10),
    "wide": (-19, -8, -5, -6),
    "dense": (-19, -7, -6, -4),
}
LONG_ROW = 1024
FP16_STEP = 2.0**-24


@dataclass(frozen=True)
class Accuracy:
    """What a subject declares about its arithmetic."""

    precision: str = "f32"
    approximate: bool = False


def tolerance(grade: str, accuracy: Accuracy, in_: int = 1) -> float:
    """`t` for a row of EXPONENTS. Rounding errors add like a random walk, so a long dense row's grows as its root."""
    exponents = EXPONENTS[grade]
    growth = math.sqrt(max(1, in_ / LONG_ROW)) if grade == "dense" else 1.0
    t: float = 2.0 ** exponents[PRECISIONS.index(accuracy.precision)] * growth
    return t + 2.0 ** exponents[-1] * accuracy.approximate


def envelope(weight: PackedWeight) -> Array:
    """`E` as float32 `[out, runs]`."""
    format = weight.contract.format(weight.format)
    pieces = [
        codec.envelope(format, blocks).reshape(rows.stop - rows.start, -1) for rows, blocks in canonical_bands(weight)
    ]
    return np.concatenate(pieces)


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
        allowed = codec.spread(by_run * t, weight.shape[1])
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

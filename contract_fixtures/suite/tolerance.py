"""Every tolerance, and the rule for how far a right result may be from the reference.

docs/reference/tolerances.md derives the terms. `E` is the weights' envelope, and `|x| · Eᵀ` the size of a sum's terms.
"""

import math
from dataclasses import replace

import numpy as np

from ..arrays import Array, spread
from ..formats.floats import FLOAT_TYPES
from ..formats.protocol import Format
from ..matmul import matmul_weight_transposed
from ..weight import PackedWeight
from .accuracy import Accuracy
from .revisions import in_revision

# Each tolerance is a table from the suite revision that set it to its value.
# By grade, log2 of two shares of |x| · Eᵀ: what any subject is allowed, and what `approximate` activations add.
EXPONENTS = {
    "narrow": {1: (-10, -10)},
    "wide": {1: (-19, -6)},
    "dense": {1: (-19, -4)},
    "sums": {2: (-19, -4)},
    "levels": {2: (-10, -4)},
    "rounded": {2: (-10, -4)},
    "range": {2: (-7, -4)},
    "promised": {3: (-7, -4)},
}
# The first revision has a fixed share for each low precision, in place of the roundings that later ones count.
FIRST_EXPONENTS = {
    "narrow": {"f16": -10, "bf16": -10},
    "wide": {"f16": -8, "bf16": -5},
    "dense": {"f16": -7, "bf16": -6},
}
# The roundings of a kernel's `output` stage, for each term of a sum: its operand, its product and the result.
OUTPUT_ROUNDINGS = {2: 3}
# Where the sums are kept in another float: of the result, which may be rounded, scaled and rounded again.
RESULT_ROUNDINGS = {3: 2}
# Times √n roundings of the largest partial sum: five standard deviations of a sum of n terms.
SUM_ROUNDINGS = {2: 1.25}
# Standard deviations of the error that rounding activations to int8 leaves in a sum.
INT8_DEVIATIONS = {2: 6.0}
X_DEVIATIONS = 6.0  # the same for activations in a declared format
FP8_SINCE = 3  # the revision from which `approximate` allows for fp8 under any scale
# A quantizer's error, in steps between codes.
STEPS_ALLOWED = {1: 1.25}
# And as a share of the block's peak: with two to four codes a step would let zeros or halved values pass.
PEAK_SHARE_ALLOWED = {1: 0.45}
# Its RMS error on natural values, as a multiple of that of the plainest quantizer.
RMS_ALLOWED = {2: 1.2}
# Where each element's step is known, the RMS error in steps: of every 32 values, and of the whole weight.
RUN_RMS_ALLOWED = {2: 0.75}
WHOLE_RMS_ALLOWED = {2: 0.45}

WIDER_GRADES = {"narrow": "wide", "sums": "dense"}  # for weights that have more than 8 significant bits
LONG_ROW = 1024
FP16_STEP = 2.0**-24
LARGEST_F16 = 65504

_UNIT = {"f32": 0.0, "f16": 2.0**-11, "bf16": 2.0**-8}  # of one rounding. Those of f32 are within EXPONENTS.
_E4M3_ROUNDING = 2.0**-4
_LARGEST_E4M3_MANTISSA = 448 / 512
_MOST_WEIGHT_ROUNDINGS = 5
_SEGMENTS = 16  # of a row, at whose ends the partial sums are looked at


def _is_first_rule(grade: str, accuracy: Accuracy) -> bool:
    """Precision by stage came later, so no run that is pinned to the first revision has it."""
    stages = accuracy.stages
    return accuracy.revision == 1 and grade in FIRST_EXPONENTS and stages.weights == stages.sums == stages.output


def _base_share(grade: str, accuracy: Accuracy, in_: int) -> float:
    """Rounding errors add like a random walk, so a long dense row's share grows as its root."""
    exponent, approximate = in_revision(EXPONENTS[grade], accuracy.revision)
    if _is_first_rule(grade, accuracy):
        exponent = FIRST_EXPONENTS[grade].get(accuracy.stages.output, exponent)
    growth = math.sqrt(max(1, in_ / LONG_ROW)) if grade in ("dense", "sums") else 1.0
    return 2.0**exponent * growth + (2.0**approximate if accuracy.approximate else 0)


def _rounding_share(grade: str, accuracy: Accuracy, of_weights: int, multiplies: bool) -> float:
    """What the low precisions' roundings of one term can add up to."""
    if grade == "narrow" or _is_first_rule(grade, accuracy):
        return 0.0
    stages = accuracy.stages
    has_exact_weights = grade == "sums"
    share = 0.0 if has_exact_weights else of_weights * _UNIT[stages.weights]
    if not multiplies:
        return share + _UNIT[stages.output]
    share += in_revision(OUTPUT_ROUNDINGS, accuracy.revision) * _UNIT[stages.sums]
    if stages.sums != stages.output and not has_exact_weights:  # a weight may be cast to the type of the result
        share += _UNIT[stages.output]
    return share


def _result_share(grade: str, accuracy: Accuracy) -> float:
    """What the rounding of a finished sum adds, as a share of that sum."""
    stages = accuracy.stages
    if grade == "narrow" or stages.sums == stages.output:  # it is then the last addition's rounding
        return 0.0
    return in_revision(RESULT_ROUNDINGS, accuracy.revision) * _UNIT[stages.output]


def tolerance(grade: str, accuracy: Accuracy, in_: int = 1) -> float:
    """The most that any format's single terms may be off, as a share of their envelope."""
    roundings = _rounding_share(grade, accuracy, _MOST_WEIGHT_ROUNDINGS, True) + _result_share(grade, accuracy)
    return _base_share(grade, accuracy, in_) + roundings


def applied_tolerance(weight: PackedWeight, x: Array | None, grade: str, accuracy: Accuracy) -> float:
    """The same for these inputs."""
    return sum(_shares(weight, x, _applied_grade(weight, grade), accuracy))


def _applied_grade(weight: PackedWeight, grade: str) -> str:
    """An engine's own table of values may need more than the 8 bits of a narrow weight."""
    is_too_fine = grade in WIDER_GRADES and (weight.decode().view(np.uint32) & 0xFFFF).any()
    return WIDER_GRADES[grade] if is_too_fine else grade


def _shares(weight: PackedWeight, x: Array | None, grade: str, accuracy: Accuracy) -> tuple[float, float]:
    format: Format = weight.contract.format(weight.format)
    if x is None and accuracy.is_f32 and format.is_float:
        return 0.0, 0.0
    roundings = format.arithmetic.roundings
    if format.scale_type.mantissa_bits > FLOAT_TYPES[accuracy.stages.weights].mantissa_bits:
        roundings += 1
    return _base_share(grade, accuracy, weight.shape[1]), _rounding_share(grade, accuracy, roundings, x is not None)


def envelope(weight: PackedWeight, *, with_bias: bool = False) -> Array:
    """`E` as float32 `[out, runs]`."""
    format: Format = weight.contract.format(weight.format)
    return format.envelope(weight.arrays, weight.shape, weight.contract.layout(weight.layout), with_bias=with_bias)


def bounds(weight: PackedWeight, x: Array | None, grade: str, accuracy: Accuracy) -> Array:
    """The error allowed in each element of `x · Wᵀ` or, without `x`, of the decoded weight. Float64."""
    grade = _applied_grade(weight, grade)
    base, rounding = _shares(weight, x, grade, accuracy)
    if _is_first_rule(grade, accuracy):
        return first_bounds(weight, x, base, accuracy.has_f16)
    by_run = envelope(weight, with_bias=True).astype(np.float64)
    floor = FP16_STEP * weight.contract.format(weight.format).arithmetic.magnifier
    if x is None:
        by_run *= base + rounding
        return spread(by_run + (2 * FP16_STEP + floor) if accuracy.has_f16 else by_run, weight.shape[1])
    sizes = _run_sums(np.abs(x, dtype=np.float64), by_run)
    terms = sizes @ by_run.T
    allowed: Array = base * terms
    if rounding:  # the errors of runs of 16 are independent, so they add as squares
        runs_in_16 = max(1, 16 * by_run.shape[1] // weight.shape[1])
        allowed += rounding * np.minimum(terms, _root(runs_in_16 * sizes**2 @ (by_run**2).T))
    if accuracy.stages.sums != "f32" and grade not in ("narrow", "wide"):
        allowed += _of_sums(weight, x, grade, accuracy)
    if of_result := _result_share(grade, accuracy):
        allowed += of_result * np.abs(matmul_weight_transposed(x, weight))
    if (grade == "rounded" and not accuracy.x_format) or (grade == "levels" and accuracy.approximate):
        allowed += _of_int8(x, by_run, accuracy)
    if accuracy.approximate and accuracy.revision >= FP8_SINCE:
        allowed += _of_fp8(weight, x, grade, accuracy)
    if accuracy.has_f16:
        allowed += _f16_floor(x) + floor * sizes.sum(axis=1, keepdims=True)
    return allowed


def first_bounds(weight: PackedWeight, x: Array | None, t: float, has_f16: bool) -> Array:
    """The first revision's rule: `t · (|x| · Eᵀ)`."""
    by_run = envelope(weight).astype(np.float64)
    if x is None:
        allowed = spread(by_run * t, weight.shape[1])
    else:
        allowed = t * (_run_sums(np.abs(x, dtype=np.float64), by_run) @ by_run.T)
    if has_f16:
        allowed += 2 * FP16_STEP if x is None else _f16_floor(x)
    return allowed


def _run_sums(values: Array, by_run: Array) -> Array:
    run = values.shape[1] // by_run.shape[1]
    if run == 1:
        return values
    sums: Array = (values.reshape(-1, run) @ np.ones(run)).reshape(len(values), -1)
    return sums


def _root(squares: Array) -> Array:
    """Rounded up to 12 bits, so that the order in which a BLAS adds the squares cannot change it."""
    mantissas, exponents = np.frexp(np.sqrt(squares))
    root: Array = np.ldexp(np.ceil(mantissas * 4096), exponents - 12)
    return root


def _f16_floor(x: Array) -> Array:
    """Each weight and each product may be rounded to fp16's smallest step."""
    floor: Array = FP16_STEP * (np.abs(x, dtype=np.float64).sum(axis=1) + np.count_nonzero(x, axis=1))[:, None]
    return floor


def _of_sums(weight: PackedWeight, x: Array, grade: str, accuracy: Accuracy) -> Array:
    """Each addition rounds the partial sum."""
    values, partial_sums = weight.decode(), np.zeros((len(x), weight.shape[0]))
    largest = np.zeros_like(partial_sums)
    for columns in np.array_split(np.arange(weight.shape[1]), _SEGMENTS):
        partial_sums += x[:, columns].astype(np.float64) @ values[:, columns].astype(np.float64).T
        np.maximum(largest, np.abs(partial_sums), out=largest)
    terms = np.count_nonzero(x, axis=1)[:, None]
    roundings = in_revision(SUM_ROUNDINGS, accuracy.revision) * np.sqrt(terms)
    if grade == "promised":  # long rows of one value round alike at each term, so all the roundings may add up
        roundings = np.maximum(roundings, terms)
    allowed: Array = roundings * _UNIT[accuracy.stages.sums] * largest
    return allowed


def _of_int8(x: Array, by_run: Array, accuracy: Accuracy) -> Array:
    """Rounding to int8 moves each activation by up to half a step. Symmetric rounding keeps zeros and the peak."""
    sizes = np.abs(x, dtype=np.float64)
    peaks = sizes.max(axis=1, keepdims=True)
    if accuracy.approximate:  # one scale may serve the whole batch
        peaks, moved = np.full_like(peaks, peaks.max()), sizes > 0
    else:
        moved = (sizes > 0) & (sizes < peaks)
    counts = _run_sums(moved.astype(np.float64), by_run)
    likely = in_revision(INT8_DEVIATIONS, accuracy.revision) / math.sqrt(12) * _root(counts @ (by_run**2).T)
    allowed: Array = peaks / 127 * np.minimum(counts @ by_run.T / 2, likely)
    return allowed


def _of_fp8(weight: PackedWeight, x: Array, grade: str, accuracy: Accuracy) -> Array:
    """What fp8 under any scale, or under the MX rule that clips, may move an activation beyond the grade's share."""
    sizes = np.abs(x, dtype=np.float64)
    clipped = sizes - np.ldexp(_LARGEST_E4M3_MANTISSA, np.frexp(sizes)[1])
    granted = 2.0 ** in_revision(EXPONENTS[grade], accuracy.revision)[1]
    further = np.maximum(np.maximum(clipped, _E4M3_ROUNDING * sizes) - granted * sizes, 0)
    return np.asarray(further @ np.abs(weight.decode()).T)


def of_rounded_x(weight: PackedWeight, errors: Array) -> Array:
    """What a product may be off if each activation is off by up to its `errors`, independently of the weight."""
    by_run = envelope(weight, with_bias=True).astype(np.float64)
    errors = errors.astype(np.float64)
    likely = X_DEVIATIONS / math.sqrt(3) * _root(_run_sums(errors**2, by_run) @ (by_run**2).T)
    return np.asarray(np.minimum(_run_sums(errors, by_run) @ by_run.T, likely))


def of_bias(bias: Array, expected: Array, x: Array, accuracy: Accuracy) -> Array:
    """A bias may be cast, begin the sum, and be added to a result that has been rounded."""
    stages = accuracy.stages
    additions = in_revision(SUM_ROUNDINGS, accuracy.revision) * np.sqrt(np.count_nonzero(x, axis=1))[:, None]
    of_sum = _base_share("dense", replace(accuracy, approximate=False), x.shape[1]) + additions * _UNIT[stages.sums]
    unit = max(_UNIT[stages.output], _UNIT[stages.sums])
    return np.asarray((of_sum + unit) * np.abs(bias) + unit * np.abs(expected))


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

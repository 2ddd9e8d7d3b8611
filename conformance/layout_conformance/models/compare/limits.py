"""Every limit that decides a verdict on values, with its reason. None of them depends on the converted values.

An error is measured against the format's noise: the error of rounding the source's values to the nearest code.
"""

from dataclasses import dataclass
from enum import StrEnum

from .noise import Noise


class Method(StrEnum):
    """How codes were chosen, as far as a checkpoint names it."""

    NEAREST = "nearest"
    WEIGHTED = "weighted"  # under an importance matrix: scales serve the values that matter, and give up others
    CLIPPED = "clipped"  # as by AWQ: each group's largest values may be cut first
    COMPENSATED = "compensated"  # as by GPTQ: each value's error is moved into others


# No other code may be nearer than the stored one by more than this share of the gap between them.
NEARER = 0.2
TIE = 2.0**-7  # nearer than this to the middle, a value may go either way by its quantizer's rule for ties
# Ties and rounded scales push as many values outwards as inwards, and a small factor pushes all one way. This is the
# share of a tensor that may be past the middle in one direction, beyond those that are so in the other.
DRIFT = 0.015
# A value may have been rounded to BF16 on its way, and PyTorch divides it by its scale in that type.
BF16_ROUNDING = 2.0**-8
# A scale that is subnormal is rounded after the codes are chosen. That moves a value by at most so many noise floors.
FLOORS = 3
# Where scales are fitted to the codes afterwards, the codes stay in order, but up to 4% are not the nearest.
REFITTED_SHARE = 0.15
# mlx_lm multiplies in the model's own type: a factor, a product of factors and the result are each rounded.
NARROW_PRODUCT = 2.0**-6
FLOAT32_ARITHMETIC = 2.0**-21  # two libraries' exp(), or a few products in another order

# More of a tensor than this, lost to numbers too small for their type, is a fault. FP8's own rounding takes 3% to 5%.
UNDERFLOW = 0.1
# So is a row that became zeros, unless its size is below this share of the tensor's. Untrained rows are far smaller.
DEAD_ROW = 1 / 32

# From here on the limits are for codebooks and named methods. A group or row is looked at further only if its error
# is so many times the noise, or as large as itself.
LOUD = 2
# An importance matrix or a clip may give up most of a block, but leaves something of it, and does not overshoot it.
NOTHING_LEFT = 1e-4  # of its energy
OVERSHOOT = 2.5  # the most that was seen is 1.3
LOUD_RUNS = 0.75  # nor does it give up most runs of a row
# A codebook of under two bits gives a fifth of the values the other sign. Another block's bytes give it to half.
OPPOSED_SIGNS = 0.33
# GPTQ's errors may be of any size, but are unrelated to the source. Where the source is lost their slope on it is −1.
SLOPE = 0.6
# Inputs that rise and fall together can shift a group by a step or two. A zero point that wraps shifts it by many.
SHIFT = 14  # times the noise: four steps
COMMON_SHIFT = 0.5  # the same for a whole tensor, in which those shifts cancel
# A model has a billion groups. At four bits one in 100,000 has as much error as size, and at two bits one in 250.
CHANCE = 1e-7
COARSE_CHANCE = 1e-11
COARSE = 0.15  # the relative noise of formats under four bits
WHOLE_STEP = 3.5  # times the noise. GPTQ can drown a column that is smaller in its neighbours' errors.
SEEN_COLUMN = 1.7  # half a step: a smaller column is honestly rounded away
# Such a column, or one that an importance matrix does not care for, may be given up. 0.2% were seen to be.
GIVEN_UP_SLOPE = 0.85
GIVEN_UP_COLUMNS = 1 / 64
STANDARD_ERRORS = 6


def common_slope(noise: Noise) -> float:
    """Returns how far from 1 the factor of a tensor, or the spread of its groups' factors, may be.

    Rounding and clipping shrink values by a part of the noise. Misplaced scales give a spread of 0.15 and more.
    """
    return min(0.01 + noise.relative / 2, 0.12)


def rounded_one_way(noise: Noise) -> float:
    """Returns the same for values that all round one way: by half a step, or by a quarter under a power of two."""
    return min(2 * noise.relative, 0.35)


# GPTQ leaves a code that is not the nearest in most runs. A model like that, which names none, is not judged.
MOVED_RUNS = 0.25

# A fold is believed only if the columns that it feeds come nearer to the source by this share of their squared error.
FOLD_EVIDENCE = 0.005
FOLD_ROUNDING = 2.0**-6  # a norm and the weights that it feeds are each rounded to BF16, perhaps for two folds

# Without a recipe, a row or column is found in the source if it is within so many times the noise of one there.
FOUND_LINE = 3.5
# Beside a column of outliers the other columns of its groups are drowned. So many may not be found.
DROWNED_COLUMNS = 0.1
SHORTEST_LINE = 16  # a shorter row or column has a like anywhere
SKETCH_ERROR = 0.05  # a cosine of sketches in half precision is right to 0.001
UNSEEN_LINE = 1.5  # a line with so much error, over its size, is no more like its source than others are
STRAY_ROWS = 1 / 16  # no converter changes so few rows on purpose. With more, it may be one piece of a fused tensor.
KEPT_SHARE = 0.9  # of a tensor that keeps its name, such as a table of positions without its first rows

# Whether two tensors are one, going by a few rows.
RELATED = 0.6  # their least correlation
LIKE_SKETCHES = 0.6  # the least cosine of their sketches. Unrelated ones have 0.09, and the best of a million 0.45.
TWICE_ROUNDED = 3  # their greatest error, in multiples of the noise
BF16_ERROR = 2.0**-7  # or this, where a float may have passed through BF16
UNRELATED_ERROR = 0.93  # an error that no format has. Ternary codes have 0.8, zeros 1, and unrelated values 1.4.


@dataclass(frozen=True)
class FitLimits:
    """The nearest code is near only if the scale fits the range. This is the most error that fitting scales leave."""

    tensor: float
    run: float | None  # None where a method may give up a whole run


LOST_UNSEEN = 0.5  # where a run may have this share of its size in error, lost blocks are looked for as such
UNLIKE_CODEBOOK = 2  # times the noise, for sparse or ternary weights: a codebook is made for bell-shaped ones
FITS = {
    # Half a step is 1.73. A scale may be a seventh too large, to serve both signs, or clip a little to lower the error.
    "even codes": FitLimits(1.35, 3.2),
    # The error of uneven codes depends on how the values are spread. So it does where the source has few distinct
    # values, which all round one way.
    "uneven codes": FitLimits(2.1, 3.5),
    # Rounded up, such a scale doubles the step. Rounded down, as the MX standard has it, it clips by a quarter.
    "powers of two": FitLimits(3, 4),
    "codebook": FitLimits(2.5, None),
    Method.WEIGHTED: FitLimits(2.5, None),
    Method.CLIPPED: FitLimits(2.5, None),
    # Columns whose inputs are small take up the errors of the others. The most that was seen is 1.8.
    Method.COMPENSATED: FitLimits(4, None),
}


def fit_of(noise: Noise, method: Method, has_few_values: bool) -> FitLimits:
    if noise.is_codebook:
        return FITS["codebook"]
    plain = "powers of two" if noise.may_clip else "even codes" if noise.step and not has_few_values else "uneven codes"
    if method == Method.NEAREST:
        return FITS[plain]
    return FitLimits(max(FITS[plain].tensor, FITS[method].tensor), FITS[method].run)
